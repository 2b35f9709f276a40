//! Many connections at once, some of which misbehave.

use std::io::Write;
use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::site::Site;
use crate::wire::{Caller, LAST_FRAGMENT};

#[test]
fn nine_hundred_connections_are_served_beside_a_hundred_that_stall_in_mid_record() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let site = Site::new();
    let server = site.serve_exports("~/a *(rw,insecure)");
    let stall = |sent_bytes: usize| {
        let mut stream = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
        let mut record = (1 << 20 | LAST_FRAGMENT).to_be_bytes().to_vec();
        record.resize(sent_bytes, 0);
        stream.write_all(&record).unwrap();
        stream
    };
    let _stalled: Vec<_> = [2, 100, 5000, 500_000].repeat(25).into_iter().map(stall).collect();

    let mut callers: Vec<_> = (0..900).map(|_| Caller::new(&server, 1)).collect();
    let folder = callers[0].mount(&site.path("a")).unwrap();
    let file = callers[0].lookup(&folder, "file").unwrap();
    for (number, caller) in callers.iter_mut().enumerate() {
        // Long enough to need a buffer from the budget that the stalled ones draw on.
        let text = format!("{number:04}").repeat(10_000);
        caller.write(&file, &text).unwrap();
        assert!(caller.read(&file).unwrap() == text);
    }
    let (_, status, _) = site.run("status --json");
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["load"]["tcp_connections"], 1000);
}
