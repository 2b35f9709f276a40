//! TLS on one socket.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::net::TcpStream;
use wirefs_sys::buffer::{Buffer, Pool};

use super::inbox::Inbox;
use super::socket;

/// How much is encrypted for one system call, and read in one. It stays in the CPU's cache.
const BATCH_BYTES: usize = 128 << 10;
const RECORD_BYTES: usize = 16 << 10;
/// After 2^24 records rustls would change its key, which Linux up to 6.13 cannot follow. So the
/// connection ends before that, and the client makes another.
const RECORDS_PER_KEY_LIMIT: usize = (1 << 24) - 1024;

pub(super) struct Session {
    connection: rustls::Connection,
    pool: Pool,
    /// What has come from the socket, of which `unread` has yet to be decrypted.
    received: Option<Buffer>,
    unread: Range<usize>,
    /// Bytes that have been encrypted, and will count as sent when their records have all gone.
    unsent_bytes: usize,
    sent_records: usize,
}

struct Writer<'a>(&'a TcpStream);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        socket::send(self.0, slices, false)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Session {
    pub async fn shake_hands(
        mut connection: rustls::Connection,
        socket: &TcpStream,
        pool: Pool,
    ) -> io::Result<Self> {
        connection.set_buffer_limit(Some(BATCH_BYTES));
        let mut session = Self {
            connection,
            pool,
            received: None,
            unread: 0..0,
            unsent_bytes: 0,
            sent_records: 0,
        };
        loop {
            if session.connection.wants_write() {
                socket.async_io(Interest::WRITABLE, || session.flush(socket)).await?;
            } else if !session.connection.is_handshaking() {
                return Ok(session);
            } else if session.unread.is_empty() {
                poll_fn(|cx| session.poll_fill(socket, cx)).await?;
            } else if let Err(error) = session.decrypt_more() {
                // The alert tells the peer why.
                let _ = session.flush(socket);
                return Err(error);
            }
        }
    }

    pub fn has_peer_certificate(&self) -> bool {
        self.connection.peer_certificates().is_some_and(|chain| !chain.is_empty())
    }

    pub fn poll_receive(
        &mut self,
        socket: &TcpStream,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
    ) -> Poll<io::Result<()>> {
        while inbox.receive(|parts| self.read(parts))? == 0 {
            ready!(self.poll_fill(socket, cx))?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_fill(&mut self, socket: &TcpStream, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // One buffer for each connection, whose number is limited. An idle one holds none.
        let mut buffer = self.received.take().unwrap_or_else(|| self.pool.take_anyway(BATCH_BYTES));
        let count = ready!(socket::poll_read(socket, cx, |fill| fill(&mut [IoSliceMut::new(
            &mut buffer
        )])))?;
        (self.received, self.unread) = (Some(buffer), 0..count);
        Poll::Ready(Ok(()))
    }

    /// Returns 0 only if it needs more from the socket.
    fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut total = 0;
        for part in parts {
            let mut room = &mut **part;
            while !room.is_empty() {
                match self.connection.reader().read(room) {
                    Ok(0) if total == 0 => return Err(ErrorKind::UnexpectedEof.into()),
                    Ok(0) => return Ok(total),
                    Ok(count) => (total, room) = (total + count, &mut room[count..]),
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                    Err(_) if self.unread.is_empty() => return Ok(total),
                    Err(_) => self.decrypt_more()?,
                }
            }
        }
        Ok(total)
    }

    fn decrypt_more(&mut self) -> io::Result<()> {
        let mut unread = self.received.as_ref().map_or(&[][..], |it| &it[self.unread.clone()]);
        match self.connection.read_tls(&mut unread)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.unread.start += count,
        }
        let failed = |error| io::Error::new(ErrorKind::PermissionDenied, format!("TLS: {error}"));
        self.connection.process_new_packets().map(drop).map_err(failed)
    }

    /// After `WouldBlock`, the next call must start with the same bytes.
    pub fn send(&mut self, socket: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.unsent_bytes == 0 {
            if self.sent_records >= RECORDS_PER_KEY_LIMIT {
                return Err(io::Error::other("its TLS key has been used up"));
            }
            self.unsent_bytes = self.connection.writer().write_vectored(slices)?;
            self.sent_records += self.unsent_bytes.div_ceil(RECORD_BYTES);
        }
        self.flush(socket)?;
        Ok(std::mem::take(&mut self.unsent_bytes))
    }

    fn flush(&mut self, socket: &TcpStream) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Writer(socket))?;
        }
        Ok(())
    }
}
