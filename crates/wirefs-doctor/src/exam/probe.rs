//! The loads that the doctor can apply. Each gives one sample.

use std::path::{Path, PathBuf};

use wirefs_bench::Target;

use super::{Exam, prefetch};
use crate::agent::Request;
use crate::report::{Direction, Shape, Transport};
use crate::scratch::{Files, Load, Sample};
use crate::{Error, Result, wire};

#[derive(Clone, Debug)]
pub enum Probe {
    Wire {
        peer: usize,
        transport: Transport,
        direction: Direction,
        shape: Shape,
    },
    /// The load of bare TCP, on sockets that touch no network.
    WithinHost {
        streams: u32,
    },
    Rpc {
        peer: usize,
        transport: Transport,
        direction: Direction,
        shape: Shape,
    },
    Disk {
        peer: usize,
        load: Load,
    },
    /// `cold` reads come from the server's storage, where an agent can see to that.
    Files {
        way: Way,
        load: Load,
        cold: bool,
    },
    /// Small buffered reads on the mount, with the doctor asking for `ahead_bytes` in advance.
    SmallReads {
        ahead_bytes: u64,
    },
    /// `stat` of one file, as mounted or as a cache would answer. It counts calls, not bytes.
    Stat {
        cached: bool,
    },
}

/// How the target's files are reached.
#[derive(Clone, Debug)]
pub enum Way {
    Mount,
    Client(Transport),
    /// The files of `Client`, through another URL. Only for reading.
    Variation(Transport, Target),
}

impl Probe {
    pub fn shape(&self) -> Option<Shape> {
        match self {
            Self::Wire { shape, .. } | Self::Rpc { shape, .. } => Some(*shape),
            Self::Disk { load, .. } | Self::Files { load, .. } => Some(load.shape),
            Self::WithinHost { .. } | Self::SmallReads { .. } | Self::Stat { .. } => None,
        }
    }
}

impl Exam<'_> {
    pub(super) fn sample(&mut self, what: &str, probe: &Probe) -> Result<Sample> {
        self.announce(what)?;
        let slice = self.slice;
        Ok(match *probe {
            Probe::Wire { peer, transport, direction, shape } => {
                self.peers[peer].wire(transport, direction, shape.streams, slice)?.into()
            }
            Probe::WithinHost { streams } => wire::tcp::measure_within_host(streams, slice)
                .map_err(Error::io("load a pair of local sockets"))?
                .into(),
            Probe::Rpc { peer, transport, direction, shape } => {
                self.peers[peer].rpc(transport, direction, shape, slice)?.into()
            }
            Probe::Disk { peer, load } => {
                self.peers[peer].ask(&Request::Disk { load, millis: slice.as_millis() as u64 })?
            }
            Probe::Files { ref way, load, cold } => self.sample_files(way, load, cold)?,
            Probe::Stat { cached } => self.sample_stat(cached)?.into(),
            Probe::SmallReads { ahead_bytes } => {
                let files = self.files(&Way::Mount)?;
                files.warm(&mut self.bench)?;
                let folder = self.subject.as_ref().and_then(|subject| subject.folder.clone());
                let path = folder.unwrap_or_default().join(&files.names(1)[0]);
                let read = prefetch::read(&path, files.bytes, ahead_bytes, slice);
                read.map_err(Error::io(format!("read {}", path.display())))?.into()
            }
        })
    }

    pub(super) fn files(&self, way: &Way) -> Result<Files> {
        let files = self.subject.as_ref().and_then(|subject| match way {
            Way::Mount => subject.mount_files.clone(),
            Way::Client(transport) => subject.client_files[*transport as usize].clone(),
            Way::Variation(transport, target) => {
                Some(subject.client_files[*transport as usize].as_ref()?.through(target.clone()))
            }
        });
        files.ok_or_else(|| Error::Failed("the target cannot be reached that way".into()))
    }

    fn sample_files(&mut self, way: &Way, load: Load, cold: bool) -> Result<Sample> {
        let files = self.files(way)?;
        let evictor = self.evictor().filter(|_| load.direction == Direction::Read);
        if evictor.is_some() && !cold {
            files.warm(&mut self.bench)?;
        }
        let Some((peer, within)) = evictor.filter(|_| cold) else {
            let mut sample = files.sample(&mut self.bench, load, self.slice, None)?;
            sample.cached &= !self.is_storage_memory();
            return Ok(sample);
        };
        files.fill(&mut self.bench, load.shape.streams)?;
        let request = eviction(&files, load.shape.streams, &within);
        let evict = || self.peers[peer].ask::<usize>(&request).map(drop);
        files.sample(&mut self.bench, load, self.slice, Some(&evict))
    }

    /// An agent that sees `files`, and the way to them from its scratch folder, which may be the
    /// target or any folder above it.
    pub(super) fn find_evictor(&self, files: &Files) -> Option<(usize, PathBuf)> {
        let subject = self.subject.as_ref()?;
        let at_server = subject.url.as_ref().map(|url| &url.path);
        let path = at_server.or(subject.place.as_ref().map(|place| &place.within))?;
        let names: Vec<_> = path.iter().filter(|name| *name != "/").collect();
        let tails =
            || (0..=names.len()).rev().map(|skip| names[skip..].iter().collect::<PathBuf>());
        self.peers.iter().enumerate().find_map(|(index, peer)| {
            let sees =
                |tail: &PathBuf| peer.ask(&eviction(files, 1, tail)).is_ok_and(|n: u32| n > 0);
            Some((index, tails().find(sees)?))
        })
    }

    /// The agent that drops the target's files from the server's cache, if there is such a cache.
    pub(super) fn evictor(&self) -> Option<(usize, PathBuf)> {
        self.subject.as_ref()?.evictor.clone().filter(|_| !self.is_storage_memory())
    }

    /// Whether the target is known to be a server's memory, which has no cache to get past.
    fn is_storage_memory(&self) -> bool {
        let evictor = self.subject.as_ref().and_then(|subject| subject.evictor.as_ref());
        let description = evictor.map(|(peer, _)| &self.peers[*peer].description);
        let file_system = description.and_then(|d| d.scratch_file_system.as_deref());
        matches!(file_system, Some("tmpfs" | "ramfs"))
    }
}

pub(super) fn eviction(files: &Files, streams: u32, within: &Path) -> Request {
    let paths = files.names(streams).into_iter().map(|name| within.join(name));
    Request::Evict { paths: paths.map(|path| path.to_string_lossy().into()).collect() }
}
