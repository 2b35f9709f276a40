//! The state of all devices in software. An object is known by the address of its C structure.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_uint;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, mpsc};

use rustix::event::{EventfdFlags, eventfd};

use super::profiles::Profile;
use super::work::Work;
use crate::ffi;

/// What a device has seen.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// What would break or stall a real adapter.
    pub faults: Vec<&'static str>,
    /// The names of the threads that registered or deregistered memory, or made or destroyed a
    /// queue, with how often.
    pub slow_calls: HashMap<(String, &'static str), usize>,
    pub inline_sends: usize,
    pub invalidating_sends: usize,
    pub shared_receives_used: usize,
}

pub struct Device {
    pub profile: Profile,
    pub context: usize,
    pub is_up: bool,
    pub tally: Tally,
    pub events: mpsc::Sender<c_uint>,
    pub event_reader: Arc<Mutex<mpsc::Receiver<c_uint>>>,
}

/// Memory that a key opens.
pub struct Area {
    pub device: usize,
    pub domain: usize,
    pub range: Range<u64>,
    pub flags: c_uint,
    /// The queue pair that a window is bound to.
    pub pair: Option<usize>,
}

/// A descriptor that is readable while something waits.
pub struct Channel<T> {
    ready: OwnedFd,
    waiting: VecDeque<T>,
}

impl<T> Channel<T> {
    pub fn new() -> Self {
        let flags = EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC;
        Self { ready: eventfd(0, flags).expect("a descriptor is free"), waiting: VecDeque::new() }
    }

    pub fn descriptor(&self) -> i32 {
        self.ready.as_raw_fd()
    }

    pub fn push(&mut self, item: T) {
        self.waiting.push_back(item);
        let _ = rustix::io::write(&self.ready, &1_u64.to_ne_bytes());
    }

    pub fn pop(&mut self) -> Option<T> {
        let _ = rustix::io::read(&self.ready, &mut [0; 8]);
        self.waiting.pop_front()
    }

    pub fn take_if(&mut self, is_taken: impl Fn(&T) -> bool) -> VecDeque<T> {
        let taken;
        (taken, self.waiting) = self.waiting.drain(..).partition(is_taken);
        taken
    }
}

pub struct Event {
    pub id: usize,
    pub kind: c_uint,
    pub private_data: Vec<u8>,
    pub read_depth: u8,
}

#[derive(Default)]
pub struct Endpoint {
    pub channel: usize,
    pub device: usize,
    pub address: Option<SocketAddr>,
    pub is_listening: bool,
    pub has_one_family: bool,
    pub peer: Option<usize>,
}

#[derive(Default)]
pub struct CompletionQueue {
    pub channel: usize,
    pub capacity: usize,
    pub is_armed: bool,
    pub completions: VecDeque<ffi::ibv_wc>,
    /// Queue pairs whose Reads have yet to be answered.
    pub reading: Vec<usize>,
}

pub type Receives = VecDeque<(u64, ffi::ibv_sge)>;

/// It is known by its endpoint.
#[derive(Default)]
pub struct Pair {
    pub number: u32,
    pub device: usize,
    pub domain: usize,
    pub completions: usize,
    pub shared_receives: usize,
    pub limits: ffi::ibv_qp_cap,
    pub read_depth: usize,
    /// Whether a Send that finds no receive is sent again.
    pub retries_sends: bool,
    pub is_broken: bool,
    pub receives: Receives,
    /// Work that waits for the peer to have a receive, and Reads that are on the wire.
    pub blocked: VecDeque<Work>,
    pub reads: VecDeque<Work>,
    /// Entries of the send queue that no completion has freed.
    pub occupied: u32,
    pub unsignalled: u32,
}

#[derive(Default)]
pub struct Fabric {
    pub devices: Vec<Device>,
    pub areas: HashMap<u32, Area>,
    /// The latest key of each window that has been bound, by its index.
    pub window_keys: HashMap<u32, u32>,
    pub event_channels: HashMap<usize, Channel<Event>>,
    pub completion_channels: HashMap<usize, Channel<()>>,
    pub endpoints: HashMap<usize, Endpoint>,
    pub queues: HashMap<usize, CompletionQueue>,
    pub pairs: HashMap<usize, Pair>,
    pub shared_receives: HashMap<usize, Receives>,
    last_number: u32,
}

pub fn fabric() -> MutexGuard<'static, Fabric> {
    static FABRIC: LazyLock<Mutex<Fabric>> = LazyLock::new(Mutex::default);
    FABRIC.lock().expect("no call of the fabric has panicked")
}

impl Fabric {
    pub fn add_device(&mut self, profile: Profile) -> usize {
        let (events, reader) = mpsc::channel();
        let (context, event_reader) =
            (super::calls::new_context(profile), Mutex::new(reader).into());
        let tally = Tally::default();
        self.devices.push(Device { profile, context, is_up: true, tally, events, event_reader });
        self.devices.len() - 1
    }

    pub fn new_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    pub fn device_of(&self, context: usize) -> usize {
        self.devices.iter().position(|device| device.context == context).expect("it is ours")
    }

    pub fn device_at(&self, address: IpAddr) -> Option<usize> {
        let IpAddr::V4(address) = address else { return None };
        let [127, 77, 0, host @ 1..=255] = address.octets() else { return None };
        Some(usize::from(host - 1)).filter(|&index| index < self.devices.len())
    }

    /// On iWARP, a listener never takes the other family.
    pub fn listener_for(&self, target: SocketAddr, is_iwarp: bool) -> Option<usize> {
        let takes = |endpoint: &Endpoint, own: SocketAddr| {
            let has_family = own.is_ipv4() || !(endpoint.has_one_family || is_iwarp);
            let has_address = own.ip() == target.ip() || (own.ip().is_unspecified() && has_family);
            endpoint.is_listening && own.port() == target.port() && has_address
        };
        let mut endpoints = self.endpoints.iter();
        endpoints.find(|(_, it)| it.address.is_some_and(|own| takes(it, own))).map(|(id, _)| *id)
    }

    pub fn notify(&mut self, id: usize, kind: c_uint, private_data: &[u8], read_depth: u8) {
        let channel = self.endpoints.get(&id).map(|endpoint| endpoint.channel);
        if let Some(channel) = channel.and_then(|channel| self.event_channels.get_mut(&channel)) {
            channel.push(Event { id, kind, private_data: private_data.into(), read_depth });
        }
    }

    pub fn disconnect(&mut self, id: usize) {
        let peer = self.endpoints.get_mut(&id).and_then(|endpoint| endpoint.peer.take());
        self.break_pair(id);
        if let Some(peer) = peer {
            self.endpoints.entry(peer).and_modify(|endpoint| endpoint.peer = None);
            self.notify(peer, ffi::RDMA_CM_EVENT_DISCONNECTED, &[], 0);
        }
    }

    pub fn note_slow_call(&mut self, device: usize, call: &'static str) {
        let thread = std::thread::current().name().unwrap_or_default().to_owned();
        *self.devices[device].tally.slow_calls.entry((thread, call)).or_default() += 1;
    }
}
