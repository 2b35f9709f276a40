//! `wirefs doctor` and `wirefs agent` as users run them, on loopback.

mod served;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn wirefs(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
    command.args(arguments);
    command
}

fn report(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn layers(report: &Value) -> Vec<&str> {
    report["rungs"].as_array().unwrap().iter().map(|rung| rung["layer"].as_str().unwrap()).collect()
}

fn entries(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

struct Agent(Child, String);

impl Agent {
    fn start(scratch: &Path) -> Self {
        let mut command = wirefs(&["agent", "--allow", "127.0.0.1", "--listen", "127.0.0.1"]);
        command.args(["--port", "0", "--scratch"]).arg(scratch).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let log = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        let port = log.map(Result::unwrap).find_map(|line| {
            Some(line.split_once("listening on port ")?.1.split(';').next()?.to_owned())
        });
        Self(child, format!("127.0.0.1:{}", port.unwrap()))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_folder_and_an_agent_give_a_ladder_and_leave_nothing_behind() {
    let (target, results) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let agent = Agent::start(target.path());
    let mut doctor = wirefs(&["doctor", "--peer", &agent.1, "--time", "1", "--file-size", "8"]);
    doctor.arg(target.path()).args(["--json", "--save", "saved.json", "--html", "page.html"]);
    let printed = report(doctor.current_dir(&results).output().unwrap());
    let mut found = layers(&printed);
    found.dedup();
    assert_eq!(found, ["wire", "rpc", "disk", "mount"]);
    assert_eq!(printed["everyday"].as_array().unwrap().len(), 3 + 5, "{}", printed["notes"]);
    assert_eq!(entries(target.path()), 0);
    assert!(std::fs::read_to_string(results.path().join("page.html")).unwrap().contains("<svg"));

    let mut again = wirefs(&["doctor", "saved.json", "--against", "saved.json", "--json"]);
    let reopened =
        report(again.args(["--save", "saved.json"]).current_dir(&results).output().unwrap());
    assert_eq!(reopened["rungs"], printed["rungs"]);
    assert_eq!(reopened["comparison"]["read"], Value::Null);
    assert_eq!(entries(results.path()), 2);

    let network =
        report(wirefs(&["doctor", "--peer", &agent.1, "--time", "1", "--json"]).output().unwrap());
    assert!(layers(&network).iter().all(|layer| ["wire", "rpc"].contains(layer)));
}

#[test]
fn an_interrupted_run_removes_its_files() {
    let target = tempfile::tempdir().unwrap();
    let mut doctor = wirefs(&["doctor", "--file-size", "8"]);
    let doctor = doctor.arg(target.path()).stderr(Stdio::piped()).spawn();
    let mut doctor = doctor.unwrap();
    while entries(target.path()) == 0 {
        assert!(doctor.try_wait().unwrap().is_none(), "it ended without making a file");
        std::thread::sleep(Duration::from_millis(5));
    }
    kill_process(Pid::from_child(&doctor), Signal::INT).unwrap();
    let output = doctor.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "wirefs: interrupted\n");
    assert_eq!(entries(target.path()), 0);
}

#[test]
fn mistakes_are_named_before_anything_is_measured() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes"), "hello").unwrap();
    for (arguments, status, cause) in [
        (&["doctor", "missing"][..], 1, "cannot examine missing"),
        (&["doctor", ".", "--against", "notes"], 1, "notes: not a report"),
        (&["doctor", ".", "--import", "notes"], 1, "notes: not the output of"),
        (&["doctor", ".", "--save", "missing/report"], 1, "no such folder"),
        (&["doctor", "notes", "--peer", "127.0.0.1"], 2, "--peer"),
        (&["doctor", "--time", "0"], 2, "--time"),
        (&["doctor", ".", "--watch"], 1, "not on an NFS mount"),
        (&["doctor", "nfs://127.0.0.1:1/", "--fleet=2"], 2, "need a folder"),
        (&["agent"], 2, "--allow"),
        (&["agent", "--allow", "everyone"], 2, "not an address"),
        (&["agent", "--allow", "127.0.0.1", "--scratch", "missing"], 1, "cannot use missing"),
    ] {
        let output = wirefs(arguments).current_dir(&folder).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_target_that_cannot_be_written_is_read() {
    let served = served::Served::start("ro");
    std::fs::create_dir(served.export.join("folder")).unwrap();
    std::fs::write(served.export.join("folder/data"), vec![1; 3 << 20]).unwrap();
    let url = format!("nfs://127.0.0.1:{}{}", served.port, served.export.display());
    // The agent is named, so that none is looked for at its usual port.
    let scratch = tempfile::tempdir().unwrap();
    let agent = Agent::start(scratch.path());
    let printed = report(
        wirefs(&["doctor", &url, "--peer", &agent.1, "--time=1", "--json"]).output().unwrap(),
    );
    let nfs =
        printed["rungs"].as_array().unwrap().iter().find(|rung| rung["layer"] == "nfs").unwrap();
    assert!(nfs["read"].is_object() && nfs["write"].is_null());
    assert!(printed["notes"].to_string().contains("Reads are of folder/data"));
    assert!(printed["verdict"]["summary"].to_string().contains("Not measured: writes"));
}

#[test]
fn doctors_that_start_together_give_one_report_and_leave_nothing() {
    let target = tempfile::tempdir().unwrap();
    let start = |_| {
        let mut doctor = wirefs(&["doctor", "--time=1", "--file-size=8", "--json"]);
        doctor.arg(target.path()).env("OMPI_COMM_WORLD_SIZE", "3").stdout(Stdio::piped());
        doctor.spawn().unwrap()
    };
    let outputs = [1, 2, 3].map(start).map(|doctor| doctor.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    let mut reports = outputs.into_iter().filter(|output| !output.stdout.is_empty()).map(report);
    let nodes = reports.next().unwrap()["fleet"].as_array().unwrap().clone();
    assert!(reports.next().is_none() && nodes.len() == 3);
    assert!(nodes.iter().all(|node| node["write"].as_array().unwrap().len() == 3));
    assert_eq!(entries(target.path()), 0);
}
