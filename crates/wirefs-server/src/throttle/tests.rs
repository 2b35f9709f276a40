use super::*;

const MIB: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(20);

struct Rig {
    throttle: Throttle,
    now: Instant,
    state: tempfile::TempDir,
}

impl Rig {
    fn with(limits: &[(Limited, u64, u64)]) -> Self {
        let state = tempfile::tempdir().unwrap();
        let throttle = Throttle::open(state.path()).unwrap();
        for &(whom, bytes, calls) in limits {
            let [bytes_per_second, calls_per_second] = [bytes, calls].map(std::num::NonZero::new);
            throttle.set(Limit { whom, bytes_per_second, calls_per_second }).unwrap();
        }
        Self { throttle, now: Instant::now(), state }
    }

    fn book(&self, host: u8, user: u32, bytes: u64) -> Verdict {
        let who = ([192, 0, 2, host].into(), Some(user));
        self.throttle.book(&mut Local::default(), who, || Some(bytes), (self.now, PATIENCE))
    }

    /// The milliseconds that the last of `count` calls waits. `None` if it is refused.
    fn wait_after(&self, count: usize, host: u8, user: u32, bytes: u64) -> Option<u128> {
        (1..count).for_each(|_| drop(self.book(host, user, bytes)));
        match self.book(host, user, bytes) {
            Verdict::Unlimited => Some(0),
            Verdict::Booked(booking) => Some((booking.starts - self.now).as_millis()),
            Verdict::Refused => None,
        }
    }
}

fn network(text: &str) -> Limited {
    Limited::Client(text.parse().unwrap())
}

#[test]
fn each_address_has_the_rate_of_its_narrowest_network() {
    let rig =
        Rig::with(&[(network("192.0.2.0/25"), 4 * MIB, 0), (network("192.0.2.9/32"), 0, 100)]);
    assert_eq!(rig.wait_after(10, 1, 0, MIB), Some(2000));
    assert_eq!(rig.wait_after(1, 1, 0, 0), Some(0));
    assert_eq!(rig.wait_after(6, 2, 0, MIB), Some(1000));
    assert_eq!(rig.wait_after(126, 9, 0, MIB), Some(1000));
    assert_eq!(rig.wait_after(500, 200, 0, MIB), Some(0));
}

#[test]
fn a_user_has_one_rate_on_all_clients_and_a_refused_call_costs_nothing() {
    let mut rig = Rig::with(&[(Limited::User(7), MIB, 0)]);
    assert_eq!(rig.wait_after(2, 1, 7, MIB), Some(750));
    assert_eq!(rig.wait_after(1, 2, 7, MIB), Some(1750));
    assert_eq!(rig.wait_after(9, 2, 8, MIB), Some(0));
    assert_eq!(rig.wait_after(1000, 2, 7, MIB), None);
    rig.now += PATIENCE;
    assert_eq!(rig.wait_after(1, 2, 7, MIB), Some(750));
}

#[test]
fn a_short_read_pays_for_what_it_got() {
    let rig = Rig::with(&[(Limited::User(7), MIB, 0)]);
    let Verdict::Booked(booking) = rig.book(1, 7, MIB) else { panic!("not booked") };
    rig.throttle.settle(&booking, MIB / 2);
    assert_eq!(rig.wait_after(1, 1, 7, MIB), Some(250));
}

#[test]
fn limits_stored_by_version_1_open_and_a_damaged_file_is_named() {
    let rig = Rig::with(&[]);
    let open = |text| {
        std::fs::write(rig.state.path().join("limits.json"), text).unwrap();
        Throttle::open(rig.state.path()).map(|it| it.limits())
    };
    let stored = r#"{"version": 1, "limits": [{"whom": {"user": 7}, "bytes_per_second": 5},
        {"whom": {"client": "192.0.2.0/24"}, "bytes_per_second": null, "calls_per_second": 6}]}"#;
    let expected = Rig::with(&[(Limited::User(7), 5, 0), (network("192.0.2.0/24"), 0, 6)]);
    assert_eq!(open(stored).unwrap(), expected.throttle.limits());
    assert!(open("{").unwrap_err().to_string().contains("limits.json"));
}
