//! RDMA devices in software, for tests. They stand in for both libraries, so all the code above
//! them is the real one. Each has a [`Profile`], and connects only to itself within this process.

mod calls;
mod fabric;
pub mod profiles;
mod work;

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

pub(crate) use calls::installed_api;
pub use fabric::Tally;
use fabric::fabric;
pub use profiles::Profile;

use crate::ffi;

#[derive(Clone, Copy, Debug)]
pub struct SoftDevice(usize);

impl SoftDevice {
    /// From now on this process sees only devices in software.
    pub fn add(profile: Profile) -> Self {
        calls::install();
        Self(fabric().add_device(profile))
    }

    pub fn address(self) -> IpAddr {
        Ipv4Addr::new(127, 77, 0, self.0 as u8 + 1).into()
    }

    pub fn tally(self) -> Tally {
        fabric().devices[self.0].tally.clone()
    }

    /// While the port is down, whatever is posted runs out of retries.
    pub fn set_port(self, is_up: bool) {
        let device = &mut fabric().devices[self.0];
        device.is_up = is_up;
        let event = if is_up { ffi::IBV_EVENT_PORT_ACTIVE } else { ffi::IBV_EVENT_PORT_ERR };
        let _ = device.events.send(event);
    }

    /// How many protection domains have memory registered just now.
    pub fn domains(self) -> usize {
        let fabric = fabric();
        let areas = fabric.areas.values().filter(|area| area.device == self.0);
        areas.map(|area| area.domain).collect::<HashSet<_>>().len()
    }

    /// How many bytes a peer could write to just now.
    pub fn writable_bytes(self) -> u64 {
        let fabric = fabric();
        let areas = fabric.areas.values().filter(|area| area.device == self.0);
        let writable = areas.filter(|area| area.flags & ffi::IBV_ACCESS_REMOTE_WRITE != 0);
        writable.map(|area| area.range.end - area.range.start).sum()
    }
}
