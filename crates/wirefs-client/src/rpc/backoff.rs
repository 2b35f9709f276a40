//! Waiting before another try.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a server may say "later". The usual grace period is 90 seconds.
const PATIENCE: Duration = Duration::from_secs(300);

/// Pauses that double, up to a second each.
#[derive(Default)]
pub(crate) struct Backoff {
    waited: Duration,
}

impl Backoff {
    pub fn is_spent(&self) -> bool {
        self.waited >= PATIENCE
    }

    pub async fn pause(&mut self) {
        let pause = self.waited.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.waited += pause;
        // Boxed, so that the timer takes no room in the future of every call.
        Box::pin(tokio::time::sleep(pause)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_may_say_later_for_five_minutes() {
        let (mut backoff, start) = (Backoff::default(), tokio::time::Instant::now());
        while !backoff.is_spent() {
            backoff.pause().await;
        }
        assert_eq!(start.elapsed().as_secs(), 300);
    }
}
