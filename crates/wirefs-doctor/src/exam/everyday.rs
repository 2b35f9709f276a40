//! The rungs of small operations: which there are, and a round of samples over them.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use wirefs_bench::{Cancel, Target};
use wirefs_client::{Client, OpenOptions};

use super::Exam;
use super::probe::{Way, eviction};
use crate::agent::Request;
use crate::report::{Direction, Everyday, Layer, Work};
use crate::scratch::unique_name;
use crate::{Error, Result};

const SMALL_FILE: [u8; 4096] = [0x5a; 4096];

/// A rung of the report by its index, and the way to the target. With none, the agent does it.
pub struct Step(usize, Option<Way>);

impl Exam<'_> {
    pub(super) fn plan_everyday(&mut self) -> Vec<Step> {
        let has = |layer| self.report.rate(layer, Direction::Read).is_some();
        let client = self.report.best(Layer::Nfs, Direction::Read, self.report.transport());
        let layers = [
            has(Layer::Disk).then_some((Layer::Disk, None)),
            client.and_then(|(rung, _)| Some((Layer::Nfs, Some(Way::Client(rung.transport?))))),
            has(Layer::Mount).then_some((Layer::Mount, Some(Way::Mount))),
        ];
        let mut steps = Vec::new();
        for work in Work::ALL {
            for (layer, way) in layers.iter().flatten().cloned() {
                let applies = match way {
                    Some(_) => self.can_write() || !work.writes(),
                    None => !matches!(work, Work::SingleReads | Work::SmallFiles),
                };
                if applies {
                    steps.push(Step(self.report.everyday.len(), way));
                    let (operations_per_second, samples) = Default::default();
                    self.report.everyday.push(Everyday {
                        work,
                        layer,
                        operations_per_second,
                        samples,
                    });
                }
            }
        }
        steps
    }

    /// Takes one more sample of each, as far as time allows unless it is `required`.
    pub(super) fn work(&mut self, steps: &mut Vec<Step>, required: bool) -> Result<()> {
        for step in std::mem::take(steps) {
            if !self.has_time(required) {
                break;
            }
            let Everyday { work, layer, .. } = self.report.everyday[step.0];
            self.announce(&format!("{} on {}", work.name(), layer.name()))?;
            let pace = self.pace(work, step.1.as_ref());
            if let Some(pace) =
                self.excuse(&format!("some small operations on {}", layer.name()), pace)?
            {
                self.report.everyday[step.0].add_sample(pace);
                steps.push(step);
            }
        }
        Ok(())
    }

    fn pace(&mut self, work: Work, way: Option<&Way>) -> Result<f64> {
        let slice = self.slice / 3;
        let Some(way) = way else {
            return self.peers[0]
                .ask(&Request::Everyday { work, millis: slice.as_millis() as u64 });
        };
        let files = self.files(way)?;
        if work == Work::SmallFiles {
            return small_files(&files.target, slice, self.cancel)
                .map_err(Error::io("make small files"));
        }
        if let Some((peer, within)) = self.evictor().filter(|_| work == Work::RandomReads) {
            self.peers[peer].ask::<usize>(&eviction(&files, 1, &within))?;
        }
        files.pace(&mut self.bench, work, slice)
    }

    /// The mount point needs no look-up, and the flag takes whatever is cached of it.
    pub(super) fn sample_stat(&self, cached: bool) -> Result<f64> {
        let files = self.files(&Way::Mount)?;
        let place = self.subject.as_ref().and_then(|subject| subject.place.as_ref());
        let place = place.ok_or_else(|| Error::Failed("the target is on no known mount".into()))?;
        let (path, flags) = match cached {
            true => (place.point.clone(), AtFlags::STATX_DONT_SYNC),
            false => (place.point.join(&place.within).join(&files.names(1)[0]), AtFlags::empty()),
        };
        let stat = || Ok(statx(CWD, &path, flags, StatxFlags::BASIC_STATS).map(drop)?);
        repeat(self.slice / 3, self.cancel, stat)
            .map_err(Error::io(format!("examine {}", path.display())))
    }
}

/// How many times a second `operation` runs.
fn repeat(
    slice: Duration,
    cancel: &Cancel,
    mut operation: impl FnMut() -> io::Result<()>,
) -> io::Result<f64> {
    let (start, mut count) = (Instant::now(), 0.0);
    while count == 0.0 || start.elapsed() < slice && !cancel.is_cancelled() {
        operation()?;
        count += 1.0;
    }
    Ok(count / start.elapsed().as_secs_f64())
}

fn small_files(target: &Target, slice: Duration, cancel: &Cancel) -> io::Result<f64> {
    let url = match target {
        Target::Local(folder) => {
            return repeat(slice, cancel, || local_file(&folder.join(unique_name())));
        }
        Target::Remote(url) => url.parse()?,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = runtime.block_on(Client::connect(&url))?;
    let pace =
        repeat(slice, cancel, || Ok(runtime.block_on(remote_file(&client, &unique_name()))?));
    let _ = runtime.block_on(client.disconnect());
    pace
}

pub(super) fn local_file(path: &Path) -> io::Result<()> {
    let written = std::fs::File::create_new(path)?.write_all(&SMALL_FILE);
    written.and(std::fs::remove_file(path))
}

async fn remote_file(client: &Client, name: &str) -> wirefs_client::Result<()> {
    let mut buffer = client.buffer(SMALL_FILE.len())?;
    buffer.copy_from_slice(&SMALL_FILE);
    let file = client.open_with(name, OpenOptions::new().write(true).create_new(true)).await?;
    let written = file.write_stable_at(buffer, 0).await.and(file.close().await);
    written.and(client.remove_file(name).await)
}
