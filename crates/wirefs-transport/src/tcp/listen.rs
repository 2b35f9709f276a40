//! Takes TCP connections, and hands each to a loop.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::task::spawn_local;

use crate::server::{Arrival, EventLoop, Loops, Server, Service};

const LISTEN_BACKLOG: i32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Listens on `address`. The unspecified IPv6 address takes IPv4 too.
pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(!address.ip().is_unspecified())?;
    }
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

impl<S: Service> Server<S> {
    pub fn accept_tcp(&self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let loops = self.loops.clone();
        self.loops.run_on(0, move |event_loop| {
            let home = event_loop.clone();
            spawn_local(async move {
                if let Err(error) = accept(&loops, listener, &home).await {
                    tracing::error!("cannot accept TCP connections: {error}");
                }
            });
        });
        Ok(())
    }
}

async fn accept<S: Service>(
    loops: &Loops<S>,
    listener: TcpListener,
    home: &EventLoop<S>,
) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let port = listener.local_addr()?.port();
    while !home.is_draining() {
        let Ok((stream, address)) = listener.accept().await else {
            // Out of descriptors or memory: the connection waits in the backlog.
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let Ok(stream) = stream.into_std() else { continue };
        let Some((index, admission)) = loops.admissions.admit(address, port, Arrival::Tcp(&stream))
        else {
            continue;
        };
        let tls = loops.tls.clone();
        loops.run_on(index, move |event_loop| {
            let served = super::server::serve(stream, event_loop.clone(), admission, tls);
            spawn_local(async move {
                if let Err(error) = served.await {
                    tracing::debug!("closed the connection from {address}: {error}");
                }
            });
        });
    }
    Ok(())
}
