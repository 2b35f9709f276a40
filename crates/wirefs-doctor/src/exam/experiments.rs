//! Experiments: two loads that differ in one thing, sampled back to back in alternating order.
//! Each is run only where the settings or the counters give a reason for it.

use super::counters::SMALL_READS;
use super::ladder::STREAMS;
use super::probe::{Probe, Way};
use super::{Exam, prefetch};
use crate::Result;
use crate::report::{Arm, Change, Direction, Experiment, Layer, Shape, Transport};
use crate::scratch::Load;
use crate::units::{KIB, MIB, count, size};
use crate::verdict::suspects::{self, AMPLE_READ_AHEAD_BYTES};

/// An experiment of the report, by its index, and the loads of its two arms.
pub struct Trial(usize, [Probe; 2]);

struct Design {
    change: Change,
    load: String,
    arms: [(String, Probe); 2],
}

impl Exam<'_> {
    pub(super) fn plan_experiments(&mut self) -> Vec<Trial> {
        let designs = [
            self.call_size(),
            self.calls_in_flight(),
            self.write_behind(),
            self.read_ahead(),
            self.attribute_cache(),
            self.server_cache(),
            self.disk_depth(),
            self.path(),
            self.connections(),
        ];
        let trial = |Design { change, load, arms: [before, after] }| {
            let [before_arm, after_arm] =
                [before.0, after.0].map(|label| Arm { label, samples: Vec::new() });
            self.report.experiments.push(Experiment {
                change,
                load,
                before: before_arm,
                after: after_arm,
            });
            Trial(self.report.experiments.len() - 1, [before.1, after.1])
        };
        designs.into_iter().flatten().map(trial).collect()
    }

    /// Adds a pair to each open experiment, as far as time allows unless it is `required`.
    pub(super) fn try_out(&mut self, trials: &mut Vec<Trial>, required: bool) -> Result<()> {
        for trial in std::mem::take(trials) {
            let experiment = &self.report.experiments[trial.0];
            if experiment.is_settled() || !self.has_time(required) {
                continue;
            }
            let what = format!("an experiment on {}", experiment.load.to_lowercase());
            let first = experiment.before.samples.len() % 2;
            let mut rates = [0.0; 2];
            let paired = [first, 1 - first].into_iter().try_for_each(|arm| {
                rates[arm] = self.sample(&what, &trial.1[arm])?.bytes_per_second.round();
                Ok(())
            });
            if self.excuse(&what, paired)?.is_some() {
                let experiment = &mut self.report.experiments[trial.0];
                experiment.before.samples.push(rates[0]);
                experiment.after.samples.push(rates[1]);
                trials.push(trial);
            }
        }
        Ok(())
    }

    /// The transport of the mount, or the one over which `layer` reads fastest.
    fn transport_of(&self, layer: Layer) -> Option<Transport> {
        let wanted = self.report.transport();
        let found = self.report.best(layer, Direction::Read, wanted)?.0.transport;
        found.filter(|found| wanted.is_none_or(|wanted| wanted == *found))
    }

    /// Reads by a client whose every setting is the doctor's to choose, and what to call them.
    fn own_reads(&self, layers: [Layer; 2], shape: Shape) -> Option<(&'static str, Probe)> {
        let direction = Direction::Read;
        layers.into_iter().find_map(|layer| {
            let transport = self.transport_of(layer)?;
            if layer == Layer::Rpc {
                return Some((
                    "RPC reads from the agent",
                    Probe::Rpc { peer: 0, transport, direction, shape },
                ));
            }
            let connections = Some(shape.streams as usize);
            let target =
                self.subject.as_ref()?.client_over(transport, |url| url.nconnect = connections)?;
            let load = Load::direct(
                direction,
                Shape { streams: 1, depth: shape.depth * shape.streams, ..shape },
            );
            let way = Way::Variation(transport, target);
            Some(("Reads by the wirefs client", Probe::Files { way, load, cold: false }))
        })
    }

    fn own_design(
        &self,
        change: Change,
        layers: [Layer; 2],
        arms: [(String, Shape); 2],
    ) -> Option<Design> {
        let [(before, before_shape), (after, after_shape)] = arms;
        let (load, before_probe) = self.own_reads(layers, before_shape)?;
        let (_, after_probe) = self.own_reads(layers, after_shape)?;
        Some(Design {
            change,
            load: load.into(),
            arms: [(before, before_probe), (after, after_probe)],
        })
    }

    fn call_size(&self) -> Option<Design> {
        let arms = [suspects::small_calls(&self.report)?, MIB].map(|block_bytes| {
            (format!("in calls of {}", size(block_bytes)), Shape { block_bytes, ..self.shape(1) })
        });
        self.own_design(Change::CallSize, [Layer::Rpc, Layer::Nfs], arms)
    }

    fn calls_in_flight(&self) -> Option<Design> {
        let slots = suspects::few_slots(&self.report)?.count;
        let arms = [slots, SMALL_READS.depth.max(slots * 4)].map(|depth| {
            (format!("with {} in flight", count(depth, "call")), Shape { depth, ..SMALL_READS })
        });
        self.own_design(Change::CallsInFlight, [Layer::Nfs, Layer::Rpc], arms)
    }

    fn connections(&self) -> Option<Design> {
        let asked = self.subject.as_ref()?.connections();
        let connections = self.report.mount.as_ref().map_or(Some(asked), |mount| mount.connections);
        let arms = [connections.filter(|count| *count == 1)?, STREAMS]
            .map(|streams| (format!("over {}", count(streams, "connection")), self.shape(streams)));
        self.own_design(Change::Connections, [Layer::Nfs, Layer::Rpc], arms)
    }

    fn write_behind(&self) -> Option<Design> {
        self.report.mount.as_ref().filter(|mount| mount.has("sync") && self.can_write())?;
        let most_bytes = self.files(&Way::Mount).ok()?.bytes.min(16 * MIB);
        let arms = [prefetch::BLOCK_BYTES, most_bytes].map(|block_bytes| {
            let shape = Shape { block_bytes, streams: 1, depth: 1 };
            let load = Load { direct: false, ..Load::direct(Direction::Write, shape) };
            let label = format!("waiting after every {}", size(block_bytes));
            (label, Probe::Files { way: Way::Mount, load, cold: false })
        });
        Some(Design { change: Change::WriteBehind, load: "Buffered writes".into(), arms })
    }

    fn read_ahead(&self) -> Option<Design> {
        suspects::small_read_ahead(&self.report).and(self.files(&Way::Mount).ok())?;
        let ahead = format!("asking {} ahead", size(AMPLE_READ_AHEAD_BYTES));
        let arms = [("as mounted".into(), 0), (ahead, AMPLE_READ_AHEAD_BYTES)];
        let arms = arms.map(|(label, ahead_bytes)| (label, Probe::SmallReads { ahead_bytes }));
        let load = format!("Buffered reads of {}", size(prefetch::BLOCK_BYTES));
        Some(Design { change: Change::ReadAhead, load, arms })
    }

    fn attribute_cache(&self) -> Option<Design> {
        suspects::uncached_attributes(&self.report).and(self.files(&Way::Mount).ok())?;
        let arms = [("as mounted", false), ("from the client's cache", true)];
        let arms = arms.map(|(label, cached)| (label.into(), Probe::Stat { cached }));
        Some(Design { change: Change::AttributeCache, load: "Calls of stat".into(), arms })
    }

    fn server_cache(&self) -> Option<Design> {
        self.evictor()?;
        let (way, load) = (self.users_way()?, Load::direct(Direction::Read, self.shape(1)));
        let arms = [("from the server's disk", true), ("from its memory", false)]
            .map(|(label, cold)| (label.into(), Probe::Files { way: way.clone(), load, cold }));
        Some(Design { change: Change::ServerCache, load: "Direct reads".into(), arms })
    }

    fn disk_depth(&self) -> Option<Design> {
        let threads = suspects::busy_threads(&self.report).filter(|threads| *threads <= 64)?;
        self.report.rate(Layer::Disk, Direction::Read)?;
        let arms = [threads, (threads * 4).max(32)].map(|depth| {
            let shape = Shape { block_bytes: 128 * KIB, streams: 1, depth };
            let load = Load { random: true, ..Load::direct(Direction::Read, shape) };
            (format!("{depth} at a time"), Probe::Disk { peer: 0, load })
        });
        Some(Design {
            change: Change::DiskDepth,
            load: "Reads of the server's storage".into(),
            arms,
        })
    }

    fn path(&self) -> Option<Design> {
        self.transport_of(Layer::Wire).filter(|transport| *transport == Transport::Tcp)?;
        let (transport, direction, shape) = (Transport::Tcp, Direction::Read, self.shape(STREAMS));
        let arms = [
            ("over the network".into(), Probe::Wire { peer: 0, transport, direction, shape }),
            ("within this host".into(), Probe::WithinHost { streams: STREAMS }),
        ];
        Some(Design { change: Change::Path, load: "Bare streams".into(), arms })
    }
}
