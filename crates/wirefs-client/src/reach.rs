//! Making the first connection to a server, over the best transport that both ends have.

use std::io::ErrorKind;
use std::pin::pin;
use std::time::Duration;

use wirefs_transport::client::Connection;

use crate::rpc::{Caller, Endpoint};
use crate::{Error, Result, Transport, Url};

const TCP_PORT: u16 = 2049;
const RDMA_PORT: u16 = 20049;
/// How long to try a better way when there is one that would do.
pub(crate) const TRIAL: Duration = Duration::from_secs(5);
/// How long RDMA may still take once TCP has connected. It is counted in short pauses, so that the
/// time which this thread spends opening a device is not held against the server.
const RDMA_GRACE: (u32, Duration) = (50, Duration::from_millis(10));

pub(crate) fn port(url: &Url, transport: Transport) -> u16 {
    let port_is_rdma = url.transport == Some(Transport::Rdma) && url.rdma_port.is_none();
    match transport {
        Transport::Tcp => url.port.filter(|_| !port_is_rdma).unwrap_or(TCP_PORT),
        Transport::Rdma => url.rdma_port.or(url.port).unwrap_or(RDMA_PORT),
    }
}

pub(crate) async fn reach_best(url: &Url, caller: &Caller) -> Result<(Endpoint, Connection)> {
    let over = |transport| reach(url, caller, &url.host, transport);
    match url.transport {
        None if (url.port.is_none() || url.rdma_port.is_some()) && !url.uses_tls() => {
            prefer(over(Transport::Rdma), over(Transport::Tcp)).await
        }
        transport => over(transport.unwrap_or(Transport::Tcp)).await,
    }
}

/// Tries both at once, and takes TCP only when RDMA has failed or fallen well behind.
pub(crate) async fn prefer<T>(
    rdma: impl Future<Output = Result<T>>,
    tcp: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (mut rdma, mut tcp) = (pin!(tokio::time::timeout(TRIAL, rdma)), pin!(tcp));
    let mut fallback = None;
    let wait_for_tcp = async {
        if fallback.insert(tcp.as_mut().await).is_err() {
            std::future::pending::<()>().await;
        }
        for _ in 0..RDMA_GRACE.0 {
            tokio::time::sleep(RDMA_GRACE.1).await;
        }
    };
    tokio::select! {
        biased;
        tried = &mut rdma => match tried {
            Ok(Ok(reached)) => return Ok(reached),
            Ok(Err(error)) => tracing::debug!("using TCP: {error}"),
            Err(_) => tracing::debug!("using TCP: RDMA did not connect in time"),
        },
        () = wait_for_tcp => tracing::debug!("using TCP: it connected, and RDMA has not"),
    }
    match fallback {
        Some(outcome) => outcome,
        None => tcp.await,
    }
}

/// The first address of `host` that answers.
pub(crate) async fn reach(
    url: &Url,
    caller: &Caller,
    host: &str,
    transport: Transport,
) -> Result<(Endpoint, Connection)> {
    let unknown = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::HostUnreachable, format!("cannot find {host}: {cause}"))
    };
    let addresses = tokio::net::lookup_host((host, port(url, transport))).await;
    let mut failure = unknown(&"it has no address");
    for address in addresses.map_err(|error| unknown(&error))? {
        let endpoint =
            Endpoint { address, transport, traffic_class: url.traffic_class, is_protected: true };
        match endpoint.connect(caller).await {
            Ok(connection) => return Ok((endpoint, connection)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Each way is how many milliseconds it takes, and whether it then connects.
    async fn race(
        rdma: (u64, bool),
        tcp: (u64, bool),
    ) -> (std::result::Result<&'static str, String>, u128) {
        let attempt = |name: &'static str, (time, connects): (u64, bool)| async move {
            sleep(Duration::from_millis(time)).await;
            if connects { Ok(name) } else { Err(Error::invalid(name)) }
        };
        let start = Instant::now();
        let chosen = prefer(attempt("rdma", rdma), attempt("tcp", tcp)).await;
        (chosen.map_err(|error| error.to_string()), start.elapsed().as_millis())
    }

    #[test]
    fn a_port_is_for_tcp_unless_only_rdma_can_be_meant() {
        for (address, ports) in [
            ("host/", [2049, 20049]),
            ("host:1/?proto=rdma", [2049, 1]),
            ("host:1/?proto=rdma&rdma_port=2", [1, 2]),
        ] {
            let url = format!("nfs://{address}").parse().unwrap();
            assert_eq!([Transport::Tcp, Transport::Rdma].map(|over| port(&url, over)), ports);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_is_silent_over_rdma_costs_half_a_second() {
        assert_eq!(race((60_000, false), (1, true)).await, (Ok("tcp"), 501));
        assert_eq!(race((2, false), (3, true)).await, (Ok("tcp"), 3));
        assert_eq!(race((300, true), (1, true)).await, (Ok("rdma"), 300));
        assert_eq!(race((3000, true), (1, false)).await, (Ok("rdma"), 3000));
        assert_eq!(race((9, false), (1, false)).await, (Err("tcp".into()), 9));
    }
}
