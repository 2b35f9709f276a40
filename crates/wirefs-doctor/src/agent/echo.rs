//! The self-test's calls. The agent returns their bytes inverted, so no stale buffer can pass.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use wirefs_proto::rpc::ReplyHeader;
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_transport::MAX_PAYLOAD_BYTES;
use wirefs_transport::client::{Connection, Data, Request, Sink};

use super::peer::{Peer, call, locate, request_of, within};
use super::protocol;
use crate::report::Transport;
use crate::wire;

const TRIAL_LIMIT: Duration = Duration::from_secs(120);
const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// Around the sizes at which devices and protocols change their ways.
const SMALL_SIZES: [usize; 12] = [0, 1, 2, 3, 4, 47, 95, 219, 1000, 4095, 4096, 8192];
const LARGE_SIZES: [usize; 9] = [
    9000,
    9217,
    16 << 10,
    16385,
    49_153,
    64 << 10,
    262_147,
    MAX_PAYLOAD_BYTES - 1,
    MAX_PAYLOAD_BYTES,
];
const LONG_SIZES: [usize; 4] = [9000, 9300, 65_537, 500_001];

#[derive(Clone, Copy)]
pub enum Trial {
    Inline,
    Chunks,
    LongMessages,
    Parallel,
    Connections,
    Reconnection,
}

pub const TRIALS: [(&str, Trial); 6] = [
    ("small messages", Trial::Inline),
    ("data of up to 1 MiB, each way", Trial::Chunks),
    ("long calls and replies", Trial::LongMessages),
    ("mixed calls at once", Trial::Parallel),
    ("8 connections at once", Trial::Connections),
    ("reconnecting with calls in flight", Trial::Reconnection),
];

pub struct Echo<'a> {
    peer: &'a Peer,
    transport: Transport,
}

impl<'a> Echo<'a> {
    /// Fails unless a connection can be made.
    pub async fn connect(peer: &'a Peer, transport: Transport) -> io::Result<Self> {
        let echo = Self { peer, transport };
        echo.open().await.map(|_| echo)
    }

    /// On connections of its own, so that one failure does not cause the next. Counts the calls.
    pub async fn run(&self, trial: Trial) -> io::Result<usize> {
        within(TRIAL_LIMIT, async {
            let mixed =
                |count| (0..count).map(|n| (LARGE_SIZES[n % 7] + n, LONG_SIZES[1] * (n % 3)));
            match trial {
                Trial::Inline => self.in_turn(SMALL_SIZES.map(|size| (size, 0))).await,
                Trial::Chunks => self.in_turn(LARGE_SIZES.map(|size| (size, 0))).await,
                Trial::LongMessages => {
                    self.in_turn(
                        LONG_SIZES.into_iter().flat_map(|size| [(0, size), (20_001, size)]),
                    )
                    .await
                }
                Trial::Parallel => self.at_once(mixed(96)).await,
                Trial::Connections => {
                    Ok(try_join_all((0..8).map(|_| self.at_once(mixed(8)))).await?.iter().sum())
                }
                Trial::Reconnection => {
                    let mut calls = 0;
                    for _ in 0..6 {
                        let cut = self.open().await?;
                        (0..4).for_each(|_| drop(cut.call(self.request((256 << 10, 0)).0)));
                        self.check(&cut, (8, 0)).await?;
                        (0..4).for_each(|_| drop(cut.call(self.request((256 << 10, 0)).0)));
                        tokio::task::yield_now().await;
                        cut.close();
                        calls += 1 + self.at_once(mixed(4)).await?;
                    }
                    Ok(calls)
                }
            }
        })
        .await
    }

    async fn open(&self) -> io::Result<Connection> {
        within(CONNECT_LIMIT, self.peer.open(self.transport)).await
    }

    async fn in_turn(&self, sizes: impl IntoIterator<Item = (usize, usize)>) -> io::Result<usize> {
        let (connection, mut calls) = (self.open().await?, 0);
        for sizes in sizes {
            self.check(&connection, sizes).await?;
            calls += 1;
        }
        Ok(calls)
    }

    async fn at_once(&self, sizes: impl Iterator<Item = (usize, usize)>) -> io::Result<usize> {
        let connection = self.open().await?;
        Ok(try_join_all(sizes.map(|sizes| self.check(&connection, sizes))).await?.len())
    }

    /// A call with so much bulk data, and so much that stays in the message; and both, in a row.
    fn request(&self, (data_bytes, text_bytes): (usize, usize)) -> (Request, Vec<u8>) {
        let mut bytes = vec![0; data_bytes + text_bytes];
        fastrand::fill(&mut bytes);
        let (pool, mut request) = (wire::pool(), request_of(protocol::ECHO));
        let mut buffer = pool.take_anyway(data_bytes);
        buffer.copy_from_slice(&bytes[..data_bytes]);
        let position = Encoder::new(&mut request.head).u32(data_bytes as u32).position();
        Encoder::new(&mut request.head).opaque(&bytes[data_bytes..]);
        request.data = Some(Data { position, buffer: Arc::new(buffer), range: 0..data_bytes });
        request.sink = Some(Sink { buffer: pool.take_anyway(data_bytes), locate });
        request.most_reply_bytes += text_bytes + 4;
        (request, bytes)
    }

    async fn check(&self, connection: &Connection, sizes: (usize, usize)) -> io::Result<()> {
        let (request, sent) = self.request(sizes);
        let failed = |what: String| {
            io::Error::other(format!(
                "with {} bytes of data and {} of text: {what}",
                sizes.0, sizes.1
            ))
        };
        let response = call(connection, request).await.map_err(|it| failed(it.to_string()))?;
        let mut results = Decoder::new(&response.head);
        let text =
            results.get::<ReplyHeader>().and_then(|_| results.u32()).and_then(|_| results.get());
        let back =
            [response.data.as_deref().unwrap_or_default(), text.unwrap_or_default()].concat();
        match sent.iter().zip(&back).position(|(sent, back)| *back != !sent) {
            Some(at) => Err(failed(format!("wrong data came back, from byte {at} on"))),
            None if back.len() != sent.len() => {
                Err(failed(format!("{} bytes came back", back.len())))
            }
            None => Ok(()),
        }
    }
}
