//! How many calls a client may have outstanding (RFC 8166 §3.3). The grant follows its demand, so
//! that thousands of quiet connections hold few receives and a busy one has all that it can use.

use crate::rdma::sizing::{CALLBACK_CREDITS, LEAST_CREDITS};

pub(super) struct Credits {
    /// What replies say.
    granted: usize,
    /// What the client may still believe that it has. There is a receive for each.
    honoured: usize,
    /// Since the grant last changed or was reviewed.
    calls: usize,
}

impl Credits {
    /// `set_receives` asks the link for receives, and returns how many it got.
    pub fn new(wanted: usize, set_receives: impl FnOnce(usize) -> usize) -> Self {
        let granted = set_receives(wanted + CALLBACK_CREDITS) - CALLBACK_CREDITS;
        Self { granted, honoured: granted, calls: 0 }
    }

    pub fn granted(&self) -> usize {
        self.granted
    }

    pub fn honoured(&self) -> usize {
        self.honoured
    }

    /// Doubles the grant of a client that has used all of it since the last review.
    #[inline]
    pub fn note_call(&mut self, set_receives: impl FnOnce(usize) -> usize) {
        self.calls += 1;
        if self.calls == self.granted {
            let wanted = self.honoured.max(2 * self.granted);
            self.honoured = set_receives(wanted + CALLBACK_CREDITS) - CALLBACK_CREDITS;
            let granted = self.honoured.min(2 * self.granted);
            self.calls = if granted > self.granted { 0 } else { self.calls };
            self.granted = granted;
        }
    }

    /// A lower grant binds only as the client sees replies, so each one frees one receive.
    #[inline]
    pub fn note_reply(&mut self, set_receives: impl FnOnce(usize) -> usize) {
        if self.honoured > self.granted {
            self.honoured -= 1;
            set_receives(self.honoured + CALLBACK_CREDITS);
        }
    }

    /// Call this now and then. If memory `is_scarce`, it halves a grant that is hardly used.
    pub fn review(&mut self, is_scarce: bool) {
        if is_scarce && self.calls < self.granted / 4 {
            self.granted = (self.granted / 2).max(LEAST_CREDITS);
        }
        self.calls = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_grows_with_use_and_receives_go_one_for_each_reply() {
        let link = |wanted: usize| wanted.min(64 + CALLBACK_CREDITS);
        let mut credits = Credits::new(LEAST_CREDITS, link);
        (0..100).for_each(|_| credits.note_call(link));
        assert_eq!(credits.granted(), 64);
        credits.review(true);
        credits.review(false);
        assert_eq!(credits.granted(), 64);
        credits.review(true);
        assert_eq!((credits.granted(), credits.honoured()), (32, 64));
        (0..10).for_each(|_| credits.note_reply(link));
        assert_eq!(credits.honoured(), 54);
        (0..100).for_each(|_| credits.note_reply(link));
        assert_eq!(credits.honoured(), 32);
    }
}
