//! The limit on everything that an NFSv4 client can make the server keep or do.

use std::time::Duration;

use wirefs_sys::buffer::{MAX_PAYLOAD_BYTES, PAGE_BYTES};

pub const MAX_CLIENTS: usize = 32_768;
pub const MAX_CLIENTS_PER_ADDRESS: usize = 4096;
pub const MAX_SESSIONS: usize = 65_536;
pub const MAX_SESSIONS_PER_CLIENT: usize = 64;

/// The slots that sessions share. Each new session gets a fraction of what is left.
pub const SLOT_BUDGET: usize = 262_144;
pub const MAX_SLOTS_PER_SESSION: usize = 1024;
/// What a session may have although the budget is spent.
pub const ASSURED_SLOTS_PER_SESSION: usize = 8;

pub const MAX_OPERATIONS: u32 = 128;
pub const MAX_TAG_BYTES: usize = 1024;
/// The largest call or reply.
pub const MAX_MESSAGE_BYTES: usize = MAX_PAYLOAD_BYTES + PAGE_BYTES;
pub const MAX_CACHED_REPLY_BYTES: usize = 2560;
pub const MAX_READDIR_BYTES: usize = 256 << 10;

pub const MAX_OPENS: usize = 4 << 20;
pub const MAX_OPENS_PER_CLIENT: usize = 1 << 20;
/// These two count locked ranges, lock stateids and waiters together.
pub const MAX_LOCKS: usize = 1 << 20;
pub const MAX_LOCKS_PER_CLIENT: usize = 1 << 17;
pub const MAX_LOCKS_PER_FILE: usize = 1 << 16;
/// How long a blocking LOCK waits in the server before it is denied.
pub const MAX_LOCK_WAIT: Duration = Duration::from_secs(1);

/// Linux keeps 5,000, and then returns each at its last close.
pub const MAX_DELEGATIONS_PER_CLIENT: usize = 16_384;
pub const MAX_CALLBACK_SLOTS: u32 = 16;
/// For one client. Recalls are never dropped, and number no more than its delegations.
pub const MAX_QUEUED_CALLBACKS: usize = 2 * MAX_DELEGATIONS_PER_CLIENT;

/// Smaller files stay with the metadata server, and so never cost a session with a data server.
pub const LEAST_STRIPED_BYTES: u64 = 1 << 20;
/// Of one data server, for each transport. Linux trunks no more.
pub const MAX_RAILS: usize = 16;

/// How many sessions, and how many stateids, each thread remembers.
pub const MAX_REMEMBERED_PER_THREAD: usize = 8192;

const _: () = assert!(MAX_OPENS_PER_CLIENT < MAX_OPENS && MAX_LOCKS_PER_CLIENT < MAX_LOCKS);
const _: () = assert!(MAX_CLIENTS_PER_ADDRESS < MAX_CLIENTS && MAX_CLIENTS <= MAX_SESSIONS);
