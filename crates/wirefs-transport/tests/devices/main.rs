//! Both ends of RPC over RDMA, from the listener down to the work requests, on devices in software
//! that have the limits and habits of real adapters.

#[path = "../common/mod.rs"]
mod common;
mod raw;

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use common::*;
use raw::RawClient;
use wirefs_proto::rdma::{Lists, Segment};
use wirefs_sys::buffer::{Budget, MAX_PAYLOAD_BYTES, Pool};
use wirefs_transport::client::Connection;
use wirefs_transport::rdma::Listener;
use wirefs_transport::server::Server;
use wirefs_verbs::soft::profiles::{ALL, BNXT_RE, HFI1, IRDMA, MLX5, SIW};
use wirefs_verbs::soft::{Profile, SoftDevice};
use wirefs_verbs::{Access, Lent, Role};

static LOG: LazyLock<Arc<Log>> = LazyLock::new(|| {
    let log = Arc::new(Log::default());
    tracing_subscriber::fmt().with_writer(log.clone()).init();
    log
});

#[derive(Default)]
struct Log(Mutex<String>);

impl std::io::Write for &Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A server with the default listener, on a new device.
struct Site {
    device: SoftDevice,
    address: SocketAddr,
    echo: Arc<Echo>,
    server: Server<Echo>,
    pool: Pool,
    /// The memory for messages is counted for the whole process.
    _alone: MutexGuard<'static, ()>,
}

impl Site {
    fn new(profile: Profile) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        LOG.0.lock().unwrap().clear();
        let (device, (echo, server)) = (SoftDevice::add(profile), start_with(2, 512 << 20));
        let listener = Listener::bind((Ipv6Addr::UNSPECIFIED, 0).into(), None).unwrap();
        let address = SocketAddr::new(device.address(), listener.local_address().port());
        server.accept_rdma(listener);
        Self { device, address, echo, server, pool: Pool::new(Budget::new(usize::MAX)), _alone }
    }

    async fn connect(&self) -> Connection {
        Connection::rdma(self.address, &self.pool, None).await.unwrap()
    }

    /// Many calls at once, of all sizes and ways, each with bytes of its own.
    async fn exchange(&self, connection: &Connection) {
        let sizes = [0, 3, 4096, 9001, 49_153, 65_536, MAX_PAYLOAD_BYTES];
        let shape = |xid: usize| (sizes[xid % 7], [INLINE, BRIEF, LONG][xid % 3]);
        self.exchange_all(connection, (0..105).map(shape)).await;
    }

    /// Each call is given by its size and its way.
    async fn exchange_all(
        &self,
        connection: &Connection,
        calls: impl Iterator<Item = (usize, u32)>,
    ) {
        let start = |(xid, (size, way))| {
            (xid, size, connection.call(request(&self.pool, xid, way, &pattern(xid, size))))
        };
        for (xid, size, call) in (0..).zip(calls).map(start).collect::<Vec<_>>() {
            let response = tokio::time::timeout(PATIENCE, call).await.unwrap().unwrap();
            assert!(response.data.unwrap()[..] == pattern(xid, size), "call {xid}");
        }
    }

    #[track_caller]
    fn expect_no_faults(&self) {
        assert_eq!(self.device.tally().faults, [""; 0], "{}", LOG.0.lock().unwrap());
    }
}

#[tokio::test]
async fn on_every_device_parallel_calls_keep_their_bytes_and_nothing_slow_runs_on_a_loop() {
    for profile in ALL {
        let site = Site::new(profile);
        site.exchange(&site.connect().await).await;
        site.expect_no_faults();
        assert_eq!(site.echo.misaligned.load(SeqCst), 0);
        let tally = site.device.tally();
        assert!(!tally.slow_calls.keys().any(|(it, _)| it.starts_with("wirefs-loop")), "{tally:?}");
        assert_eq!(tally.inline_sends > 0, profile.inline_bytes > 0, "{}", profile.name);
    }
}

/// So many small replies have one that is signalled, which completes ahead of the Read.
#[tokio::test]
async fn a_call_is_not_served_before_its_data_although_replies_overtake_it() {
    let site = Site::new(SIW);
    let calls = (0..4000).map(|xid| (if xid % 40 == 1 { 49_153 } else { 0 }, INLINE));
    site.exchange_all(&site.connect().await, calls).await;
    site.expect_no_faults();
}

#[tokio::test]
async fn a_burst_of_reads_stays_within_the_agreed_depth() {
    let site = Site::new(MLX5);
    site.exchange_all(&site.connect().await, std::iter::repeat_n((12_000, INLINE), 1000)).await;
    site.expect_no_faults();
}

#[tokio::test]
async fn steady_work_registers_nothing_on_a_loop_and_idle_memory_is_freed_off_it() {
    let site = Site::new(HFI1);
    let connection = site.connect().await;
    let count = || site.server.counters().iter().map(|it| it.registrations.get()).sum::<u64>();
    for _ in 0..10 {
        site.exchange(&connection).await;
    }
    assert_eq!(count(), 0);
    wait_until(|| site.server.budget().mapped_bytes() == 0);
    let freed_on = |thread: &str| {
        let calls = site.device.tally().slow_calls;
        calls.keys().any(|(name, call)| name.starts_with(thread) && *call == "deregister")
    };
    assert!(freed_on("wirefs-unmap") && !freed_on("wirefs-loop"));
}

#[tokio::test]
async fn a_server_reaches_only_the_bytes_of_calls_in_flight_unless_it_is_trusted() {
    for profile in [MLX5, BNXT_RE] {
        let site = Site::new(profile);
        let connection = site.connect().await;
        site.exchange(&connection).await;
        assert_eq!(site.device.writable_bytes(), 0);
        let call = connection.call(request(&site.pool, 1, AWAITS_SIGNAL, &[1; 50_000]));
        while site.device.writable_bytes() == 0 {
            tokio::task::yield_now().await;
        }
        assert_eq!(site.device.writable_bytes(), 50_000);
        connection.close();
        assert!(call.await.unwrap_err().sink.is_some());
        assert_eq!(site.device.writable_bytes(), 0);
        let trusting = Connection::rdma_trusting(site.address, &site.pool, None).await.unwrap();
        site.exchange(&trusting).await;
        assert!(site.device.writable_bytes() > 0);
    }
}

#[test]
fn a_reply_invalidates_a_key_only_where_the_provider_can() {
    for profile in ALL {
        let site = Site::new(profile);
        let (mut client, sink) = (RawClient::connect(site.address, 1), site.pool.take_anyway(99));
        let permit = client.pairs[0].permit(&sink, 0..99, Access::PeerWrites).unwrap();
        let (_loan, remote) = client.pairs[0].lend(permit, Lent::Sink(sink));
        let chunk = [Segment { handle: remote.key, length: 99, offset: remote.address }];
        let lists = Lists { write: Some(&chunk[..]), ..Lists::default() };
        client.send(0, 1, &lists, &message(1, INLINE, b"data"));
        client.receive(0);
        site.expect_no_faults();
        assert_eq!(site.device.tally().invalidating_sends, profile.sends_with_invalidate.into());
    }
}

#[test]
fn on_iwarp_the_connections_of_one_host_share_a_domain_on_each_loop() {
    let site = Site::new(IRDMA);
    let mut client = RawClient::connect(site.address, 8);
    for index in 0..8 {
        client.send(index, 1, &Lists::default(), &message(1, INLINE, b""));
        client.receive(index);
    }
    // The third is the client's.
    assert_eq!(site.device.domains(), 3);
}

#[test]
fn callbacks_have_credits_of_their_own() {
    let (site, none) = (Site::new(MLX5), Lists::default());
    let mut client = RawClient::connect(site.address, 1);
    client.send(0, 1, &none, &message(1, INLINE, b""));
    client.receive(0);
    let channel = site.echo.back_channel.lock().unwrap().take().unwrap();
    (10..14).for_each(|xid| assert!(channel.send(message(xid, INLINE, b"recall"))));
    assert_eq!(client.receive(0), (2, message(10, INLINE, b"recall")));
    // Until the first reply there is one credit, so the answer to a call comes next.
    client.send(0, 1, &none, &message(2, INLINE, b""));
    assert_eq!(client.receive(0).1, message(2, ANSWER, b""));
    client.send(0, 16, &none, &message(10, ANSWER, b""));
    (11..13).for_each(|xid| assert_eq!(client.receive(0).1, message(xid, INLINE, b"recall")));
    client.send(0, 1, &none, &message(3, INLINE, b""));
    assert_eq!(client.receive(0).1, message(3, ANSWER, b""));
    assert_eq!(*site.echo.callback_replies.lock().unwrap(), [message(10, ANSWER, b"")]);
    site.expect_no_faults();
}

#[tokio::test]
async fn a_port_that_goes_down_is_logged_and_counted_and_needs_no_restart() {
    let site = Site::new(MLX5);
    let connection = site.connect().await;
    site.exchange(&connection).await;
    let channel = site.echo.back_channel.lock().unwrap().take().unwrap();
    site.device.set_port(false);
    channel.send(message(1, INLINE, b""));
    let has_logged = |words: &[&str]| {
        LOG.0.lock().unwrap().lines().any(|line| words.iter().all(|word| line.contains(word)))
    };
    let peer = site.address.ip().to_string();
    wait_until(|| has_logged(&["WARN", &peer, "mlx5", "status 12", "vendor code 0x81", "MTU"]));
    wait_until(|| has_logged(&["WARN", "mlx5", "port error"]));
    site.device.set_port(true);
    site.exchange(&site.connect().await).await;
    let sum = |of: fn(&_) -> u64| site.server.counters().iter().map(of).sum::<u64>();
    wait_until(|| (sum(|it| it.rdma_failures.get()), sum(|it| it.rdma_events.get())) == (1, 2));
}

#[test]
fn among_2000_connections_a_busy_one_gets_64_credits_in_bounded_memory() {
    // With a shared receive queue, and without.
    for profile in [MLX5, IRDMA] {
        let (site, none) = (Site::new(profile), Lists::default());
        let mut client = RawClient::connect(site.address, 2000);
        (0..2000).for_each(|index| client.send(index, 128, &none, &message(1, INLINE, b"")));
        assert!((0..2000).map(|index| client.receive(index).0).last().unwrap() < 8);
        wait_until(|| {
            client.send(1999, 128, &none, &message(2, INLINE, b""));
            client.receive(1999).0 == 64
        });
        assert!(Role::Server.message_bytes() < 128 << 20);
        assert_eq!(site.device.tally().shared_receives_used > 0, profile.has_shared_receives);
        site.expect_no_faults();
        drop(client);
        wait_until(|| Role::Server.message_bytes() == 0);
    }
}

#[tokio::test]
async fn our_client_answers_callbacks() {
    for profile in ALL {
        let site = Site::new(profile);
        expect_callbacks_answered(&site.echo, &site.connect().await, &site.pool).await;
        site.expect_no_faults();
    }
}
