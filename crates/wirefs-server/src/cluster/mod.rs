//! Several servers as one, through a folder on the file system that they share.
//!
//! One member leads for a term, and is the metadata server. Every member is a data server. They
//! never talk to each other: each rewrites its [`Heartbeat`](records::Heartbeat) in the [`folder`],
//! and the [`leader`] its [`Roster`](records::Roster). A member may serve only for its failover time from its last
//! look at the folder, so the others can tell when one that is silent has stopped.
//!
//! [`member`] does one round of this on a thread of its own. Calls see the outcome in the [`View`].

mod folder;
mod host;
mod leader;
mod member;
mod offer;
mod records;
mod silence;
mod term;
mod view;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use wirefs_sys::sync::SharedMutex;

pub(crate) use folder::server_state;
pub(crate) use host::{Host, News};
use member::Member;
pub(crate) use member::Settings;
pub(crate) use offer::{Offer, OfferedExport};
pub(crate) use records::{Listed, MemberLoad, Rail, Standing};
pub(crate) use view::{Fence, Leadership, Striping, Ticket, View};

const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long a stop waits for a round that hangs with the file system.
const LEAVING_PATIENCE: Duration = Duration::from_secs(2);

/// This server's place in a cluster.
pub(crate) struct Membership {
    pub view: Arc<View>,
    has_left: SharedMutex<Option<Receiver<()>>>,
}

impl Membership {
    /// A member that finds no leader has become it when this returns.
    pub fn join(settings: Settings, view: Arc<View>, host: Arc<dyn Host>) -> io::Result<Self> {
        let mut member = Member::register(settings, view.clone(), host)?;
        member.round(Duration::ZERO)?;
        let (left, has_left) = channel();
        std::thread::Builder::new().name("wirefs-cluster".into()).spawn(move || {
            member.run();
            drop((member, left));
        })?;
        Ok(Self { view, has_left: SharedMutex::new(Some(has_left)) })
    }

    /// Moves all work to other members. It goes on after `patience`, which only ends the wait.
    pub fn drain(&self, patience: Duration) -> Result<(), &'static str> {
        let deadline = Instant::now() + patience;
        while !self.view.is_drained() {
            if !self.view.has_successor() {
                self.view.set_draining(false);
                return Err("no other member could take over");
            } else if Instant::now() >= deadline {
                return Err("the member is still being emptied; `wirefs status` shows the cluster");
            }
            self.view.set_draining(true);
            std::thread::sleep(DRAIN_POLL);
        }
        Ok(())
    }

    /// Call once no more calls are served.
    pub fn leave(&self) {
        self.view.stop();
        let left = self.has_left.lock().take().map(|it| it.recv_timeout(LEAVING_PATIENCE));
        if left == Some(Err(RecvTimeoutError::Timeout)) {
            tracing::warn!("the cluster's folder does not answer, so this member leaves unheard");
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
