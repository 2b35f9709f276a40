//! Tells the service manager how the server is doing (sd_notify(3)).

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

pub fn notify(state: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = || -> io::Result<usize> {
        let address = match socket.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&socket)?,
        };
        UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::warn!("cannot tell the service manager {state}: {error}");
    }
}

/// Shows that the process still runs, if the unit has `WatchdogSec=`.
pub async fn feed_watchdog() {
    let limit = std::env::var("WATCHDOG_USEC").ok().and_then(|text| text.parse().ok());
    let Some(limit) = limit.map(Duration::from_micros) else { return };
    loop {
        notify("WATCHDOG=1");
        tokio::time::sleep(limit / 3).await;
    }
}
