//! The calling side: one [`Connection`] type, whichever transport carries it.

mod submission;

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use wirefs_sys::buffer::{Buffer, Pool};

use crate::tcp;
use submission::Queue;
pub(crate) use submission::{Submission, Submissions, malformed_reply};

/// Bulk data of a call. It goes on the wire, with its padding, at `position` in the head.
#[derive(Clone, Debug)]
pub struct Data {
    /// Just past the data's length word.
    pub position: usize,
    pub buffer: Arc<Buffer>,
    pub range: Range<usize>,
}

impl Data {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// Where the bulk data of a reply goes.
#[derive(Debug)]
pub struct Sink {
    /// Its length is the most data that the call asks for.
    pub buffer: Buffer,
    /// Given a prefix of the whole RPC reply, finds the position just past the data's length word.
    pub locate: fn(&[u8]) -> Option<usize>,
}

#[derive(Debug)]
pub struct Request {
    /// The RPC call without its data. No two calls in flight on a connection may share an XID.
    pub head: Vec<u8>,
    pub data: Option<Data>,
    pub sink: Option<Sink>,
    /// The longest that the reply can be, without what goes to the sink.
    pub most_reply_bytes: usize,
}

#[derive(Debug)]
pub struct Response {
    /// The RPC reply. Where data went to the sink, only its length word is left here.
    pub head: Vec<u8>,
    /// The sink's buffer or one just like it, cut to the length of the data: 0 if there was none.
    pub data: Option<Buffer>,
}

/// The connection ended before the reply came. The server may or may not have run the call.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Lost {
    pub cause: Arc<io::Error>,
    /// The sink's buffer, unless it was in the middle of being filled.
    pub sink: Option<Buffer>,
}

/// Takes an RPC call from the server, and returns the reply, of under 1,000 bytes. It must not wait.
pub type CallbackHandler = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;

/// A handle on one connection, which closes when the last handle is dropped.
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle(Arc<Queue>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Connection {
    /// A connection, and the end of its queue that a transport's driver takes calls from.
    pub(crate) fn with_queue() -> (Self, Submissions) {
        let queue = Arc::new(Queue::default());
        (Self(Arc::new(Handle(queue.clone()))), Submissions::new(queue))
    }

    /// Connects over TCP, and spawns the connection's driver on the current runtime.
    pub async fn tcp(server: SocketAddr, pool: &Pool) -> io::Result<Self> {
        let stream = tcp::client::connect(server).await?;
        let (connection, submissions) = Self::with_queue();
        tokio::spawn(tcp::client::drive(stream, submissions, pool.clone()));
        Ok(connection)
    }

    /// Queues `request` at once; callers bound how many they have in flight.
    ///
    /// Dropping the future abandons the reply. The driver keeps the buffers until it has come.
    pub fn call(&self, request: Request) -> impl Future<Output = Result<Response, Lost>> + use<> {
        let answer = self.0.0.submit(request);
        async move {
            answer.await.unwrap_or_else(|_| Err(Lost { cause: submission::closed(), sink: None }))
        }
    }

    /// Has `handler` answer the server's calls from now on. Until then they are dropped.
    pub fn serve_callbacks(&self, handler: CallbackHandler) {
        *self.0.0.callback_handler.lock() = Some(handler);
    }

    /// Ends the connection now. Calls in flight fail with [`Lost`].
    pub fn close(&self) {
        self.0.0.close();
    }

    pub fn is_closed(&self) -> bool {
        self.0.0.is_closed()
    }
}
