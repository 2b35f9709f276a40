//! Other tools' output, put on the ladder in true units.

use serde_json::{Value, json};
use wirefs_doctor::Report;

const LST: &str = include_str!("samples/lst.txt");
const WRITE_BW: &str = include_str!("samples/ib_write_bw.txt");
const READ_BW: &str = include_str!("samples/ib_read_bw.txt");
const FIO: &str = include_str!("samples/fio.json");
const MIB: f64 = 1_048_576.0;

fn import(texts: &[&str]) -> Result<Value, String> {
    let (folder, mut report) = (tempfile::tempdir().unwrap(), Report::new());
    for text in texts {
        let file = folder.path().join("output");
        std::fs::write(&file, text).unwrap();
        report.import(&file).map_err(|error| error.to_string())?;
    }
    Ok(serde_json::from_str(&report.to_json()).unwrap())
}

/// The read and write rates of each rung.
fn rates(texts: &[&str]) -> Vec<[Option<f64>; 2]> {
    let report = import(texts).unwrap();
    let rungs = report["rungs"].as_array().unwrap().iter();
    rungs.map(|rung| ["read", "write"].map(|way| rung[way]["bytes_per_second"].as_f64())).collect()
}

#[test]
fn perftest_means_mebibytes_whichever_label_it_prints() {
    let expected = [[Some((22.42 * MIB).round()), None]];
    assert_eq!(rates(&[WRITE_BW]), expected);
    assert_eq!(rates(&[&WRITE_BW.replace("MB/sec", "MiB/sec")]), expected);
}

#[test]
fn perftest_reads_and_writes_share_a_rung() {
    let expected = [[Some((22.42 * MIB).round()), Some(0.18e9 / 8.0)]];
    assert_eq!(rates(&[WRITE_BW, READ_BW]), expected);
    assert_eq!(rates(&[&format!("{READ_BW}{WRITE_BW}")]), expected);
}

#[test]
fn perftest_in_both_directions_is_halved_and_a_sweep_gives_its_megabyte_row() {
    let both = WRITE_BW.replace("RDMA_Write BW", "RDMA_Write Bidirectional BW");
    assert_eq!(rates(&[&both]), [[Some((11.21 * MIB).round()), None]]);
    let sweep = format!("{WRITE_BW} 65536 9 1.0 1.0 0.1\n 8388608 9 99.0 99.0 0.1\n");
    assert_eq!(rates(&[&sweep]), rates(&[WRITE_BW]));
}

#[test]
fn lst_directions_depend_on_whose_group_it_is() {
    let (sent, received) = (Some(6770.0 * MIB), Some(4480.0 * MIB));
    assert_eq!(rates(&[LST]), [[sent, received]]);
    assert_eq!(rates(&[&LST.replace("servers", "lto")]), [[sent, received]]);
    assert_eq!(rates(&[&LST.replace("servers", "clients")]), [[received, sent]]);
}

#[test]
fn what_lst_leaves_ambiguous_is_said() {
    let notes = |text: &str| import(&[text]).unwrap()["notes"].to_string();
    assert!(notes(&LST.replace("MiB/s", "MB/s")).contains("4.9%"));
    assert!(notes(&LST.replace("servers", "rack7")).contains("taken to be the clients"));
    assert!(!notes(LST).contains("4.9%") && !notes(LST).contains("taken to be"));
}

#[test]
fn fio_clones_add_up_and_buffered_reads_are_suspect() {
    let expected = [[None, Some(87_381_333.0 + 209_715_200.0)], [Some(262_144_000.0), None]];
    assert_eq!(rates(&[FIO]), expected);
    assert_eq!(rates(&[&format!("note: both iodepth >= 1\n{FIO}\nRun status")]), expected);
    let report = import(&[FIO]).unwrap();
    assert_eq!(report["rungs"][0]["write"]["cached"], false);
    assert_eq!(report["rungs"][1]["read"]["cached"], true);
    assert_eq!(report["findings"][0]["id"], "cached-result");
    let direct = import(&[&FIO.replace("\"bs\"", "\"direct\": \"1\", \"bs\"")]).unwrap();
    assert_eq!(direct["findings"], json!([]));
}

#[test]
fn imports_alone_make_a_ladder_with_a_verdict() {
    let report = import(&[LST, &WRITE_BW.replace("22.42", "11283.33")]).unwrap();
    assert_eq!(report["rungs"][1]["read"]["share"], 0.6);
    assert_eq!(report["verdict"]["read"], "rpc");
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    for clean in [LST, WRITE_BW, FIO] {
        for saved in [clean.replace('\n', "\r\n\r\n"), format!("\u{feff}\n{clean}")] {
            assert_eq!(rates(&[&saved]), rates(&[clean]));
        }
    }
    for clean in [LST, WRITE_BW] {
        for saved in [clean.to_uppercase(), clean.replace('\n', "\n> "), clean.replace(' ', "\t")] {
            assert_eq!(rates(&[&saved]), rates(&[clean]));
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "not the output of"),
        ("Run status group 0 (all jobs):", "--output-format=json"),
        (&FIO[..FIO.len() / 2], "damaged"),
        (&WRITE_BW.replace("RDMA_Write", "Send"), "title"),
        (&WRITE_BW.replace("22.42", "22,42"), "\"22,42\" is not a bandwidth"),
        (&WRITE_BW.replace("22.42", "0.00"), "no bandwidth"),
        (&LST.replace("6770.00", "nan"), "line 6"),
        (&LST.replace("Bandwidth", "Rates"), "--bw"),
    ] {
        let error = import(&[text]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

fn job(options: &str, figures: &str) -> String {
    let job = format!(r#"{{"jobname":"j","job options":{{"direct":"1",{options}}},{figures}}}"#);
    format!(r#"{{"fio version":"fio-3.33","jobs":[{job}]}}"#)
}

#[test]
fn fios_other_ways_to_report_are_read() {
    let report = |rate| job(r#""bs":"1m""#, &format!(r#""read":{{"bw_bytes":{rate}}}"#));
    assert_eq!(rates(&[&format!("{}\n{}", report(900), report(200))]), [[Some(200.0), None]]);
    assert_eq!(rates(&[&report(7).replace("fio version", "wirefs version")]), [[Some(7.0), None]]);
    let unified = |pattern| job(&format!(r#""rw":"{pattern}""#), r#""mixed":{"bw_bytes":5}"#);
    assert_eq!(rates(&[&unified("randwrite")]), [[None, Some(5.0)]]);
    assert!(import(&[&unified("randrw")]).unwrap_err().contains("unified_rw_reporting"));
}

#[test]
fn perftest_that_reports_both_ends_is_halved_once() {
    let table = |title, rate| {
        format!(
            "{title}\n #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec]\n 1048576 5 0 {rate}\n"
        )
    };
    let text = [
        ("RDMA_Write Bidirectional BW Test", 160),
        ("Local results:", 80),
        ("Remote results:", 80),
    ];
    assert_eq!(
        rates(&[&text.map(|(title, rate)| table(title, rate)).concat()]),
        [[Some(1e10), None]]
    );
}

#[test]
fn a_job_far_below_its_wire_is_never_called_well_and_small_blocks_are_not_compared() {
    let wire = WRITE_BW.replace("22.42", "10498.05");
    let judged = |block| {
        import(&[&wire, &job(&format!(r#""bs":"{block}""#), r#""write":{"bw_bytes":24e6}"#)])
            .unwrap()
    };
    let large = judged("1m");
    assert_eq!(
        [&large["findings"][0]["id"], &large["findings"][0]["severity"]],
        ["unexplained-loss", "limit"]
    );
    assert!(
        large["findings"][0]["evidence"].to_string().contains("0% of wire in the other direction")
    );
    assert_eq!(import(&[&wire, LST]).unwrap()["findings"][0]["id"], "unexplained-loss");

    let small = judged("4k")["verdict"].to_string();
    assert!(
        small.contains("4 KiB") && small.contains("not judged") && !small.contains("loses most")
    );
}
