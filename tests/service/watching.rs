//! Metrics, `top`, `status` and `evict`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::site::Site;
use crate::wire::Caller;

fn http(address: &str, request: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn metrics_count_exactly_what_a_client_moved() {
    let site = Site::new();
    let server = site.serve("a -o insecure --metrics 127.0.0.1:0");
    let address = server.await_log("metrics are at http://").replace("/metrics", "");
    let mut caller = Caller::new(&server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    let file = caller.lookup(&root, "file").unwrap();
    caller.write(&file, &"x".repeat(70_001)).unwrap();
    (0..3).for_each(|_| assert_eq!(caller.read(&file).unwrap().len(), 70_001));
    caller.lookup(&root, "absent").unwrap_err();

    let _stalled = TcpStream::connect(&address).unwrap();
    assert!(http(&address, "\0\r\n\r\n").starts_with("HTTP/1.1 400 "));
    assert!(http(&address, "GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404 "));
    let page = http(&address, "GET /metrics HTTP/1.1\r\n\r\n");
    let export = site.path("a").display().to_string();
    for (name, operation, value) in [
        ("bytes_total", "write", 70_001),
        ("bytes_total", "read", 210_003),
        ("operations_total", "read", 3),
        ("operation_duration_seconds_count", "read", 3),
        ("errors_total", "lookup", 1),
    ] {
        let labels = format!(r#"export="{export}",operation="{operation}",transport="tcp""#);
        let line = format!("\nwirefs_{name}{{{labels}}} {value}\n");
        assert!(page.contains(&line), "{line} is not in {page}");
    }
    assert!(page.contains("\nwirefs_connections{transport=\"tcp\"} 1\n"));
}

#[test]
fn top_names_the_busy_client_user_and_file() {
    let site = Site::new();
    let server = site.serve("a -o insecure");
    let mut caller = Caller::new(&server, 7);
    let root = caller.mount(&site.path("a")).unwrap();
    let file = caller.lookup(&root, "file").unwrap();
    let is_seen = AtomicBool::new(false);
    let sample = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_seen.load(Relaxed) {
                caller.read(&file).unwrap();
            }
        });
        let mut top =
            site.command("top --json -i 0.2 -n 100").stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(top.stdout.take().unwrap()).lines().map_while(Result::ok);
        let mut samples = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        let sample = samples.find(|sample| sample["files"][0].is_object());
        is_seen.store(true, Relaxed);
        _ = (top.kill(), top.wait());
        sample.unwrap()
    });
    let name = |list: &str| sample[list][0]["name"].as_str().unwrap();
    assert_eq!([name("clients"), name("users")], ["127.0.0.7", "1000"]);
    // Kernels before 5.14 do not tell a descriptor's inode.
    let inode = site.path("a/file").metadata().unwrap().ino();
    assert!(
        name("files").ends_with("/a/file") || name("files").ends_with(&format!("inode {inode}"))
    );
    let rate = |key: &str| sample["files"][0][key].as_f64().unwrap();
    assert_eq!((rate("read_bytes_per_second") / rate("operations_per_second")).round(), 4.0);
}

#[test]
fn status_and_evict_use_a_socket_that_only_the_owner_can() {
    let site = Site::new();
    let server = site.serve("a");
    assert_eq!(site.path("state/control").metadata().unwrap().mode() & 0o777, 0o600);
    let status: Value = serde_json::from_str(&site.run("status --json").1).unwrap();
    assert_eq!(status["exports"], json!([site.path("a")]));
    assert_eq!((&status["port"], &status["clients"]), (&json!(server.port), &json!([])));
    let (code, _, log) = site.run("evict node9");
    assert!(code == 1 && log.contains("no client is \"node9\""), "{log}");

    drop(server);
    assert_eq!(site.run("status").0, 1);
    let _restarted = site.serve("a");
    assert!(site.run("status").1.contains("No NFSv4 clients"));
}
