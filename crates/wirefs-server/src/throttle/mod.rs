//! Limits on the bytes and calls per second of a client or a user.
//!
//! Each call books its cost when it arrives, and is suspended until its turn. So calls go on in
//! order, and a limited client sees a slow server and no error.

mod cost;
mod limits;

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_sys::sync::SharedMutex;

pub(crate) use cost::bytes_asked;
use limits::Limits;
pub use limits::{Limit, Limited};

/// How far ahead of its rate a caller may be, so that a short burst is not slowed.
const BURST: Duration = Duration::from_millis(250);
/// Past this many, the accounts that owe nothing are dropped.
const MIN_ACCOUNTS_TO_SWEEP: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Payer {
    Client(IpAddr),
    User(u32),
}

/// When what has been booked will have been paid for.
#[derive(Clone, Copy)]
struct Account {
    bytes: Instant,
    calls: Instant,
}

#[derive(Default)]
struct Accounts {
    by_payer: FxHashMap<Payer, Account>,
    sweep_at: usize,
}

pub(crate) struct Throttle {
    file: PathBuf,
    /// 0 until there is a limit. Every call reads it.
    generation: AtomicU64,
    limits: Box<SharedMutex<Arc<Limits>>>,
    /// Held while the file is written.
    changing: Box<SharedMutex<()>>,
    accounts: Box<SharedMutex<Accounts>>,
}

/// One thread's copy of the limits.
#[derive(Default)]
pub(crate) struct Local {
    generation: u64,
    limits: Arc<Limits>,
}

/// What a call has been charged.
pub(crate) struct Booking {
    pub starts: Instant,
    payers: [Option<(Payer, Limit)>; 2],
    bytes: u64,
}

pub(crate) enum Verdict {
    Unlimited,
    Booked(Box<Booking>),
    /// Its turn is too far off, so the client is to try later.
    Refused,
}

fn time_for(amount: u64, rate: Option<std::num::NonZeroU64>) -> Duration {
    rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(amount as f64 / rate.get() as f64))
}

impl Throttle {
    pub fn open(state: &Path) -> io::Result<Self> {
        let file = state.join("limits.json");
        let limits = Limits::load(&file)?;
        Ok(Self {
            file,
            generation: u64::from(!limits.all().is_empty()).into(),
            limits: SharedMutex::new(Arc::new(limits)).into(),
            changing: Box::default(),
            accounts: Box::default(),
        })
    }

    pub fn limits(&self) -> Vec<Limit> {
        self.limits.lock().all()
    }

    /// Replaces the limit of the same client or user. One with no rate lifts it.
    pub fn set(&self, limit: Limit) -> io::Result<()> {
        let _alone = self.changing.lock();
        let old = self.limits.lock().clone();
        let new = old.with(limit)?;
        new.save(&self.file)?;
        *self.limits.lock() = Arc::new(new);
        self.generation.fetch_add(1, Release);
        // Debts were reckoned at the old rates.
        self.accounts.lock().by_payer.clear();
        Ok(())
    }

    #[inline]
    pub fn is_unused(&self) -> bool {
        self.generation.load(Acquire) == 0
    }

    /// `bytes` gives what the call may move, or `None` if it must never wait.
    pub fn book(
        &self,
        local: &mut Local,
        (client, user): (IpAddr, Option<u32>),
        bytes: impl FnOnce() -> Option<u64>,
        (now, longest_wait): (Instant, Duration),
    ) -> Verdict {
        let generation = self.generation.load(Acquire);
        if local.generation != generation {
            *local = Local { generation, limits: self.limits.lock().clone() };
        }
        let payers = [
            local.limits.of_client(client).map(|limit| (Payer::Client(client), limit)),
            user.and_then(|uid| Some((Payer::User(uid), local.limits.of_user(uid)?))),
        ];
        let Some(bytes) = payers.iter().any(Option::is_some).then(bytes).flatten() else {
            return Verdict::Unlimited;
        };
        let Accounts { by_payer, sweep_at } = &mut *self.accounts.lock();
        if by_payer.len() > MIN_ACCOUNTS_TO_SWEEP.max(*sweep_at) {
            by_payer.retain(|_, account| account.bytes.max(account.calls) > now);
            *sweep_at = 2 * by_payer.len();
        }
        let known = payers.iter().flatten().filter_map(|(payer, _)| by_payer.get(payer));
        // A call that moves no data does not queue behind those that do.
        let paid = known.map(|it| if bytes == 0 { it.calls } else { it.calls.max(it.bytes) });
        let wait =
            paid.max().map_or(Duration::ZERO, |at| at.saturating_duration_since(now + BURST));
        if wait > longest_wait {
            return Verdict::Refused;
        }
        for (payer, limit) in payers.iter().flatten() {
            let account = by_payer.entry(*payer).or_insert(Account { bytes: now, calls: now });
            account.bytes = account.bytes.max(now) + time_for(bytes, limit.bytes_per_second);
            account.calls = account.calls.max(now) + time_for(1, limit.calls_per_second);
        }
        Verdict::Booked(Box::new(Booking { starts: now + wait, payers, bytes }))
    }

    /// Corrects the charge, since a READ may meet the end of its file and a COPY is not foreseen.
    pub fn settle(&self, booking: &Booking, moved_bytes: u64) {
        if moved_bytes == booking.bytes {
            return;
        }
        let mut accounts = self.accounts.lock();
        for (payer, limit) in booking.payers.iter().flatten() {
            let Some(Account { bytes: paid, .. }) = accounts.by_payer.get_mut(payer) else {
                continue;
            };
            let [booked, moved] =
                [booking.bytes, moved_bytes].map(|it| time_for(it, limit.bytes_per_second));
            *paid = (*paid + moved).checked_sub(booked).unwrap_or(*paid);
        }
    }
}

#[cfg(test)]
mod tests;
