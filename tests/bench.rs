//! `wirefs bench` as a user of fio meets it: job files, options, JSON, and what it leaves behind.

mod served;

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use served::Served;

/// A working folder that holds an empty folder `data`.
struct Place(tempfile::TempDir);

impl Place {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("data")).unwrap();
        Self(folder)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
        command.current_dir(self.0.path()).arg("bench").args(arguments.split_whitespace());
        command.env("RECORD", "16k").env_remove("ABSENT");
        command
    }

    fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    fn run_file(&self, text: &str, arguments: &str) -> Output {
        fs::write(self.0.path().join("job.fio"), text).unwrap();
        self.run(&format!("data job.fio --json {arguments}"))
    }

    fn left_in_data(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path().join("data")).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

fn messages(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{}", messages(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Each report as "name group reads writes bytes".
fn summary(output: &Output) -> Vec<String> {
    let line = |job: &Value| {
        let bytes = ["read", "write"].map(|side| job[side]["io_bytes"].as_u64().unwrap());
        let (name, group) = (job["jobname"].as_str().unwrap(), &job["groupid"]);
        let (reads, writes) = (&job["read"]["total_ios"], &job["write"]["total_ios"]);
        format!("{name} {group} {reads} {writes} {}", bytes[0] + bytes[1])
    };
    json(output)["jobs"].as_array().unwrap().iter().map(line).collect()
}

const PHASES: &str = "\
# defaults
[global]
size=64k
bs=1k
blocksize=${RECORD} ; the last one counts
group_reporting

[ingest]
readwrite=write
numjobs=3

[globals]
bs=32k

[scan]
stonewall

[probe]
rw=randread
bs=8k

[apart]
new_group
group_reporting=0
numjobs=2
";

#[test]
fn sections_add_up_to_phases_and_groups_however_the_file_was_saved() {
    let place = Place::new();
    let windows = format!("\u{feff}{}", PHASES.replace('\n', "\r\n\r\n"));
    let indented = PHASES.replace('\n', " \n\t").replace("numjobs", "NumJobs");
    for text in [PHASES, &windows, &indented, &PHASES.replace('\n', "\r")] {
        let expected = [
            "ingest 0 0 12 196608",
            "scan 1 10 0 131072",
            "apart 2 2 0 65536",
            "apart 2 2 0 65536",
        ];
        assert_eq!(summary(&place.run_file(text, "")), expected);
    }
    assert!(place.left_in_data().is_empty());
}

#[test]
fn fios_silent_traps_are_followed_and_named_with_their_line() {
    for (text, expected, warning) in [
        ("[a]\nsize=8k\nbs=2KiB", "a 0 4 0 8000", "job.fio:3: bs=2KiB: this is 2000"),
        ("[a]\nsize=64\nbs = 2k", "a 0 32 0 64", "job.fio:3: bs= 2k: this is 2,"),
        ("[GLOBAL]\nsize=4k", "GLOBAL 0 1 0 4096", "job.fio:1: [GLOBAL] is a job"),
        ("[a]\nsize=4k\niodepth=8", "a 0 1 0 4096", "the depth is 1"),
        ("[a]\nsize=4k\ntime_based", "a 0 1 0 4096", "without a runtime"),
        ("[a]\nsize=4k\ndirectory=/elsewhere", "a 0 1 0 4096", "which is used instead"),
        ("[a]\nsize=4k\ngtod_reduce=1", "a 0 1 0 4096", "gtod_reduce=1: wirefs cannot honour"),
    ] {
        let output = Place::new().run_file(text, "");
        assert_eq!(summary(&output), [expected]);
        assert!(messages(&output).contains(warning), "{}", messages(&output));
    }
}

#[test]
fn kb_base_governs_its_own_section_but_not_what_was_inherited() {
    let output = Place::new().run_file("[global]\nsize=8k\n[a]\nbs=1k\nkb_base=1000", "");
    assert_eq!(summary(&output), ["a 0 8 0 8000"]);
}

#[test]
fn a_bad_job_file_names_every_problem_and_runs_nothing() {
    let place = Place::new();
    for (text, problems) in [
        (
            "[a]\nzonemode=zbd\nbs=${ABSENT}",
            &[":2: zonemode=zbd", ":3: bs=: ${ABSENT} is not set"][..],
        ),
        ("size=4k", &[":1: this comes before the first [section]"]),
        ("[a\n", &[":1: a section starts"]),
        ("[global]\nsize=4k", &["no section is a job"]),
        ("[a]\ninclude job.fio", &["nest too deeply"]),
        ("[a]\nsize = 1M", &["less than one block", "remove the space"]),
        ("[a]\nrw=write\nfilename=../job.fio", &["outside the target"]),
        ("[a]\nbs=1G\niodepth=4096\nnumjobs=4096\nioengine=io_uring", &["of buffers"]),
    ] {
        let output = place.run_file(text, "");
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]), "{text}");
        for problem in problems {
            assert!(messages(&output).contains(problem), "{}", messages(&output));
        }
    }
    assert!(place.left_in_data().is_empty());
    let lenient = place.run_file("[a]\nzonemode=zbd\nsize=1M", "--lenient --size=8k");
    assert_eq!(summary(&lenient), ["a 0 2 0 8192"]);
}

#[test]
fn a_fio_command_line_runs_as_it_stands() {
    let place = Place::new();
    let output = place.run(
        "--size 64k --directory=data --output-format=json --name=w --rw=write --fsync=4 --unlink=0 \
         --ioengine=io_uring --iodepth=4 --name=r --stonewall --filename=w.0.0 --offset=32k \
         --size=32k --ioengine=posixaio --iodepth=3 --loops=2",
    );
    assert_eq!(summary(&output), ["w 0 0 16 65536", "r 1 16 0 65536"]);
    assert_eq!(place.left_in_data(), ["w.0.0"]);

    let jobs = &json(&output)["jobs"];
    assert_eq!((&jobs[0]["sync"]["total_ios"], &jobs[1]["engine"]), (&4.into(), &"threads".into()));
    let read = |pointer| jobs[1]["read"].pointer(pointer).unwrap().as_f64().unwrap();
    assert!((read("/bw_bytes") / read("/iops") - 4096.0).abs() < 1.0);
    assert!(read("/clat_ns/min") <= read("/clat_ns/percentile/99.000000"));
}

#[test]
fn wrong_usage_exits_with_2() {
    let place = Place::new();
    for arguments in
        ["", "data --bs=big", "data --iodepth=0", "data --zonemode=zbd", "data --rw=trim"]
    {
        assert_eq!(place.run(arguments).status.code(), Some(2), "{arguments}");
    }
}

#[test]
fn the_sweep_covers_each_record_that_fits_and_marks_the_cache() {
    let place = Place::new();
    let report = json(&place.run("data --sweep --file-sizes=16k,64k --record-sizes=4k,32k --json"));
    let rows = report["sweep"].as_array().unwrap();
    let sizes = |row: &Value| format!("{} {}", row["file_bytes"], row["record_bytes"]);
    assert!(rows.iter().map(sizes).eq(["16384 4096", "65536 4096", "65536 32768"]));
    assert!(rows.iter().all(|row| row["reread"]["cache"] != "bypassed"));
    assert!(place.left_in_data().is_empty());
}

#[test]
fn metadata_rates_count_every_file() {
    let place = Place::new();
    let report = json(&place.run("data --metadata --files=25 --numjobs=2 --json"));
    for order in ["sequential", "random"] {
        for action in ["create", "stat", "delete"] {
            assert_eq!(report["metadata"][order][action]["total_ios"], 50);
        }
    }
    assert!(place.left_in_data().is_empty());
}

#[test]
fn ctrl_c_removes_what_was_made_and_nothing_else() {
    for arguments in ["--rw=write --size=64k --time_based --runtime=1h", "--metadata --files=10M"] {
        let place = Place::new();
        fs::write(place.0.path().join("data/wirefs-bench.0.0"), "theirs").unwrap();
        let mut command = place.command(&format!("data {arguments}"));
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while place.left_in_data().len() < 2 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(messages(&output).contains("interrupted"));
        assert_eq!(place.left_in_data(), ["wirefs-bench.0.0"]);
    }
}

#[test]
fn a_url_takes_every_kind_of_run_and_keeps_only_what_was_there() {
    let (place, served) = (Place::new(), Served::start("rw"));
    let theirs = served.export.join("w.0.0");
    fs::write(&theirs, "theirs").unwrap();
    let folder = format!("nfs://127.0.0.1:{}{}", served.port, served.export.display());
    for options in ["version=3", "version=4.2&nconnect=2"] {
        let run = |arguments| place.run(&format!("{folder}?{options} --json {arguments}"));
        let output = run("--iodepth=4 --size=3M --name=w --rw=write --bs=1536k --end_fsync=1 \
             --name=w --stonewall --bs=1536k --name=r --rw=randread --size=64k");
        assert_eq!(summary(&output), ["w 0 0 2 3145728", "w 1 2 0 3145728", "r 1 16 0 65536"]);
        let jobs = &json(&output)["jobs"];
        assert_eq!([&jobs[0]["cache"], &jobs[1]["cache"]], ["bypassed", "server-may-cache"]);
        assert!(jobs[0]["lifted"][0].as_str().unwrap().contains("uncommitted="));
        assert_eq!(jobs[1]["lifted"], serde_json::json!([]));
        let rates = json(&run("--metadata --files=5"));
        assert_eq!(rates["metadata"]["random"]["delete"]["total_ios"], 5);
    }
    let file = place.run(&format!("{folder}/w.0.0 --bs=2 --json"));
    assert_eq!(summary(&file), ["wirefs-bench 0 3 0 6"]);
    assert_eq!(place.run(&format!("{folder}/missing")).status.code(), Some(1));
    assert_eq!(fs::read(theirs).unwrap(), b"theirs");
    assert_eq!(fs::read_dir(&served.export).unwrap().count(), 1);
}

#[test]
fn files_and_block_sizes_vary_and_every_engine_verifies_them() {
    let (place, served) = (Place::new(), Served::start("rw"));
    let url = format!("nfs://127.0.0.1:{}{}", served.port, served.export.display());
    for (target, folder) in [
        ("data --ioengine=psync", place.0.path().join("data")),
        ("data --ioengine=io_uring --iodepth=4", place.0.path().join("data")),
        (&*format!("{url} --iodepth=4"), served.export.clone()),
    ] {
        let run = |job: &str| place.run(&format!("{target} --json --verify=crc32c --name=v {job}"));
        let job = |job: &str| json(&run(job))["jobs"][0].clone();
        let written = job("--rw=write --nrfiles=3 --size=9M --bsrange=512k-2M --unlink=0");
        assert_eq!([&written["write"]["io_bytes"], &written["verified_bytes"]], [9 << 20; 2]);
        let lens = (0..3).map(|n| fs::metadata(folder.join(format!("v.0.{n}"))).unwrap().len());
        assert!(lens.eq([3 << 20; 3]));

        let read = "--rw=randread --filename=v.0.1:v.0.2 --bssplit=4k/25:64k/";
        let mixed = job(read)["read"].clone();
        let mean = mixed["io_bytes"].as_u64().unwrap() / mixed["total_ios"].as_u64().unwrap();
        assert!((40_000..60_000).contains(&mean), "{mean}");
        let mut bytes = fs::read(folder.join("v.0.2")).unwrap();
        bytes[1_234_567] ^= 1;
        fs::write(folder.join("v.0.2"), bytes).unwrap();
        let failed = run("--filename=v.0.1:v.0.2 --bs=1536k");
        assert_eq!(failed.status.code(), Some(1));
        assert!(messages(&failed).contains("byte 1234567 is not"), "{}", messages(&failed));
        (0..3).for_each(|n| fs::remove_file(folder.join(format!("v.0.{n}"))).unwrap());

        let random = job("--rw=randrw --size=256k --bs=8k,4k --norandommap --nrfiles=2");
        assert_eq!(random["verified_bytes"], random["write"]["io_bytes"]);
    }
}

#[test]
fn a_vendors_command_line_runs_here_and_keeps_its_output() {
    let place = Place::new();
    let output =
        place.run("-name=a -size=64k -rw=write --verify=0 -output=log -output-format=json");
    assert!(output.status.success() && output.stdout.is_empty(), "{}", messages(&output));
    let log: Value =
        serde_json::from_slice(&fs::read(place.0.path().join("log")).unwrap()).unwrap();
    assert_eq!(log["jobs"][0]["write"]["total_ios"], 16);
}

#[test]
fn jobs_wait_for_each_other_and_streams_take_folders_in_turn() {
    let place = Place::new();
    ["x", "y"]
        .iter()
        .for_each(|name| fs::create_dir(place.0.path().join("data").join(name)).unwrap());
    let text = "[global]\nsize=8k\n[make]\ndirectory=x:y\nnumjobs=2\ncreate_only=1\nfilename_format=f$jobnum\n\
                [a]\nrw=write\nfilename=x/f0\nverify=md5\nthinktime=100ms\n\
                [b]\nfilename=x/f0\nverify=md5\nwait_for=a\n[never]\nzonemode=zbd";
    let output = place.run_file(text, "--section=make --section a --section=b");
    assert_eq!(summary(&output)[2..], ["a 0 0 2 8192", "b 0 2 0 8192"]);
    assert_eq!(fs::metadata(place.0.path().join("data/y/f1")).unwrap().len(), 8192);
    assert!(
        messages(&place.run("data --size=8k --rate=16k --rate_min=1M")).contains("below rate_min")
    );
}

#[test]
fn jobs_of_a_flow_keep_their_proportion() {
    let text = "[global]\nsize=64k\nbs=1k\nexitall\n[light]\nflow=1\nio_size=200k\n\
                [heavy]\nflow=8\nio_size=1T\nrate_iops=5000";
    let jobs = &json(&Place::new().run_file(text, ""))["jobs"];
    let heavy = jobs[1]["read"]["total_ios"].as_u64().unwrap();
    assert!(heavy >= 8 * (200 - 17), "{heavy}");
}

#[test]
fn exitall_reaches_as_far_as_exit_what_says() {
    let place = Place::new();
    let run = |reach: &str, other_group: &str| {
        let text = format!(
            "[global]\nsize=8k\n[short]\nexitall\nexit_what={reach}\n[endless]\nio_size=1P\n\
             [apart]\nnew_group\n{other_group}\n[later]\nstonewall"
        );
        summary(&place.run_file(&text, ""))[2..].to_vec()
    };
    assert_eq!(run("group", "startdelay=200ms"), ["apart 1 2 0 8192", "later 2 2 0 8192"]);
    assert_eq!(run("stonewall", "startdelay=1h"), ["apart 1 0 0 0", "later 2 2 0 8192"]);
    assert_eq!(run("all", "startdelay=1h"), ["apart 1 0 0 0"]);
}

#[test]
fn an_endless_job_ends_at_its_steady_state_or_its_depth() {
    let place = Place::new();
    let endless = "data --json --size=64k --io_size=1P --iodepth=5";
    let job = |options| json(&place.run(&format!("{endless} {options}")))["jobs"][0].clone();
    let steady = job("--rate_iops=100 --ss=iops:100% --ss_dur=2 --numjobs=2 --group_reporting");
    assert_eq!(steady["steadystate"]["attained"], 1);
    for engine in ["--ioengine=io_uring", "--ioengine=posixaio"] {
        let options = format!("{engine} --latency_target=1h --latency_window=10ms");
        let found = json(&place.run(&format!("{endless} {options}")));
        assert_eq!(found["jobs"][0]["latency_depth"], 5);
    }
    for (option, problem) in [("latency_target", "at depth 1"), ("max_latency", "past max_latency")]
    {
        let output = place.run(&format!("data --size=4M --bs=4M --loops=9 --{option}=1"));
        assert!(messages(&output).contains(problem), "{}", messages(&output));
    }
}

#[test]
fn a_job_goes_on_only_after_the_errors_that_it_names() {
    let (place, served) = (Place::new(), Served::start("rw"));
    let full = "--name=a --filename=/dev/full --rw=write --json";
    assert_eq!(summary(&place.run(&format!("{full} --fill_device=1"))), ["a 0 0 0 0"]);
    assert!(messages(&place.run(&format!("{full} --continue_on_error=all"))).contains("No space"));
    let ignored = json(&place.run(&format!("{full} --size=12k --ignore_error=,EIO:ENOSPC")));
    assert_eq!([&ignored["jobs"][0]["total_err"], &ignored["jobs"][0]["first_error"]], [3, 28]);

    let url = format!("nfs://127.0.0.1:{}{}", served.port, served.export.display());
    for (target, folder) in [("data", place.0.path().join("data")), (&url, served.export.clone())] {
        let job = format!("{target} --json --name=v --rw=write --size=16k --verify=md5");
        json(&place.run(&format!("{job} --unlink=0")));
        let mut bytes = fs::read(folder.join("v.0.0")).unwrap();
        bytes[5000] ^= 1;
        fs::write(folder.join("v.0.0"), bytes).unwrap();
        let check = |kind| place.run(&format!("{job} --verify_only --continue_on_error={kind}"));
        assert_eq!(check("io").status.code(), Some(1));
        let counted = &json(&check("verify"))["jobs"][0];
        assert_eq!([&counted["total_err"], &counted["verified_bytes"]], [1, 12288]);
    }
}

#[test]
fn the_asked_share_of_blocks_repeats_others() {
    let place = Place::new();
    let blocks = |name: &str| -> HashSet<Vec<u8>> {
        let path = place.0.path().join("data").join(name);
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        let zeros = bytes.iter().filter(|byte| **byte == 0).count();
        assert_eq!(zeros * 100 / bytes.len(), 25);
        bytes.chunks(1024).map(Vec::from).collect()
    };
    for (mode, are_shared) in [("repeat", false), ("working_set", true)] {
        let text = format!(
            "[global]\nsize=2000k\nbs=1k\nrw=randwrite\nunlink=0\nverify=md5\ndedupe_percentage=70\n\
             buffer_compress_percentage=25\ndedupe_mode={mode}\ndedupe_global=1\n[a]\n[b]"
        );
        assert_eq!(json(&place.run_file(&text, ""))["jobs"][1]["verified_bytes"], 2_048_000);
        let (first, second) = (blocks("a.0.0"), blocks("b.0.0"));
        let distinct = first.union(&second).count();
        assert!((1100..1300).contains(&distinct), "{mode}: {distinct}");
        assert_eq!(!first.is_disjoint(&second), are_shared);
    }
}
