//! Drives one connection to a server: sends what callers submit, and hands back the replies.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustc_hash::FxHashMap;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use wirefs_proto::rpc;
use wirefs_proto::xdr::padding;
use wirefs_sys::buffer::Pool;

use super::inbox::{Event, Inbox, Target};
use super::outbox::{Outbox, Outgoing, Part};
use super::{Stream, TURNS_PER_POLL, tune, yield_now};
use crate::client::{Data, Submission, Submissions, malformed_reply};

/// Calls sent and not yet answered; further ones wait in the queue of submissions.
const OUTSTANDING_LIMIT: usize = 1024;
/// A server that acknowledges no byte for this long is taken for dead.
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(120);
/// The source ports that a `secure` export asks for, as Linux's own client picks them.
const RESERVED_PORTS: std::ops::RangeInclusive<u16> = 665..=1023;

pub(crate) async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = connect_from_best_port(server).await?;
    tune(&socket)?;
    SockRef::from(&socket).set_tcp_user_timeout(Some(UNACKNOWLEDGED_LIMIT))?;
    Ok(socket)
}

/// From a reserved port if this process may, and from any port if not.
async fn connect_from_best_port(server: SocketAddr) -> io::Result<TcpStream> {
    let (new_socket, any): (fn() -> _, std::net::IpAddr) = match server {
        SocketAddr::V4(_) => (TcpSocket::new_v4, std::net::Ipv4Addr::UNSPECIFIED.into()),
        SocketAddr::V6(_) => (TcpSocket::new_v6, std::net::Ipv6Addr::UNSPECIFIED.into()),
    };
    for port in RESERVED_PORTS.rev() {
        let socket = new_socket()?;
        // Short runs would otherwise leave every reserved port in TIME-WAIT.
        socket.set_reuseaddr(true)?;
        let connected = match socket.bind(SocketAddr::new(any, port)) {
            Ok(()) => socket.connect(server).await,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
            Err(_) => break,
        };
        if !connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable) {
            return connected;
        }
    }
    new_socket()?.connect(server).await
}

/// A call on its way out. Its `Submission` waits for the reply meanwhile.
struct Call {
    head: Vec<u8>,
    data: Option<Data>,
}

impl Outgoing for Call {
    fn head(&self) -> &[u8] {
        &self.head
    }

    fn payload(&self) -> Option<(usize, Part<'_>)> {
        self.data.as_ref().map(|data| (data.position, Part::Bytes(data.bytes())))
    }
}

struct Driver {
    stream: Stream,
    submissions: Submissions,
    inbox: Inbox,
    outbox: Outbox<Call>,
    outstanding: FxHashMap<u32, Submission>,
    /// The latest call with a sink, whose memory its caller has most likely just used.
    warmest: Option<u32>,
}

/// Runs until the connection fails or its last handle is dropped, and then fails every call.
pub(crate) async fn drive(stream: Stream, submissions: Submissions, pool: Pool) {
    let (inbox, outbox) = (Inbox::new(pool), Outbox::new());
    let mut driver = Driver {
        stream,
        submissions,
        inbox,
        outbox,
        outstanding: FxHashMap::default(),
        warmest: None,
    };
    let Err(mut cause) = std::future::poll_fn(|cx| driver.poll(cx)).await;
    if cause.kind() == io::ErrorKind::UnexpectedEof {
        cause = io::Error::new(io::ErrorKind::ConnectionReset, "the server closed the connection");
    }
    drop(driver.outbox);
    driver.submissions.fail(&Arc::new(cause), driver.outstanding.into_values());
}

impl Driver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<std::convert::Infallible>> {
        for _ in 0..TURNS_PER_POLL {
            self.take_submissions(cx)?;
            let _ = self.outbox.poll_flush(&self.stream, cx, drop)?;
            ready!(self.stream.poll_receive(cx, &mut self.inbox))?;
            // Callers run now, so that the server gets their next calls while we read on.
            if self.deliver_replies()? {
                break;
            }
        }
        yield_now(cx)
    }

    fn take_submissions(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        self.submissions.poll_closed(cx)?;
        while self.outstanding.len().max(self.outbox.len()) < OUTSTANDING_LIMIT
            && let Poll::Ready(mut submission) = self.submissions.poll_next(cx)?
        {
            let request = &mut submission.request;
            let call = Call { head: std::mem::take(&mut request.head), data: request.data.take() };
            if request.sink.is_some() {
                self.warmest = Some(submission.xid);
            }
            self.outstanding.insert(submission.xid, submission);
            self.outbox.push(call);
        }
        Ok(())
    }

    /// Returns whether any message was complete.
    fn deliver_replies(&mut self) -> io::Result<bool> {
        let mut delivered = false;
        loop {
            let (head, target) = match self.inbox.next_event().map_err(io::Error::other)? {
                Event::NeedBytes => return Ok(delivered),
                Event::Begun { prefix, .. } => {
                    let xid = reply_xid(prefix);
                    if let Some(xids) = xid.zip(self.warmest.take()) {
                        swap_sinks(&mut self.outstanding, xids);
                    }
                    let call = xid.and_then(|xid| self.outstanding.get_mut(&xid));
                    let target = call.and_then(|call| target_in_sink(call, prefix));
                    self.inbox.place(target);
                    continue;
                }
                Event::Whole(record) if !rpc::is_reply(record) => {
                    // A server that calls and does not read goes unanswered.
                    if self.outbox.len() < 2 * OUTSTANDING_LIMIT
                        && let Some(head) = self.submissions.answer_callback(record)
                    {
                        self.outbox.push(Call { head, data: None });
                        delivered = true;
                    }
                    continue;
                }
                Event::Whole(record) => {
                    if let Some(call) =
                        reply_xid(record).and_then(|xid| self.outstanding.remove(&xid))
                    {
                        call.answer_inline(record)?;
                        delivered = true;
                    }
                    continue;
                }
                Event::Placed { target, rest, length } => {
                    let ends_early =
                        |target: &Target| length < target.range.end + padding(target.range.len());
                    if target.as_ref().is_some_and(ends_early) {
                        return Err(malformed_reply());
                    }
                    (rest, target)
                }
            };
            if let Some(call) = reply_xid(&head).and_then(|xid| self.outstanding.remove(&xid)) {
                match target {
                    Some(target) => finish_placed(call, head, target),
                    None => call.answer_inline(&head)?,
                }
                delivered = true;
            }
        }
    }
}

fn reply_xid(message: &[u8]) -> Option<u32> {
    rpc::xid(message).filter(|_| rpc::is_reply(message))
}

/// Lets a reply land in memory that is still in the CPU's cache, however deep the queue is.
fn swap_sinks(outstanding: &mut FxHashMap<u32, Submission>, (first, second): (u32, u32)) {
    if first != second
        && let [Some(first), Some(second)] = outstanding.get_disjoint_mut([&first, &second])
        && let (Some(first), Some(second)) = (&mut first.request.sink, &mut second.request.sink)
        && first.buffer.len() == second.buffer.len()
        && first.buffer.capacity() == second.buffer.capacity()
    {
        std::mem::swap(&mut first.buffer, &mut second.buffer);
    }
}

fn target_in_sink(call: &mut Submission, prefix: &[u8]) -> Option<Target> {
    let range = call.request.sink.as_ref()?.data_range(prefix).ok()??;
    Some(Target { range, buffer: call.request.sink.take()?.buffer, offset: 0 })
}

fn finish_placed(call: Submission, mut head: Vec<u8>, target: Target) {
    let Target { range, buffer, .. } = target;
    head.drain(range.start..range.start + padding(range.len()));
    call.answer(head, Some(buffer), range.len());
}
