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
