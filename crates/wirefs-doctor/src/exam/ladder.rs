//! Which rungs there are, and a round of samples over them all. Rounds interleave the layers, so
//! that a busy spell of the machine does not fall on one layer alone.

use super::Exam;
use super::probe::{Probe, Way};
use crate::report::{Direction, Layer, Port, Rung, SearchPoint, Shape, Transport, mount_variant};
use crate::scratch::Load;
use crate::units::{MIB, count};
use crate::{Result, wire};

/// The streams of a load of many.
pub const STREAMS: u32 = 4;
/// The connections, and the depth of each, that the `rpc` rung tries.
const SEARCH: [(u32, u32); 6] = [(1, 1), (1, 4), (1, 16), (4, 4), (4, 16), (16, 4)];

/// How to sample one figure of one rung.
pub struct Step {
    rung: usize,
    direction: Direction,
    probe: Probe,
}

impl Exam<'_> {
    /// Adds the rungs to the report, without their figures.
    pub(super) fn plan_ladder(&mut self) -> Result<Vec<Step>> {
        self.add_links();
        let (mut steps, one) = (Vec::new(), self.shape(1));
        for (peer, transport) in self.paths() {
            let depth = [1, wire::rdma::DEPTH][transport as usize];
            let shape = Shape { block_bytes: MIB, streams: STREAMS, depth };
            let rung = self.rung_at(peer, Layer::Wire, transport.name(), Some(transport));
            steps.extend(self.add(rung, |direction| Probe::Wire {
                peer,
                transport,
                direction,
                shape,
            }));
        }
        for (peer, transport) in self.paths() {
            steps.extend(self.search(peer, transport)?);
        }
        for peer in (0..self.peers.len()).filter(|_| self.subject.is_some()).collect::<Vec<_>>() {
            let Some(file_system) = self.peers[peer].description.scratch_file_system.clone() else {
                self.report
                    .note("There is no disk rung, since the agent has no --scratch.", Vec::new());
                continue;
            };
            let rung = self.rung_at(peer, Layer::Disk, &file_system, None);
            steps.extend(
                self.add(rung, |direction| Probe::Disk {
                    peer,
                    load: Load::direct(direction, one),
                }),
            );
        }
        for transport in self.client_transports() {
            let rung = Rung::new(Layer::Nfs, transport.name(), Some(transport));
            steps.extend(self.add(rung, |direction| {
                let load = Load::direct(direction, one);
                Probe::Files { way: Way::Client(transport), load, cold: true }
            }));
        }
        if self.subject.as_ref().is_some_and(|subject| subject.folder.is_some()) {
            steps.extend(self.add_mount());
        }
        steps.retain(|step| match &step.probe {
            Probe::Files { way, load, .. } if !self.can_write() => {
                load.direction == Direction::Read
                    && load.shape.streams == 1
                    && self.files(way).is_ok()
            }
            _ => true,
        });
        // Writes go first, since they lay the files out. Rungs that are compared stay neighbours.
        steps.sort_by_key(|step| step.direction == Direction::Read);
        Ok(steps)
    }

    /// Takes one more sample of each figure, as far as time allows unless it is `required`.
    pub(super) fn climb(&mut self, steps: &mut Vec<Step>, required: bool) -> Result<()> {
        let mut failed = Vec::new();
        for Step { rung: index, direction, probe } in steps.iter() {
            if failed.contains(index) || !self.has_time(required) {
                continue;
            }
            let rung = &self.report.rungs[*index];
            let what = format!("{} ({})", rung.layer.name(), rung.label());
            if let Probe::Files { way, load, .. } = probe
                && *direction == Direction::Write
                && rung.write.is_none()
            {
                // Every rung overwrites, since a new file costs its blocks too. A failure here
                // shows again in the sample.
                let streams = load.shape.streams;
                let _ = self.files(way).and_then(|files| files.fill(&mut self.bench, streams));
            }
            let sample = self.sample(&format!("{what} {}", direction.plural()), probe);
            match self.excuse(&what, sample)? {
                Some(sample) => {
                    let rung = &mut self.report.rungs[*index];
                    let figure = rung.add_sample(*direction, sample.bytes_per_second);
                    figure.cached |= sample.cached;
                    figure.shape = probe.shape();
                }
                None => failed.push(*index),
            }
        }
        steps.retain(|step| !failed.contains(&step.rung));
        Ok(())
    }

    /// 1 MiB blocks, with the same number in flight however many streams share them.
    pub(super) fn shape(&self, streams: u32) -> Shape {
        let depth = self.subject.as_ref().map_or(16, |subject| subject.depth);
        Shape { block_bytes: MIB, streams, depth: (depth / streams).max(1) }
    }

    fn has_rdma(&self) -> bool {
        self.report.hosts[0].ports.iter().any(|port| port.rdma.is_some() && port.up)
    }

    /// Each agent with each transport that both ends have.
    fn paths(&self) -> Vec<(usize, Transport)> {
        let all = (0..self.peers.len()).flat_map(|peer| Transport::BOTH.map(|way| (peer, way)));
        let both_have = |(peer, transport): &(usize, Transport)| {
            self.peers[*peer].offers(*transport)
                && (*transport == Transport::Tcp || self.has_rdma())
        };
        all.filter(both_have).collect()
    }

    fn client_transports(&self) -> Vec<Transport> {
        let is_nfs = self.subject.as_ref().is_some_and(|subject| subject.url.is_some());
        let usable =
            |transport: &Transport| is_nfs && (*transport == Transport::Tcp || self.has_rdma());
        Transport::BOTH.into_iter().filter(usable).collect()
    }

    fn rung_at(
        &self,
        peer: usize,
        layer: Layer,
        variant: &str,
        transport: Option<Transport>,
    ) -> Rung {
        let peer = (self.peers.len() > 1).then(|| self.peers[peer].address.ip().to_string());
        Rung { peer, ..Rung::new(layer, variant, transport) }
    }

    fn add(&mut self, rung: Rung, probe: impl Fn(Direction) -> Probe) -> [Step; 2] {
        self.report.rungs.push(rung);
        let rung = self.report.rungs.len() - 1;
        Direction::BOTH.map(|direction| Step { rung, direction, probe: probe(direction) })
    }

    /// A rung for each of this host's ports, or one for the slower end of a path to an agent.
    fn add_links(&mut self) {
        let is_local_only = self
            .report
            .mount
            .as_ref()
            .is_some_and(|mount| mount.source.starts_with('/') || mount.file_system == "tmpfs");
        if is_local_only && self.peers.is_empty() {
            return;
        }
        let link = |name: String, rate: f64| {
            let mut rung = Rung::new(Layer::Link, name, None);
            for direction in Direction::BOTH {
                rung.add_sample(direction, rate);
            }
            rung
        };
        // The members of a bond add up.
        let ends = self.report.hosts.iter().take(2).filter_map(|host| {
            let ports = || host.ports.iter().filter(|port| port.in_use == Some(true));
            let name = ports().find(|port| port.ceiling().is_some())?.name.clone();
            Some((name, ports().filter_map(Port::ceiling).sum::<f64>()))
        });
        match ends.min_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((name, rate)) => self.report.rungs.push(link(name, rate)),
            None => {
                let ports = self.report.hosts[0].ports_that_matter();
                let links: Vec<_> =
                    ports.filter_map(|p| Some(link(p.name.clone(), p.ceiling()?))).collect();
                if links.is_empty() {
                    let why = "There is no link rung, since no port in use states its rate.";
                    self.report.note(why, Vec::new());
                }
                self.report.rungs.extend(links);
            }
        }
    }

    /// Tries connections and depths, and makes the best of each direction the `rpc` rung.
    fn search(&mut self, peer: usize, transport: Transport) -> Result<Vec<Step>> {
        let mut rung = self.rung_at(peer, Layer::Rpc, transport.name(), Some(transport));
        let (what, slice) = (format!("rpc ({})", rung.label()), self.slice);
        let mut best = [(0.0, self.shape(1)); 2];
        for direction in Direction::BOTH {
            for (connections, depth) in SEARCH {
                // More in flight than a slice can drain would only waste the time.
                let (best_rate, best_shape) = &mut best[direction as usize];
                let drainable = (*best_rate * slice.as_secs_f64()) as u64 / MIB;
                if u64::from(connections * depth) > drainable.max(4) {
                    continue;
                }
                let shape = Shape { block_bytes: MIB, streams: connections, depth };
                let label =
                    format!("{what}, {} of depth {depth}", count(connections, "connection"));
                self.slice = slice / 2;
                let sample = self.sample(&label, &Probe::Rpc { peer, transport, direction, shape });
                self.slice = slice;
                let Some(sample) = self.excuse(&what, sample)? else { return Ok(Vec::new()) };
                let bytes_per_second = sample.bytes_per_second.round();
                rung.search.push(SearchPoint { direction, connections, depth, bytes_per_second });
                if bytes_per_second > *best_rate {
                    (*best_rate, *best_shape) = (bytes_per_second, shape);
                }
            }
        }
        let probe = |direction: Direction| Probe::Rpc {
            peer,
            transport,
            direction,
            shape: best[direction as usize].1,
        };
        Ok(self.add(rung, probe).into())
    }

    fn add_mount(&mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        for (direct, streams) in [(true, 1), (true, STREAMS), (false, 1), (false, STREAMS)] {
            let variant = mount_variant(direct, streams);
            let shape = self.shape(streams);
            // Buffered programs call read and write, and leave the depth to the kernel.
            let shape = if direct { shape } else { Shape { depth: 1, ..shape } };
            let rung = Rung::new(Layer::Mount, variant, self.report.transport());
            steps.extend(self.add(rung, |direction| {
                let load = Load { direction, shape, direct, random: false };
                Probe::Files { way: Way::Mount, load, cold: true }
            }));
        }
        steps
    }
}
