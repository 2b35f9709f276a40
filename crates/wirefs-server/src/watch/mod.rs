//! Watching a running server: counters, Prometheus metrics and the control socket.

mod activity;
mod busy;
mod control;
mod file_names;
mod http;
mod members;
mod meter;
mod metrics;
mod status;
#[cfg(test)]
mod tests;

pub use activity::Activity;
pub use busy::Busy;
pub(crate) use control::ControlSocket;
pub use control::{Control, ControlError};
pub(crate) use http::serve_metrics;
pub use members::{ClusterStatus, MemberStatus};
pub(crate) use meter::{ExportSlot, Meter, Operation, Record, Watch};
pub use status::{ClientStatus, EntryStatus, Load, LockStatus, Status};

pub use crate::throttle::{Limit, Limited};

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

/// Connections that the metrics port, or the control socket, serves at once. More wait their turn.
const WATCHERS_MAX: usize = 32;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Runs `answer` on each connection that `accept` yields, for ever.
async fn answer_each<S, A, F>(accept: impl Fn() -> A, answer: impl Fn(S) -> F)
where
    A: Future<Output = std::io::Result<S>>,
    F: Future<Output = std::io::Result<()>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(WATCHERS_MAX));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok(stream) = accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let answered = answer(stream);
        tokio::spawn(async move {
            if let Err(error) = answered.await {
                tracing::debug!("lost a watcher: {error}");
            }
            drop(place);
        });
    }
}
