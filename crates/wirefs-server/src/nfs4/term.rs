//! A metadata server's terms as its cluster's leader. To clients, each is a restart of one server.
//!
//! All of these run on the member's own thread, and may wait.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use super::client_list::ClientList;
use super::service::Nfs4;
use crate::chores::Disk;
use crate::cluster::News;

impl Nfs4 {
    /// Takes the list of clients from the folder `earlier`, and keeps it in `own`.
    pub fn begin_term(&self, earlier: &Path, own: &Path) -> io::Result<()> {
        let (clients, list) = (ClientList::new(earlier).load()?, ClientList::new(own));
        list.save(clients.clone())?;
        self.settings.announce_grace(&clients);
        let mut storing = self.client_list.lock();
        self.state.begin_term(clients, Instant::now() + self.settings.grace);
        *storing = Some(list);
        self.is_stopping.store(false, Release);
        Ok(())
    }

    pub fn led(self: &Arc<Self>, news: News) {
        if let Some(view) = self.cluster().filter(|_| news.stripings_changed) {
            self.state.follow_stripings(view, Instant::now());
        }
        if news.fences_enforced {
            self.settle_later();
        }
        for file in self.mirrors.overrule_kernel(news.predecessor_holds_locks) {
            let nfs4 = self.clone();
            self.chores.add(Disk::Device(file.device), move || {
                if !nfs4.mirrors.with(nfs4.files(), file, Instant::now(), |it| it.retake()) {
                    let inode = file.inode;
                    tracing::warn!(
                        "a local program and a client both have a lock on inode {inode}"
                    );
                }
            });
        }
        if news.is_last {
            self.recall_before_stopping();
        }
    }

    /// Call once no more calls are answered. The kernel has none of the clients' locks afterwards.
    pub fn end_term(self: &Arc<Self>) {
        self.state.withdraw_idle_clients();
        self.settle();
        *self.client_list.lock() = None;
        self.state.end_term(Instant::now()).into_iter().for_each(|released| self.release(released));
    }
}
