//! Reading and writing a socket that never blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::task::{Context, Poll, ready};

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;

type Fill<'a> = &'a mut dyn FnMut(&mut [IoSliceMut<'_>]) -> io::Result<usize>;

/// Reads once into the room that `with_room` offers. The end of the stream is `UnexpectedEof`.
#[inline]
pub(super) fn poll_read(
    socket: &TcpStream,
    cx: &mut Context<'_>,
    mut with_room: impl FnMut(Fill<'_>) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_read_ready(cx))?;
        let mut received = None;
        let attempt = socket.try_io(Interest::READABLE, || {
            let mut drained = false;
            received = Some(with_room(&mut |parts| {
                let room: usize = parts.iter().map(|part| part.len()).sum();
                let count = match parts {
                    [only] => rustix::net::recv(socket, &mut **only, RecvFlags::empty())?.0,
                    _ => rustix::io::readv(socket, parts)?,
                };
                drained = count < room;
                Ok(count)
            })?);
            // A short read emptied the socket. Saying so now saves the call that would find out.
            if drained { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        match (received, attempt) {
            (Some(0), _) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            (Some(count), _) => return Poll::Ready(Ok(count)),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}

#[inline]
pub(super) fn send(
    socket: &TcpStream,
    slices: &[IoSlice<'_>],
    has_more: bool,
) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL | if has_more { SendFlags::MORE } else { SendFlags::empty() };
    Ok(rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags)?)
}
