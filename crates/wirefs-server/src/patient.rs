//! Looks at folders that may hang with their disks, without hanging too.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use wirefs_sys::sync::SharedMutex;

/// How long a look may take before another thread goes on with the rest.
const SLOW: Duration = Duration::from_millis(10);
/// How long the last looks may take.
const PATIENCE: Duration = Duration::from_secs(2);
const THREADS_MAX: usize = 1024;

/// The paths at which a look that was given up still waits. They get no second thread.
static HUNG: SharedMutex<BTreeSet<PathBuf>> = SharedMutex::new(BTreeSet::new());

struct Work<J> {
    waiting: Vec<(usize, PathBuf, J)>,
    under_way: BTreeSet<(usize, PathBuf)>,
    is_given_up: bool,
}

/// Runs `look` on each job, and gives `None` for those whose path does not answer.
pub(crate) fn look_at<J: Send + 'static, R: Send + 'static>(
    jobs: Vec<(PathBuf, J)>,
    look: impl Fn(&PathBuf, J) -> R + Send + Sync + 'static,
) -> Vec<Option<R>> {
    let mut results: Vec<_> = jobs.iter().map(|_| None).collect();
    let numbered = jobs.into_iter().enumerate().map(|(index, (path, job))| (index, path, job));
    let waiting: Vec<_> =
        numbered.rev().filter(|(_, path, _)| !HUNG.lock().contains(path)).collect();
    let mut missing = waiting.len();
    let work = Work { waiting, under_way: BTreeSet::new(), is_given_up: false };
    let (shared, (done, finished)) = (Arc::new((SharedMutex::new(work), look)), channel());
    let (mut threads, mut progress_at, mut needs_thread) = (0, Instant::now(), true);
    while missing > 0 && progress_at.elapsed() < PATIENCE {
        if needs_thread && threads < THREADS_MAX && !shared.0.lock().waiting.is_empty() {
            let (shared, done) = (shared.clone(), done.clone());
            let run =
                move || run(&shared.0, &shared.1, |index, result| _ = done.send((index, result)));
            if std::thread::Builder::new().name("wirefs-look".into()).spawn(run).is_ok() {
                (threads, progress_at) = (threads + 1, Instant::now());
            }
        }
        let heard = finished.recv_timeout(SLOW);
        needs_thread = matches!(heard, Err(RecvTimeoutError::Timeout));
        if let Ok((index, result)) = heard {
            (results[index], missing, progress_at) = (Some(result), missing - 1, Instant::now());
        }
    }
    let mut work = shared.0.lock();
    work.is_given_up = true;
    let unanswered = work.under_way.iter().filter(|(index, _)| results[*index].is_none());
    HUNG.lock().extend(unanswered.map(|(_, path)| path.clone()));
    results
}

fn run<J, R>(
    work: &SharedMutex<Work<J>>,
    look: impl Fn(&PathBuf, J) -> R,
    done: impl Fn(usize, R),
) {
    let mut next = work.lock();
    while let Some((index, path, job)) = next.waiting.pop() {
        next.under_way.insert((index, path.clone()));
        drop(next);
        done(index, look(&path, job));
        next = work.lock();
        if next.is_given_up {
            HUNG.lock().remove(&path);
            return;
        }
        next.under_way.remove(&(index, path));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_path_that_hangs_costs_only_itself_and_is_left_alone_until_it_answers() {
        let thaw = Arc::new(Barrier::new(2));
        let jobs =
            |hung: Option<Arc<Barrier>>| vec![("/hung".into(), hung), ("/well".into(), None)];
        let look = |_: &PathBuf, hung: Option<Arc<Barrier>>| _ = hung.map(|it| it.wait());
        assert_eq!(look_at(jobs(Some(thaw.clone())), look), [None, Some(())]);
        assert_eq!(look_at(jobs(None), look), [None, Some(())]);
        thaw.wait();
        let deadline = Instant::now() + Duration::from_secs(60);
        while look_at(jobs(None), look)[0].is_none() {
            assert!(Instant::now() < deadline);
        }
    }
}
