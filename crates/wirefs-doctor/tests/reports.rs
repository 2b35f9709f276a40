//! Saved reports: opening, judging, comparing and showing them.
//!
//! `samples/planted` holds the raw measurements of `lab/doctor/faults`, under the name of the fault.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use wirefs_doctor::Report;

const PLANTED: [&str; 7] = [
    "small-io-size",
    "slow-disk",
    "slow-link",
    "few-server-threads",
    "few-slots",
    "small-read-ahead",
    "sync-mount",
];

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/samples/{name}.json"))
}

fn planted(fault: &str) -> Report {
    Report::load(&sample(&format!("planted/{fault}"))).unwrap()
}

fn value(report: &Report) -> Value {
    serde_json::from_str(&report.to_json()).unwrap()
}

fn open(text: &str) -> Result<Report, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Report::load(file.path()).map_err(|error| error.to_string())
}

/// The healthy set-up, with a change.
fn altered(change: impl FnOnce(&mut Value)) -> Report {
    let mut report = value(&Report::load(&sample("version-1")).unwrap());
    change(&mut report);
    open(&report.to_string()).unwrap()
}

/// Gives every sample of the matching rungs one value.
fn set_rate(report: &mut Value, layer: &str, variant: &str, megabytes: f64) {
    let rungs = report["rungs"].as_array_mut().unwrap().iter_mut();
    for rung in rungs.filter(|rung| rung["layer"] == layer && rung["variant"] == variant) {
        for direction in ["read", "write"] {
            rung[direction]["bytes_per_second"] = json!(megabytes * 1e6);
            rung[direction]["samples"] = json!([megabytes * 1e6, megabytes * 1e6]);
        }
    }
}

fn add_rdma(report: &mut Value) {
    let figure = json!({"bytes_per_second": 1e8});
    let rung = json!({"layer": "nfs", "variant": "rdma", "transport": "rdma", "read": figure, "write": figure});
    report["rungs"].as_array_mut().unwrap().push(rung);
}

fn experiment(change: &str, before: f64, after: f64) -> Value {
    let arm = |megabytes: f64| json!({"label": "", "samples": [megabytes * 1e6, megabytes * 1e6]});
    json!({"change": change, "load": "", "before": arm(before), "after": arm(after)})
}

fn finding(report: &Report, id: &str) -> Option<Value> {
    value(report)["findings"].as_array().unwrap().iter().find(|f| f["id"] == id).cloned()
}

#[test]
fn each_planted_fault_comes_first() {
    for fault in PLANTED {
        let first = &value(&planted(fault))["findings"][0];
        assert_eq!(first["id"], fault);
        assert!(first["commands"][0].is_string() && first["evidence"][0].is_string(), "{first}");
    }
}

#[test]
fn a_healthy_tcp_mount_hears_only_of_an_rdma_path() {
    let report = altered(|_| ());
    assert_eq!(PLANTED.iter().find_map(|id| finding(&report, id)), None);
    let graded = |rdma| {
        let report = altered(|report| {
            add_rdma(report);
            set_rate(report, "nfs", "tcp", 66.0);
            set_rate(report, "nfs", "rdma", rdma);
        });
        finding(&report, "rdma-unused").unwrap()
    };
    assert_eq!(
        (&graded(132.0)["severity"], &graded(132.0)["gain"]),
        (&json!("advice"), &json!(2.0))
    );
    assert_eq!(graded(32.0)["severity"], "note");
    assert!(
        graded(32.0)["evidence"].to_string().contains("66.0 MB/s over TCP and 32.0 MB/s over RDMA")
    );
}

#[test]
fn a_grave_loss_with_no_known_cause_is_not_called_well() {
    let last_sentence = |mount| {
        let report = altered(|report| {
            report["experiments"] = json!([]);
            for (layer, variant) in
                [("wire", "tcp"), ("rpc", "tcp"), ("disk", "tmpfs"), ("nfs", "tcp")]
            {
                set_rate(report, layer, variant, 300.0);
            }
            for variant in [
                "direct, 1 stream",
                "direct, 4 streams",
                "buffered, 1 stream",
                "buffered, 4 streams",
            ] {
                set_rate(report, "mount", variant, mount);
            }
        });
        value(&report)["verdict"]["summary"].as_array().unwrap().last().unwrap().to_string()
    };
    assert!(last_sentence(6.0).contains("so large a loss"), "{}", last_sentence(6.0));
    assert!(last_sentence(280.0).contains("wrong"), "{}", last_sentence(280.0));
}

#[test]
fn a_loss_counts_only_on_the_way_of_the_users_own_data() {
    let severity = |nfs, direct, buffered| {
        let report = altered(|report| {
            report["experiments"] = json!([]);
            for rung in report["rungs"].clone().as_array().unwrap() {
                let [layer, variant] = ["layer", "variant"].map(|key| rung[key].as_str().unwrap());
                let rate = match layer {
                    "nfs" => nfs,
                    "mount" if variant.starts_with("buffered") => buffered,
                    "mount" => direct,
                    _ => 300.0,
                };
                set_rate(report, layer, variant, rate);
            }
        });
        finding(&report, "unexplained-loss").map(|it| it["severity"].clone())
    };
    assert_eq!(severity(30.0, 300.0, 300.0), None);
    assert_eq!(severity(30.0, 120.0, 120.0), Some(json!("note")));
    assert_eq!(severity(30.0, 30.0, 30.0), Some(json!("limit")));
    assert_eq!(severity(300.0, 300.0, 20.0), Some(json!("limit")));
}

#[test]
fn a_server_that_wastes_its_disk_is_told_from_a_slow_disk() {
    let judged = |disk, from_memory| {
        let report = altered(|report| {
            report["experiments"] = json!([experiment("server-cache", 32.0, from_memory)]);
            set_rate(report, "disk", "tmpfs", disk);
            for variant in [
                "direct, 1 stream",
                "direct, 4 streams",
                "buffered, 1 stream",
                "buffered, 4 streams",
            ] {
                set_rate(report, "mount", variant, 32.0);
            }
        });
        ["slow-disk", "disk-underused"].map(|id| finding(&report, id).is_some())
    };
    assert_eq!(judged(34.0, 700.0), [true, false]);
    assert_eq!(judged(34.0, 60.0), [true, false]);
    assert_eq!(judged(34.0, 36.0), [false, false]);
    assert_eq!(judged(144.0, 700.0), [false, true]);
}

#[test]
fn one_stream_one_connection_and_one_core_are_each_named() {
    let report = altered(|report| {
        set_rate(report, "mount", "buffered, 1 stream", 5.0);
        set_rate(report, "mount", "buffered, 4 streams", 20.0);
        report["mount"]["connections"] = json!(1);
        report["experiments"] = json!([experiment("connections", 60.0, 90.0)]);
        report["counters"]["server_cpu"] = json!({"busiest": 0.99, "mean": 0.02});
    });
    assert_eq!(finding(&report, "single-stream").unwrap()["gain"], 4.0);
    assert!(
        finding(&report, "single-connection").unwrap()["evidence"]
            .to_string()
            .contains("asked for nconnect=2")
    );
    assert!(
        finding(&report, "saturated-core").unwrap()["evidence"]
            .to_string()
            .contains("server was 99%")
    );
    assert!(report.to_text(false).contains("More streams would help reads (4.0x)"));
    assert_eq!(value(&report)["verdict"]["read"], "mount");
}

#[test]
fn a_report_of_version_1_opens_whole() {
    let stored: Value =
        serde_json::from_slice(&std::fs::read(sample("version-1")).unwrap()).unwrap();
    let opened = value(&Report::load(&sample("version-1")).unwrap());
    for key in [
        "version",
        "wirefs",
        "created",
        "target",
        "rungs",
        "experiments",
        "counters",
        "mount",
        "hosts",
    ] {
        assert_eq!(opened[key], stored[key], "{key}");
    }
}

#[test]
fn other_files_and_later_versions_are_refused_with_the_cause() {
    assert!(open(r#"{"version": 2, "wirefs": "9.0.0"}"#).unwrap_err().contains("9.0.0"));
    for text in ["", "{}", "[1]", r#"{"version": 1, "wirefs": "0.1.0", "rungs": 7}"#] {
        assert!(open(text).unwrap_err().contains("not a report"), "{text}");
    }
    assert!(open(r#"{"version": 1, "wirefs": "9.0.0", "added-later": 1}"#).is_ok());
}

#[test]
fn a_comparison_names_the_lowest_layer_that_changed_and_the_settings() {
    let with = |wire, mount, kernel| {
        altered(|report| {
            set_rate(report, "wire", "tcp", wire);
            set_rate(report, "mount", "direct, 1 stream", mount);
            report["hosts"][0]["name"] = json!(format!("host-{kernel}"));
            report["hosts"][1]["settings"]["kernel"] = json!(kernel);
        })
    };
    let against = |mut report: Report| {
        report.compare_with(&with(1000.0, 800.0, "6.1"));
        value(&report)["comparison"].clone()
    };
    let upgraded = against(with(400.0, 300.0, "6.12"));
    assert_eq!((&upgraded["read"], &upgraded["write"]), (&json!("wire"), &json!("wire")));
    assert_eq!(
        upgraded["settings"],
        json!([{"name": "server.kernel", "before": "6.1", "after": "6.12"}])
    );
    assert_eq!(against(with(750.0, 80.0, "6.1"))["read"], "mount");
    assert_eq!(against(with(950.0, 850.0, "6.1"))["read"], Value::Null);
}

#[test]
fn the_text_fits_80_columns() {
    for fault in PLANTED {
        let mut report = planted(fault);
        report.compare_with(&altered(|_| ()));
        let text = report.to_text(false);
        assert_eq!(text.lines().find(|line| line.chars().count() > 80), None);
    }
}

#[test]
fn names_stay_text_in_the_page_the_terminal_and_the_commands() {
    let name = "<img src=x>\"'$(reboot)\x1b[2J";
    let mut report = altered(|report| {
        add_rdma(report);
        report["target"] = json!(name);
        report["hosts"][0]["name"] = json!(name);
        report["hosts"][0]["settings"][name] = json!(name);
        report["mount"]["point"] = json!(name);
        report["rungs"][0]["variant"] = json!(name);
    });
    report.compare_with(&altered(|_| ()));
    let page = report.to_html();
    assert!(page.contains("&lt;img src=x&gt;") && !page.contains("<img"));
    assert!(!report.to_text(false).contains('\x1b'));
    let unmount = finding(&report, "rdma-unused").unwrap()["commands"][0].clone();
    assert_eq!(shlex::split(unmount.as_str().unwrap()).unwrap(), ["umount", name]);
}

fn ids(report: &Report) -> Vec<String> {
    let findings = value(report)["findings"].as_array().unwrap().clone();
    findings.iter().map(|finding| finding["id"].as_str().unwrap().into()).collect()
}

fn set_options(report: &mut Value, options: &[(&str, &str)]) {
    options.iter().for_each(|(name, value)| report["mount"]["options"][name] = json!(value));
}

#[test]
fn each_cause_beside_the_streams_comes_first() {
    let paces = |sync| {
        let rung = |work, pace| json!({"work": work, "layer": "nfs", "operations_per_second": pace, "samples": []});
        json!([rung("synced-writes", sync), rung("single-reads", 2000)])
    };
    let first = |change: &dyn Fn(&mut Value)| ids(&altered(change)).into_iter().next();
    let counter =
        |name: &str, value: Value| first(&|report| report["counters"][name] = value.clone());
    let healthy = first(&|_| ());
    for (found, wanted) in [
        (
            first(&|it| set_options(it, &[("acregmax", "0"), ("lookupcache", "none")])),
            "no-attribute-cache",
        ),
        (counter("server_segments", json!({"sent": 9000, "resent": 180})), "packet-loss"),
        (counter("round_trip_seconds", json!(0.04)), "high-latency"),
        (counter("idle_server", json!({"disk_busy": 0.9})), "busy-host"),
        (counter("idle_client", json!({"cpu": {"busiest": 1.0, "mean": 0.7}})), "busy-host"),
        (first(&|it| it["everyday"] = paces(90)), "slow-sync"),
    ] {
        assert_eq!(found.as_deref(), Some(wanted));
    }
    assert_eq!(counter("server_segments", json!({"sent": 90000, "resent": 30})), healthy);
    assert_eq!(counter("idle_client", json!({"disk_busy": 0.9})), healthy);
    assert_eq!(first(&|it| it["everyday"] = paces(900)), healthy);
    let with_disk = |pace: u32| {
        altered(|report| {
            report["everyday"] = paces(100);
            let disk = json!({"work": "synced-writes", "layer": "disk", "operations_per_second": pace, "samples": []});
            report["everyday"].as_array_mut().unwrap().push(disk);
        })
    };
    assert_eq!(ids(&with_disk(9000)).into_iter().next(), healthy);
    assert_eq!(finding(&with_disk(125), "slow-sync").unwrap()["gain"], 5.0);
}

#[test]
fn settings_of_the_kernel_and_unsteady_answers_come_first() {
    let first = |change: &dyn Fn(&mut Value)| ids(&altered(change)).into_iter().next();
    let setting =
        |name: &str, value: &str| first(&|it| it["hosts"][1]["settings"][name] = json!(value));
    let steadiness = |silence, slowest| {
        let seen = json!({"longest_silence_seconds": silence, "quickest_change_seconds": 0.01, "slowest_change_seconds": slowest});
        first(&|it| it["counters"]["steadiness"] = seen.clone())
    };
    let quota = |nfs| {
        first(&|it| {
            it["hosts"][1]["settings"]["nfsd.cpu_quota_percent"] = json!("8");
            it["hosts"][1]["settings"]["nfsd.cgroup"] = json!("system.slice");
            set_rate(it, "nfs", "tcp", nfs);
        })
    };
    let path = |mtu: u32, experiments: Value| {
        first(&|it| {
            it["counters"]["path_mtu"] = json!(mtu);
            it["experiments"] = experiments.clone();
        })
    };
    for (faulty, sound, wanted) in [
        (
            setting("net.ipv4.tcp_wmem", "4096 8192 8192"),
            setting("net.ipv4.tcp_wmem", "4096 8192 4194304"),
            "small-tcp-buffers",
        ),
        (
            setting("sunrpc.nfsd_debug", "0x7fff"),
            setting("sunrpc.nfsd_debug", "0x0000"),
            "debug-logging",
        ),
        (setting("vm.dirty_bytes", "65536"), setting("vm.dirty_bytes", "0"), "small-dirty-limit"),
        (steadiness(1.25, 3.0), steadiness(0.25, 0.3), "network-outages"),
        (steadiness(0.0, 2.0), steadiness(0.0, 0.3), "storage-stalls"),
        (quota(5.0), quota(500.0), "cpu-quota"),
        (path(1280, json!([experiment("path", 100.0, 900.0)])), path(1450, json!([])), "small-mtu"),
        (path(1280, json!([])), path(1280, json!([experiment("path", 100.0, 200.0)])), "small-mtu"),
    ] {
        assert_eq!(faulty.as_deref(), Some(wanted));
        assert_ne!(sound.as_deref(), Some(wanted));
    }
}

#[test]
fn with_no_agent_slow_writes_point_to_the_disk_and_the_gaps_are_named() {
    let report = altered(|report| {
        let rungs = report["rungs"].as_array_mut().unwrap();
        rungs.retain(|rung| rung["layer"] == "nfs" || rung["layer"] == "mount");
        for rung in rungs {
            (rung["read"]["cached"], rung["write"]["bytes_per_second"]) =
                (json!(true), json!(30e6));
            if rung["layer"] == "mount" {
                rung["read"]["bytes_per_second"] = json!(70e6);
            }
        }
        report["experiments"] = json!([]);
    });
    assert_eq!(ids(&report)[0], "slow-disk");
    assert!(
        value(&report)["verdict"]
            .to_string()
            .contains("Not measured: the bare network, the server's storage")
    );
}

#[test]
fn every_finding_prints_the_one_mount_line_that_holds_all_the_fixes() {
    let report = altered(|it| {
        set_options(it, &[("noac", ""), ("sync", ""), ("acregmax", "0"), ("rsize", "32768")])
    });
    let line = value(&report)["verdict"]["remount"].clone();
    for id in ["sync-mount", "small-io-size"] {
        assert_eq!(finding(&report, id).unwrap()["commands"], line);
    }
    let mount = line[1].as_str().unwrap();
    assert!(
        mount.contains("rsize=1048576") && !mount.contains("ac") && !mount.contains("sync"),
        "{mount}"
    );
    assert!(line[2].as_str().unwrap().starts_with("echo 16384 > "), "the read-ahead is kept");
}

#[test]
fn no_gain_is_promised_beyond_a_slow_disk() {
    let mut report = value(&planted("slow-disk"));
    report["mount"]["read_ahead_bytes"] = json!(131_072);
    let experiments = report["experiments"].as_array_mut().unwrap();
    experiments
        .extend([experiment("connections", 100.0, 200.0), experiment("read-ahead", 30.0, 300.0)]);
    let report = open(&report.to_string()).unwrap();
    assert_eq!(finding(&report, "single-connection"), None);
    let gain = finding(&report, "small-read-ahead").unwrap()["gain"].as_f64().unwrap();
    assert!((3.0..3.5).contains(&gain), "13 MB/s cannot pass the disk's 42: {gain}");
}

#[test]
fn a_cached_stat_is_promised_no_more_than_a_program_could_gain() {
    let report = altered(|report| {
        set_options(report, &[("acregmax", "0")]);
        report["experiments"] = json!([experiment("attribute-cache", 1.0, 300.0)]);
    });
    assert_eq!(finding(&report, "no-attribute-cache").unwrap()["gain"], 10.0);
}

#[test]
fn a_fall_that_a_noisy_wire_shares_starts_at_the_wire() {
    let with = |factor: f64| {
        altered(|report| {
            set_rate(report, "wire", "tcp", 1000.0 * factor);
            set_rate(report, "rpc", "tcp", 800.0 * factor);
            report["rungs"][0]["read"]["samples"] = json!([700e6 * factor, 1300e6 * factor]);
        })
    };
    let mut report = with(0.6);
    report.compare_with(&with(1.0));
    assert_eq!(value(&report)["comparison"]["read"], "wire");
}

#[test]
fn a_watched_job_is_told_where_its_time_goes() {
    let watched = |calls: Value| {
        let watched = json!({"seconds": 10.0, "calls": calls});
        open(&json!({"version": 1, "wirefs": "", "watched": watched}).to_string()).unwrap()
    };
    let calls = |count: u64, bytes: u64, millis: u64| json!({"count": count, "bytes": count * bytes, "round_trip_millis": millis});
    let names =
        watched(json!({"GETATTR": calls(9000, 400, 6000), "READ": calls(100, 1 << 20, 2000)}));
    assert_eq!(ids(&names), ["metadata-bound"]);
    assert!(names.to_text(false).contains("75% went to GETATTR, 25% to READ"));
    assert_eq!(ids(&watched(json!({"WRITE": calls(9000, 4400, 9000)}))), ["small-calls"]);
    assert_eq!(ids(&watched(json!({"COMMIT": calls(500, 300, 9000)}))), ["slow-sync"]);
    let idle = watched(json!({"GETATTR": calls(9000, 400, 500)}));
    assert!(ids(&idle).is_empty() && idle.to_text(false).contains("at most 5% of the time"));
}

#[test]
fn a_fleet_names_its_odd_node_with_the_setting_and_its_odd_server() {
    let judged = |nodes: &[(&str, f64, &str)]| {
        let node = |(index, (server, rate, mtu)): (usize, &(&str, f64, &str))| json!({"name": format!("n{index}"), "server": server, "read": [rate], "settings": {"mtu": mtu, "host": index.to_string()}});
        let fleet: Vec<_> = nodes.iter().enumerate().map(node).collect();
        open(&json!({"version": 1, "wirefs": "", "fleet": fleet}).to_string()).unwrap()
    };
    let (good, bad) = (("a", 100e6, "9000"), ("a", 20e6, "1500"));
    assert!(ids(&judged(&[good; 4])).is_empty());
    let report = judged(&[good, good, bad, good]);
    assert_eq!(ids(&report), ["odd-node"]);
    let text = report.to_text(false);
    assert!(text.contains("n2 is slower") && text.contains("Its mtu is 1500, and theirs 9000"));
    assert!(text.contains("4 clients read at 320 MB/s") && !text.contains("Its host"));
    let slow = ("b", 20e6, "9000");
    assert_eq!(ids(&judged(&[good, slow, good, slow])), ["odd-server"]);
}
