//! One client's layouts, and the name under which data servers know it (RFC 8881 §12.5).
//!
//! A layout covers a whole file, and ends with the client's last open or delegation of that file.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::{DeviceId, IoMode, Stateid, Status};
use wirefs_store::Handle;

use super::callbacks::Callback;
use super::common::Common;
use super::issued::{StateKey, serial_of};
use crate::cluster::{Striping, Ticket, View};
use crate::file_state::Tally;

/// Data servers, as a layout names them. What an id stands for never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub generation: u64,
    /// One member of that striping, or else all of them.
    pub member: Option<u64>,
}

impl Device {
    pub fn id(self) -> DeviceId {
        (u128::from(self.generation) << 64 | u128::from(self.member.unwrap_or(0))).to_be_bytes()
    }

    pub fn with_id(id: DeviceId) -> Self {
        let id = u128::from_be_bytes(id);
        Self { generation: (id >> 64) as u64, member: Some(id as u64).filter(|&it| it != 0) }
    }
}

struct Layout {
    handle: Handle,
    seqid: u32,
    /// Whether it has been granted for reading, and for writing.
    modes: [bool; 2],
    /// Keeps the members that it names in service.
    striping: Arc<Striping>,
    recalled: Option<Instant>,
    _counted: Tally,
}

impl Layout {
    fn advance(&mut self, other: StateKey) -> Stateid {
        self.seqid = self.seqid.checked_add(1).unwrap_or(1);
        Stateid { seqid: self.seqid, other }
    }
}

#[derive(Default)]
pub struct Layouts {
    /// It is in every data handle that the client has been given since it was last fenced.
    grantee: Option<u64>,
    /// Stands for its last fencing.
    ticket: Ticket,
    by_key: FxHashMap<StateKey, Layout>,
    by_file: FxHashMap<Handle, StateKey>,
    /// Those that the client wants to hear the end of.
    devices: BTreeSet<Device>,
}

impl Layouts {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn has(&self, key: &StateKey) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn is_on(&self, key: &StateKey, handle: &Handle) -> bool {
        self.by_file.get(handle) == Some(key)
    }

    /// Returns the layout's stateid and the grantee. `presented` is the stateid of the LAYOUTGET.
    pub fn grant(
        &mut self,
        (handle, presented): (Handle, &StateKey),
        mode: IoMode,
        striping: Arc<Striping>,
        common: &Common,
        now: Instant,
    ) -> Result<(Stateid, u64), Status> {
        if let Some(&key) = self.by_file.get(&handle) {
            let held = &self.by_key[&key];
            // A client that presents another stateid has forgotten the layout (§12.5.5.1).
            if key == *presented && held.recalled.is_some_and(|at| now < at + common.lease) {
                return Err(Status::RecallConflict);
            } else if held.recalled.is_some() || key != *presented {
                self.forget_file(&handle);
            } else if held.striping.generation != striping.generation {
                // Its recall is about to be sent.
                return Err(Status::LayoutTryLater);
            }
        }
        let key = *self.by_file.entry(handle).or_insert_with(|| common.new_key());
        let layout = self.by_key.entry(key).or_insert_with(|| {
            let (modes, _counted) = ([false; 2], common.layouts.clone());
            Layout { handle, seqid: 0, modes, striping, recalled: None, _counted }
        });
        layout.modes[usize::from(mode == IoMode::ReadWrite)] = true;
        // Unlike a serial number alone, it is not given out again by a later leader.
        let new_grantee = || serial_of(&common.new_key()) ^ u64::from(common.boot) << 32;
        Ok((layout.advance(key), *self.grantee.get_or_insert_with(new_grantee)))
    }

    /// Returns the stateid of what is left. Only a return of the whole file takes anything away.
    pub fn give_back(&mut self, key: &StateKey, mode: IoMode, is_whole: bool) -> Option<Stateid> {
        let layout = self.by_key.get_mut(key)?;
        layout.modes[0] &= !is_whole || mode == IoMode::ReadWrite;
        layout.modes[1] &= !is_whole || mode == IoMode::Read;
        if layout.modes.contains(&true) {
            return Some(layout.advance(*key));
        }
        self.forget(key);
        None
    }

    pub fn forget(&mut self, key: &StateKey) {
        self.by_key.remove(key).inspect(|layout| _ = self.by_file.remove(&layout.handle));
    }

    pub fn forget_file(&mut self, handle: &Handle) {
        self.by_file.remove(handle).inspect(|key| _ = self.by_key.remove(key));
    }

    pub fn forget_where(&mut self, chosen: impl Fn(&Handle) -> bool) {
        self.by_key.retain(|_, layout| !chosen(&layout.handle));
        self.by_file.retain(|handle, _| !chosen(handle));
    }

    pub fn note_device(&mut self, device: Device) {
        self.devices.insert(device);
    }

    /// What to tell the client now that stripings have come or gone (§12.5.5, §20.12).
    pub fn follow(&mut self, view: &View, now: Instant) -> Vec<Callback> {
        let current = view.striping().map(|striping| striping.generation);
        let mut callbacks = Vec::new();
        for (&key, layout) in &mut self.by_key {
            if Some(layout.striping.generation) != current && layout.recalled.is_none() {
                layout.recalled = Some(now);
                let (stateid, handle) = (layout.advance(key), layout.handle);
                callbacks.push(Callback::LayoutRecall { stateid, handle });
            }
        }
        self.devices.retain(|device| {
            let is_gone = view.striping_of(device.generation).is_none();
            callbacks.extend(is_gone.then(|| Callback::DeviceDeleted(device.id())));
            !is_gone
        });
        callbacks
    }

    /// Has data servers refuse all that the client was given (§13.11). True once they all do.
    pub fn fence(&mut self, view: &View) -> bool {
        self.forget_where(|_| true);
        if let Some(grantee) = self.grantee.take() {
            self.ticket = view.request_fence(Some(grantee));
        }
        view.is_enforced(self.ticket)
    }
}
