//! The thread on which NLM waits for the network and the clock. It touches no disk.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::monitor::{self, Sockets, Subscriptions};
use super::service::Nlm;

/// How often idle hosts and a new rpc.statd are looked for.
const ROUND_GAP: Duration = Duration::from_secs(5);

pub(crate) struct Keeper(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Keeper {
    /// It tells the hosts of the last run to reclaim, so call this once they can reach us.
    pub fn start(nlm: Arc<Nlm>, sockets: Sockets) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let subscriptions = Subscriptions::default();
        let entered = runtime.enter();
        for socket in sockets.from_clients.into_iter().chain(sockets.from_statd) {
            let socket = UdpSocket::from_std(socket)?;
            runtime.spawn(monitor::listen(nlm.clone(), socket, subscriptions.tokens.clone()));
        }
        drop(entered);
        if let Some(mut tasks) = nlm.new_tasks.lock().take() {
            runtime.spawn(async move {
                while let Some(task) = tasks.recv().await {
                    tokio::spawn(task);
                }
            });
        }
        runtime.spawn(keep_hosts(nlm, subscriptions));
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("wirefs-nlm".into());
        Ok(Self(Some((stop, thread.spawn(move || _ = runtime.block_on(stopped))?))))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

async fn keep_hosts(nlm: Arc<Nlm>, mut subscriptions: Subscriptions) {
    loop {
        if let Some(since) = Instant::now().checked_sub(nlm.nfs4.settings.lease)
            && !nlm.nfs4.in_grace()
        {
            nlm.withdraw_idle_hosts(since);
        }
        subscriptions.renew(&nlm).await;
        _ = timeout(ROUND_GAP, nlm.host_enrolled.notified()).await;
    }
}
