//! The calling side: one [`Connection`] type, whichever transport carries it.

mod kerberos;
mod message;
mod submission;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use wirefs_proto::gss::Flavor;
use wirefs_sys::buffer::Pool;
use wirefs_sys::sync::LocalMutex;

use crate::tcp::{self, Stream};
use crate::tls::Connector;
use kerberos::Initiator;
pub(crate) use message::malformed_reply;
pub use message::{CallbackHandler, Data, Lost, Request, Response, Sink};
use submission::Queue;
pub(crate) use submission::{Submission, Submissions};

/// A handle on one connection, which closes when the last handle is dropped.
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle {
    queue: Arc<Queue>,
    kerberos: OnceLock<Protection>,
}

/// A call in flight holds this, and must not keep its connection open.
type Protection = Arc<(LocalMutex<Initiator>, Arc<Queue>)>;

impl Drop for Handle {
    fn drop(&mut self) {
        self.queue.close();
    }
}

impl Connection {
    /// A connection, and the end of its queue that a transport's driver takes calls from.
    pub(crate) fn with_queue() -> (Self, Submissions) {
        let queue = Arc::new(Queue::default());
        (
            Self(Arc::new(Handle { queue: queue.clone(), kerberos: OnceLock::new() })),
            Submissions::new(queue),
        )
    }

    /// Connects over TCP, and spawns the connection's driver on the current runtime.
    pub async fn tcp(server: SocketAddr, pool: &Pool) -> io::Result<Self> {
        Ok(Self::on(Stream::plain(tcp::client::connect(server).await?), pool))
    }

    /// The same with TLS. A server that does not offer it gets no call.
    pub async fn tls(server: SocketAddr, pool: &Pool, tls: &Connector) -> io::Result<Self> {
        Ok(Self::on(Stream::start_tls(tcp::client::connect(server).await?, tls, pool).await?, pool))
    }

    fn on(stream: Stream, pool: &Pool) -> Self {
        let (connection, submissions) = Self::with_queue();
        tokio::spawn(tcp::client::drive(stream, submissions, pool.clone()));
        connection
    }

    /// Has every call go under the user's ticket for `nfs@host`, whatever credential it names. Call
    /// this first.
    pub async fn authenticate(&self, host: &str, flavor: Flavor) -> io::Result<()> {
        let answer = |request| {
            let answer = self.call(request);
            async { answer.await.map_err(|lost| io::Error::new(lost.cause.kind(), lost.cause)) }
        };
        let initiator = Initiator::establish(host, flavor, answer).await?;
        let _ = self.0.kerberos.set(Arc::new((LocalMutex::new(initiator), self.0.queue.clone())));
        Ok(())
    }

    /// Queues `request` at once; callers bound how many they have in flight.
    ///
    /// Dropping the future abandons the reply. The driver keeps the buffers until it has come.
    pub fn call(
        &self,
        mut request: Request,
    ) -> impl Future<Output = Result<Response, Lost>> + use<> {
        let queue = &self.0.queue;
        let (answer, sealed) = match self.0.kerberos.get() {
            None => (queue.submit(request), None),
            Some(protection) => {
                // Held while the call is queued, so that calls go out in the order of their numbers.
                let mut initiator = protection.0.lock();
                let sealed = initiator.seal(&mut request).map_err(|cause| queue.end(&cause.into()));
                (queue.submit(request), sealed.ok().map(|it| Box::new((it, protection.clone()))))
            }
        };
        async move {
            let lost = |cause| Lost { cause, sink: None };
            let response = answer.await.unwrap_or_else(|_| Err(lost(submission::closed())))?;
            let Some(sealed) = sealed else { return Ok(response) };
            let (initiator, queue) = &*sealed.1;
            let opened = initiator.lock().open(sealed.0, response);
            opened.map_err(|cause| lost(cause.into())).inspect_err(|lost| queue.end(&lost.cause))
        }
    }

    /// Has `handler` answer the server's calls from now on. Until then they are dropped.
    pub fn serve_callbacks(&self, handler: CallbackHandler) {
        *self.0.queue.callback_handler.lock() = Some(handler);
    }

    /// Ends the connection now. Calls in flight fail with [`Lost`].
    pub fn close(&self) {
        self.0.queue.close();
    }

    pub fn is_closed(&self) -> bool {
        self.0.queue.is_closed()
    }
}
