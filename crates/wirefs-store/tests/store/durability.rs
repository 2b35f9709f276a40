//! What was acknowledged outlives a crash, and a disk's failure is never a success.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use wirefs_store::*;

use crate::served::*;

/// A file system in an image, which lies in a tmpfs of limited size.
struct Disk {
    image: PathBuf,
    backing: Mounted,
    work: TempDir,
}

impl Disk {
    fn new(kind: &str) -> Self {
        let work = tempfile::tempdir().unwrap();
        let backing =
            Mounted::at(work.path().join("backing"), &["-t", "tmpfs", "-o", "size=100M", "disk"]);
        let image = backing.0.join("image");
        fs::File::create(&image).unwrap().set_len(320 << 20).unwrap();
        run(&format!("mkfs.{kind}"), &["-q"], &image);
        Self { image, backing, work }
    }

    fn mount(&self) -> Mounted {
        Mounted::at(self.work.path().join("mount"), &["-o", "loop", self.image.to_str().unwrap()])
    }

    /// Makes one change, stops the file system dead without flushing its journal, and says whether
    /// the change is there after recovery.
    fn keeps(&self, sync: bool, change: Step, is_there: Check) -> bool {
        let mounted = self.mount();
        let mut served = Served::within(&mounted.0);
        served.options.sync = sync;
        let (file, folder) = (served.put("file", b"old"), served.put("folder/other", b""));
        std::os::unix::fs::symlink("file", served.path("link")).unwrap();
        run("sync", &["--file-system"], &mounted.0);
        change(&served, &file, &folder).unwrap();
        run("xfs_io", &["-x", "-c", "shutdown"], &mounted.0);
        served.folder.disable_cleanup(true);
        let path = served.path("");
        drop((served, mounted));
        let _recovered = self.mount();
        is_there(&path)
    }
}

/// Is given the file `file`, and the file `folder/other`.
type Step = fn(&Served, &Handle, &Handle) -> Result<()>;
type Check = fn(&Path) -> bool;

fn write_new(served: &Served, file: &Handle, stability: Stability) -> Result<()> {
    served.worker().write(file, 0, b"new data", stability, false).map(drop)
}

fn make(served: &Served, what: Special<'_>) -> Result<()> {
    served.worker().make(&served.root(), b"new", what, &mode(0o700)).map(drop)
}

const HAS_NEW_DATA: Check = |at| fs::read(at.join("file")).unwrap() == b"new data";
const HAS_NEW_NAME: Check = |at| at.join("new").symlink_metadata().is_ok();
const EPOCH: Option<SetTime> = Some(SetTime::To(Time { seconds: 0, nanoseconds: 0 }));

const CHANGES: [(&str, Step, Check); 12] = [
    ("stable write", |on, file, _| write_new(on, file, Stability::File), HAS_NEW_DATA),
    ("data write", |on, file, _| write_new(on, file, Stability::Data), HAS_NEW_DATA),
    (
        "commit",
        |on, file, _| {
            write_new(on, file, Stability::Unstable).and(on.worker().commit(file).map(drop))
        },
        HAS_NEW_DATA,
    ),
    (
        "create",
        |on, _, _| {
            on.worker().create(&on.root(), b"new", CreateMode::Guarded, &mode(0o600)).map(drop)
        },
        HAS_NEW_NAME,
    ),
    ("folder", |on, _, _| make(on, Special::Directory), HAS_NEW_NAME),
    ("symbolic link", |on, _, _| make(on, Special::Symlink(b"file")), HAS_NEW_NAME),
    ("link", |on, _, other| on.worker().link(other, &on.root(), b"new").map(drop), HAS_NEW_NAME),
    (
        "rename",
        |on, _, _| on.worker().rename(&on.find("folder"), b"other", &on.root(), b"new").map(drop),
        |at| HAS_NEW_NAME(at) && !at.join("folder/other").exists(),
    ),
    (
        "remove",
        |on, _, _| on.worker().remove(&on.root(), b"file", None).map(drop),
        |at| !at.join("file").exists(),
    ),
    (
        "mode",
        |on, file, _| on.worker().set_attributes(file, &mode(0o123), None).map(drop),
        |at| at.join("file").metadata().unwrap().mode() & 0o777 == 0o123,
    ),
    (
        "time of a symbolic link",
        |on, _, _| {
            let new = NewAttributes { modified: EPOCH, ..NewAttributes::default() };
            on.worker().set_attributes(&on.find("link"), &new, None).map(drop)
        },
        |at| at.join("link").symlink_metadata().unwrap().mtime() == 0,
    ),
    (
        "allocate",
        |on, file, _| on.worker().allocate(file, 0, 8192),
        |at| at.join("file").metadata().unwrap().len() == 8192,
    ),
];

#[test]
#[ignore = "needs root"]
fn each_acknowledged_change_outlives_a_crash_right_after_it() {
    for kind in ["ext4", "xfs"] {
        let disk = Disk::new(kind);
        for (what, change, is_there) in CHANGES {
            assert!(disk.keeps(true, change, is_there), "{what} was lost on {kind}");
        }
        let survivors =
            CHANGES.iter().filter(|(_, change, is_there)| disk.keeps(false, *change, *is_there));
        assert!(survivors.count() < 3, "the crash spares what was never synced on {kind}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_failed_write_back_is_reported_or_moves_the_verifier() {
    for commits_in_time in [true, false] {
        let disk = Disk::new("xfs");
        let mounted = disk.mount();
        let served = Served::within(&mounted.0);
        let file = served.create("file");
        // From here on, the image cannot take a block that it does not have yet.
        fs::write(disk.backing.0.join("ballast"), vec![0; 100 << 20]).unwrap_err();
        let written =
            served.worker().write(&file, 0, &[1; 1 << 20], Stability::Unstable, false).unwrap();
        if commits_in_time {
            let committed = served.worker().commit(&file);
            assert!(committed.is_err() || committed.unwrap().verifier != written.verifier);
        }
        eventually("the verifier moves", || served.store.write_verifier() != written.verifier);
    }
}
