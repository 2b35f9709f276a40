//! Files as people write them, and what they mean.

mod exports;
mod nfs_conf;

use super::{Problem, Severity};

/// Checks that `problems` are exactly these: a severity, and text that the message holds.
#[track_caller]
fn expect_problems(problems: &[Problem], expected: &[(Severity, &str)]) {
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, (severity, text)) in problems.iter().zip(expected) {
        assert!(problem.severity == *severity && problem.message.contains(text), "{problem:?}");
    }
}
