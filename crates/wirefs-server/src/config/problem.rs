//! What is wrong with a configuration, and where.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// How much a [`Problem`] costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Everything is served, but perhaps not as the author meant.
    Warning,
    /// One entry is not served. The others are.
    Error,
    /// One entry or setting cannot be read. At start that costs only itself. A reload keeps the old
    /// exports, since the file may be half edited.
    #[serde(rename = "fatal", skip_deserializing)]
    Malformed,
    /// Nothing can be served safely.
    Fatal,
}

/// One finding about a configuration. It prints as `FILE:LINE: MESSAGE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Problem {
    /// How much it costs.
    pub severity: Severity,
    /// The place, the cause and the remedy.
    pub message: String,
}

impl Problem {
    /// Whether it is about a spelling that only wirefs reads. All such warnings have these words.
    pub(super) fn stops_exportfs(&self) -> bool {
        self.message.contains("exportfs would")
    }

    /// Writes it to the log, at its own level.
    pub fn log(&self) {
        match self.severity {
            Severity::Warning => tracing::warn!("{self}"),
            _ => tracing::error!("{self}"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Where a setting was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    CommandLine,
    Line(Arc<Path>, usize),
}

impl Origin {
    pub(crate) fn problem(&self, severity: Severity, message: impl fmt::Display) -> Problem {
        let message = match self {
            Self::CommandLine => message.to_string(),
            Self::Line(..) => format!("{self}: {message}"),
        };
        Problem { severity, message }
    }

    pub(crate) fn warning(&self, message: impl fmt::Display) -> Problem {
        self.problem(Severity::Warning, message)
    }

    pub(crate) fn error(&self, message: impl fmt::Display) -> Problem {
        self.problem(Severity::Error, message)
    }

    pub(crate) fn malformed(&self, message: impl fmt::Display) -> Problem {
        self.problem(Severity::Malformed, message)
    }

    pub(crate) fn fatal(&self, message: impl fmt::Display) -> Problem {
        self.problem(Severity::Fatal, message)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CommandLine => f.write_str("the command line"),
            Self::Line(file, line) => write!(f, "{}:{line}", file.display()),
        }
    }
}
