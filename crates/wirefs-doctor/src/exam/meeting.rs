//! How the doctors of a fleet keep in step: through a folder on the file system that they share.
//!
//! Each takes a number by making a folder, and then writes only the file of that number. Number 0
//! leads: it reads the others' files, and they read only its own.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wirefs_bench::Cancel;

use crate::report::FleetNode;
use crate::{Error, Result};

/// How long the others wait for a doctor to start, or to finish a step.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);
const NOTICE_BYTES_LIMIT: u64 = 1 << 20;
/// The step of a doctor that has nothing more to say.
const LAST: u32 = u32::MAX;

#[derive(Default, Serialize, Deserialize)]
struct Notice {
    step: u32,
    node: FleetNode,
}

pub struct Meeting<'a> {
    folder: PathBuf,
    number: usize,
    step: u32,
    /// The leader's knowledge of each doctor.
    notices: Vec<Notice>,
    cancel: &'a Cancel,
}

impl<'a> Meeting<'a> {
    pub fn join(folder: PathBuf, size: usize, cancel: &'a Cancel) -> Result<Self> {
        let make = |path: &Path| match fs::create_dir(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true).map_err(Error::io(format!("make {}", path.display()))),
        };
        // Whoever makes the folder leads. The others start apart, so that few try for one number.
        let first = fastrand::usize(..size);
        let mut numbers = (0..size).map(|turn| (first + turn) % size).filter(|number| *number > 0);
        let mut number = make(&folder)?.then_some(0);
        while number.is_none() {
            let left = format!(
                "{} is full: more doctors than {size} were started, or it is left from an earlier run and can be removed",
                folder.display()
            );
            let next = numbers.next().ok_or(Error::Failed(left))?;
            number = make(&folder.join(format!("{next}.taken")))?.then_some(next);
        }
        let notices = (0..size).map(|_| Notice::default()).collect();
        Ok(Self { folder, number: number.unwrap_or(0), step: 0, notices, cancel })
    }

    /// Returns when all have come this far.
    pub fn keep_step(&mut self, node: &FleetNode) -> Result<()> {
        self.step += 1;
        if self.number == 0 {
            self.gather()?;
            return self.post(node);
        }
        self.post(node)?;
        self.wait(2 * PATIENCE, |meeting| {
            Ok(meeting.read(0)?.is_some_and(|it| it.step >= meeting.step))
        })
        .and_then(|came| {
            came.then_some(()).ok_or(Error::Failed(format!(
                "the leading doctor does not answer in {}",
                self.folder.display()
            )))
        })
    }

    /// The leader gets every doctor's last word. The others get nothing.
    pub fn leave(mut self, node: FleetNode) -> Result<Option<Vec<FleetNode>>> {
        self.step = LAST;
        if self.number > 0 {
            return self.post(&node).map(|()| None);
        }
        self.gather()?;
        self.notices[0].node = node;
        Ok(Some(self.notices.drain(..).map(|notice| notice.node).collect()))
    }

    pub fn is_leader(&self) -> bool {
        self.number == 0
    }

    /// A doctor that does not come in time is left out from then on.
    fn gather(&mut self) -> Result<()> {
        self.wait(PATIENCE, |meeting| {
            for number in 1..meeting.notices.len() {
                if meeting.notices[number].step < meeting.step
                    && let Some(notice) = meeting.read(number)?
                {
                    meeting.notices[number] = notice;
                }
            }
            Ok(meeting.notices[1..].iter().all(|notice| notice.step >= meeting.step))
        })?;
        for notice in self.notices[1..].iter_mut().filter(|notice| notice.step < self.step) {
            let what = if notice.step == 0 { "never started" } else { "stopped answering" };
            (notice.step, notice.node.failure) = (LAST, Some(what.into()));
        }
        Ok(())
    }

    fn wait(
        &mut self,
        limit: Duration,
        mut is_over: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let start = Instant::now();
        while !is_over(self)? {
            if self.cancel.is_cancelled() {
                return Err(Error::Cancelled);
            } else if start.elapsed() > limit {
                return Ok(false);
            }
            std::thread::sleep(POLL);
        }
        Ok(true)
    }

    fn post(&self, node: &FleetNode) -> Result<()> {
        let text = serde_json::json!(Notice { step: self.step, node: node.clone() }).to_string();
        let written =
            File::create(self.folder.join(self.number.to_string())).and_then(|mut file| {
                io::Write::write_all(&mut file, text.as_bytes()).and_then(|()| file.sync_all())
            });
        written.map_err(Error::io(format!("reach the fleet in {}", self.folder.display())))
    }

    /// `None` while it is being written. An open that may create gets past a cached missing name.
    fn read(&self, number: usize) -> Result<Option<Notice>> {
        let (path, mut text) = (self.folder.join(number.to_string()), Vec::new());
        let file = File::options().read(true).append(true).create(true).open(path);
        let read = file.and_then(|file| file.take(NOTICE_BYTES_LIMIT).read_to_end(&mut text));
        read.map_err(Error::io(format!("reach the fleet in {}", self.folder.display())))?;
        Ok(serde_json::from_slice(&text).ok())
    }
}

impl Drop for Meeting<'_> {
    /// Doctors that still wait then find the folder gone, and stop. They may be making files in it.
    fn drop(&mut self) {
        if self.number == 0 {
            let is_gone = |_| {
                fs::remove_dir_all(&self.folder).inspect_err(|_| std::thread::sleep(POLL)).is_ok()
            };
            if !(0..50).any(is_gone) {
                tracing::warn!("cannot remove {}", self.folder.display());
            }
        }
    }
}
