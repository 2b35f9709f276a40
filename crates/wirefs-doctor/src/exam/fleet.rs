//! Doctors on many clients that load one target together, and give one report.

use std::path::Path;

use wirefs_bench::{Bench, Cancel, Target};

use super::counters::round_trip;
use super::meeting::Meeting;
use super::subject::Subject;
use super::{Plan, Progress};
use crate::agent::address_toward;
use crate::host::System;
use crate::report::{Direction, FleetNode, Report, Shape};
use crate::scratch::{LEAST_BYTES, Load, PREFIX};
use crate::units::MIB;
use crate::{Error, Result, verdict};

const ROUNDS: u32 = 3;
/// Where srun, Open MPI's mpirun and MPICH's say how many they have started.
const SIZES: [&str; 3] = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
/// What tells one of their launches from another.
const NAMES: [&str; 3] = ["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"];

/// Some doctors that were started together.
#[derive(Clone, Debug)]
pub struct Fleet {
    size: usize,
    name: String,
}

impl Fleet {
    /// Of `size` doctors, or else of as many as a launcher says. `None` for a doctor on its own.
    pub fn new(size: Option<usize>) -> Option<Self> {
        let variable = |name: &str| std::env::var(name).ok();
        let size = size.or_else(|| SIZES.iter().filter_map(|it| variable(it)?.parse().ok()).max());
        let parts = NAMES.iter().filter_map(|it| variable(it));
        let parts = parts.map(|part| part.replace(|it: char| !it.is_ascii_alphanumeric(), ""));
        let name =
            [format!("{PREFIX}fleet")].into_iter().chain(parts).collect::<Vec<_>>().join("-");
        size.filter(|size| *size > 1).map(|size| Self { size, name })
    }

    /// Measures and judges. One of the doctors gets the report.
    pub fn examine(
        &self,
        folder: &Path,
        plan: &Plan,
        cancel: &Cancel,
        progress: Progress<'_>,
    ) -> Result<Option<Report>> {
        let system = System::this();
        let mut subject = Subject::find(&Target::Local(folder.into()), &system)?;
        let local = subject.server.and_then(address_toward);
        let mut report = Report::new();
        (report.target, report.mount) =
            (Some(folder.display().to_string()), subject.mount().cloned());
        report.hosts.push(system.host(local));
        let host = &report.hosts[0].name;
        let mut node = FleetNode {
            name: local.map_or(host.clone(), |address| format!("{host} ({address})")),
            server: subject.server.map(|server| server.to_string()),
            round_trip_seconds: subject
                .nfs_address()
                .and_then(round_trip)
                .map(|it| it.as_secs_f64()),
            settings: report.settings(),
            ..FleetNode::default()
        };
        let mut meeting = Meeting::join(folder.join(&self.name), self.size, cancel)?;
        let (mut bench, segments) = (Bench::new(cancel.clone()), system.segments());
        let loaded = load(&mut subject, &mut bench, (&mut meeting, &mut node), plan, progress);
        let loaded = loaded.and(bench.close().map_err(Error::from));
        node.segments = system.segments().zip(segments).map(|(now, then)| now.since(then));
        node.failure = loaded.as_ref().err().map(Error::to_string);
        if meeting.is_leader() && node.failure.is_some() {
            return loaded.map(|()| None);
        }
        let Some(nodes) = loaded.and(meeting.leave(node))? else { return Ok(None) };
        report.fleet = nodes;
        report.fleet.sort_by(|a, b| a.name.cmp(&b.name));
        verdict::judge(&mut report);
        Ok(Some(report))
    }
}

fn load(
    subject: &mut Subject,
    bench: &mut Bench,
    (meeting, node): (&mut Meeting<'_>, &mut FleetNode),
    plan: &Plan,
    progress: Progress<'_>,
) -> Result<()> {
    let slice = plan.time / (2 * ROUNDS + 3);
    progress(0.0, "waiting for the other doctors");
    meeting.keep_step(node)?;
    let files = subject.prepare(bench, plan.file_bytes.max(LEAST_BYTES), slice / 2)?;
    if let Some(refusal) = subject.refusal.take() {
        return Err(refusal);
    }
    let files = files.expect("a target that can be written has files");
    files.fill(bench, 1)?;
    // The same on every node, and shallow, so that a slow one ends with the rest.
    let shape = Shape { block_bytes: MIB, streams: 1, depth: 4 };
    for round in 0..ROUNDS {
        for direction in Direction::BOTH {
            progress(f64::from(round + 1) / f64::from(ROUNDS + 1), direction.plural());
            meeting.keep_step(node)?;
            let sample = files.sample(bench, Load::direct(direction, shape), slice, None)?;
            [&mut node.read, &mut node.write][direction as usize]
                .push(sample.bytes_per_second.round());
        }
    }
    Ok(())
}
