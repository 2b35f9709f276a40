//! The doctor's side of an agent: its requests, and the `rpc` rung's load.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tokio::time::timeout;
use wirefs_proto::rpc::{CallHeader, Credential, Refusal, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::buffer::{Buffer, Pool};
use wirefs_transport::client::{self, Connection, Data, Sink};

use super::protocol::{self, CONTROL_BYTES_LIMIT, Description, Request};
use crate::report::{Direction, Shape, Transport};
use crate::{Error, Result, wire};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Enough for the longest disk load, with the filling of its file.
const REPLY_LIMIT: Duration = Duration::from_secs(90);
const HEAD_BYTES: usize = 64;

pub struct Peer {
    pub address: SocketAddr,
    pub description: Description,
    control: Connection,
    /// Those of the `rpc` rung, by transport. They stay open, with their windows and credits.
    loaded: [Vec<Connection>; 2],
    pool: Pool,
    runtime: Arc<Runtime>,
}

impl Peer {
    pub fn connect(address: SocketAddr, runtime: Arc<Runtime>) -> Result<Self> {
        let pool = wire::pool();
        let control = runtime.block_on(within(CONNECT_LIMIT, Connection::tcp(address, &pool)));
        let control = control.map_err(failed)?;
        let greeted =
            runtime.block_on(within(CONNECT_LIMIT, call(&control, request_of(protocol::NULL))));
        greeted.map_err(failed)?;
        let (description, loaded) = Default::default();
        let mut peer = Self { address, description, control, loaded, pool, runtime };
        peer.description = peer.describe()?;
        Ok(peer)
    }

    pub fn describe(&self) -> Result<Description> {
        self.ask(&Request::Describe)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut request_call = request_of(protocol::CONTROL);
        let text = serde_json::json!(request).to_string();
        Encoder::new(&mut request_call.head).opaque(text.as_bytes());
        request_call.most_reply_bytes += CONTROL_BYTES_LIMIT;
        let response =
            self.runtime.block_on(within(REPLY_LIMIT, call(&self.control, request_call)));
        let head = response.map_err(failed)?.head;
        let mut results = Decoder::new(&head);
        let text = results.get::<ReplyHeader>().and_then(|_| results.opaque(CONTROL_BYTES_LIMIT));
        let answer: std::result::Result<T, String> =
            serde_json::from_slice(text.map_err(failed)?).map_err(failed)?;
        answer.map_err(Error::Failed)
    }

    pub fn offers(&self, transport: Transport) -> bool {
        transport == Transport::Tcp || self.description.wire_rdma_port.is_some()
    }

    /// Bytes a second of bare streams.
    pub fn wire(
        &self,
        transport: Transport,
        direction: Direction,
        streams: u32,
        slice: Duration,
    ) -> Result<f64> {
        let at = |port| SocketAddr::new(self.address.ip(), port);
        let Description { wire_tcp_port, wire_rdma_port, .. } = self.description;
        match transport {
            Transport::Tcp => wire::tcp::measure(at(wire_tcp_port), direction, streams, slice),
            Transport::Rdma => {
                wire::rdma::measure(at(wire_rdma_port.unwrap_or(0)), direction, streams, slice)
            }
        }
        .map_err(failed)
    }

    /// Bytes a second of calls with bulk data, over as many connections as `shape` has streams.
    pub fn rpc(
        &mut self,
        transport: Transport,
        direction: Direction,
        shape: Shape,
        slice: Duration,
    ) -> Result<f64> {
        while self.loaded[transport as usize].len() < shape.streams as usize {
            let connection = self.runtime.block_on(within(CONNECT_LIMIT, self.open(transport)));
            self.loaded[transport as usize].push(connection.map_err(failed)?);
        }
        let source = Arc::new(wire::block(&self.pool));
        let connections = self.loaded[transport as usize].iter().take(shape.streams as usize);
        let loads = connections.map(|connection| {
            let sinks = (0..shape.depth).map(|_| {
                (direction == Direction::Read)
                    .then(|| self.pool.take_anyway(shape.block_bytes as usize))
            });
            let (connection, source) = (connection.clone(), source.clone());
            let block_bytes = shape.block_bytes as usize;
            (Loader { connection, source, block_bytes }, sinks.collect())
        });
        let loads: Vec<_> = loads.collect();
        let start = Instant::now();
        let spawn =
            |(loader, sinks): (Loader, _)| self.runtime.spawn(loader.run(sinks, start + slice));
        let tasks = futures_util::future::try_join_all(loads.into_iter().map(spawn));
        let all = async { tasks.await?.into_iter().sum::<io::Result<u64>>() };
        let bytes = self.runtime.block_on(within(REPLY_LIMIT, all)).map_err(failed)?;
        Ok(bytes as f64 / start.elapsed().as_secs_f64())
    }

    pub(super) async fn open(&self, transport: Transport) -> io::Result<Connection> {
        match (transport, self.description.rpc_rdma_port) {
            (Transport::Tcp, _) => Connection::tcp(self.address, &self.pool).await,
            (Transport::Rdma, Some(port)) => {
                Connection::rdma(SocketAddr::new(self.address.ip(), port), &self.pool, None).await
            }
            (Transport::Rdma, None) => Err(io::Error::other("the agent has no RDMA")),
        }
    }
}

struct Loader {
    connection: Connection,
    source: Arc<Buffer>,
    block_bytes: usize,
}

impl Loader {
    /// Keeps one call in flight for each of `sinks` until `end`, and returns the bytes moved.
    async fn run(self, sinks: Vec<Option<Buffer>>, end: Instant) -> io::Result<u64> {
        let mut calls: FuturesUnordered<_> = sinks.into_iter().map(|sink| self.one(sink)).collect();
        let mut bytes = 0;
        while let Some(sink) = calls.next().await.transpose()? {
            bytes += sink.as_ref().map_or(self.block_bytes, |sink| sink.len()) as u64;
            if Instant::now() < end {
                calls.push(self.one(sink));
            }
        }
        Ok(bytes)
    }

    /// A READ into `sink`, which comes back, or a WRITE if there is none.
    async fn one(&self, sink: Option<Buffer>) -> io::Result<Option<Buffer>> {
        let mut request = request_of(if sink.is_some() { protocol::READ } else { protocol::WRITE });
        let position = Encoder::new(&mut request.head).u32(self.block_bytes as u32).position();
        match sink {
            Some(mut buffer) => {
                buffer.set_len(self.block_bytes);
                request.sink = Some(Sink { buffer, locate });
            }
            None => {
                let (buffer, range) = (self.source.clone(), 0..self.block_bytes);
                request.data = Some(Data { position, buffer, range });
            }
        }
        Ok(call(&self.connection, request).await?.data)
    }
}

pub(super) fn locate(reply: &[u8]) -> Option<usize> {
    let mut decoder = Decoder::new(reply);
    decoder.get::<ReplyHeader>().ok()?.outcome.ok()?;
    decoder.u32().ok().map(|_| decoder.position())
}

pub(super) fn request_of(procedure: u32) -> client::Request {
    static XIDS: AtomicU32 = AtomicU32::new(1);
    let (xid, credential) = (XIDS.fetch_add(1, Relaxed), Credential::None);
    let (program, version) = (protocol::PROGRAM, protocol::VERSION);
    let mut head = Vec::with_capacity(HEAD_BYTES);
    Encoder::new(&mut head).put(&CallHeader { xid, program, version, procedure, credential });
    client::Request { head, data: None, sink: None, most_reply_bytes: HEAD_BYTES }
}

pub(super) async fn call(
    connection: &Connection,
    request: client::Request,
) -> io::Result<client::Response> {
    let response = connection.call(request).await.map_err(io::Error::other)?;
    let header: ReplyHeader = Decoder::new(&response.head).get().map_err(io::Error::other)?;
    match header.outcome {
        Ok(()) => Ok(response),
        Err(Refusal::Auth(_)) => Err(io::Error::other("its --allow does not cover this host")),
        Err(refusal) => Err(io::Error::other(refusal)),
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(limit, work).await?
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Failed(error.to_string())
}
