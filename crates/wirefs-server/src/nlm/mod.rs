//! NLM, the locks of NFSv3, in the same table and grace period as NFSv4's.
//!
//! | Module | Job |
//! |---|---|
//! | [`procedures`] | The calls that clients make |
//! | [`keeper`], [`monitor`] | The thread for what waits on the network, and NSM |
//! | [`waiting`] | Granting a blocked lock, and telling its owner |
//! | [`service`], [`hosts`], [`holdings`] | Who holds what |
//! | [`outgoing`] | Calls to other hosts |

mod holdings;
mod hosts;
mod keeper;
mod monitor;
mod outgoing;
mod procedures;
mod service;
mod waiting;

pub(crate) use keeper::Keeper;
pub(crate) use monitor::{NOTICE_VERSION, Sockets, notify_awaited};
pub(crate) use procedures::serve;
pub(crate) use service::Nlm;
