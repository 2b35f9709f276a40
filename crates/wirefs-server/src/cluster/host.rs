//! What a member asks of the server that it runs in.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::folder::ClusterFolder;
use super::offer::Offer;
use super::records::MemberLoad;
use super::view::View;

/// All of these are called on the member's own thread, and may wait.
pub trait Host: Send + Sync {
    /// Moves whenever [`offer`](Self::offer) may have changed.
    fn offer_revision(&self) -> u64;

    fn offer(&self) -> Offer;

    fn load(&self) -> MemberLoad;

    /// Takes the list of clients from the folder `earlier`, stores it in `own`, and keeps it there.
    fn begin_term(&self, earlier: &Path, own: &Path) -> io::Result<()>;

    /// Drops all state, and leaves the stored list as it is.
    fn end_term(&self);

    /// Called after each round of a term, with what that round has brought.
    fn led(&self, news: News);
}

#[derive(Clone, Copy, Debug, Default)]
pub struct News {
    /// A striping has come or gone.
    pub stripings_changed: bool,
    pub fences_enforced: bool,
    /// An earlier leader lives, and the kernel still has the locks that it took for clients.
    pub predecessor_holds_locks: bool,
    /// This leader is about to hand over.
    pub is_last: bool,
}

/// What a member has in any role.
pub struct Own {
    pub folder: ClusterFolder,
    pub view: Arc<View>,
    pub host: Arc<dyn Host>,
    pub offer: Offer,
    pub offer_revision: u64,
}
