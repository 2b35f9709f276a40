//! Layouts and devices (RFC 8881 §12, §18.40 to §18.44), and the files layout (§13).

use std::net::SocketAddr;

use super::{Bitmap, List, Stateid, Time};
use crate::mount::rpcbind::{universal_address, universal_port};
use crate::{xdr_enum, xdr_struct};

/// The `layouttype4` of the files layout. Other types stay numbers, so that they can be refused.
pub const FILES_LAYOUT: u32 = 1;
/// As a length: to the end of the file, however it grows.
pub const WHOLE_FILE: u64 = u64::MAX;

/// The parts of [`FilesLayout::util`] (§13.3).
pub mod layout_util {
    pub const DENSE: u32 = 0x1;
    pub const COMMIT_THROUGH_MDS: u32 = 0x2;
    pub const STRIPE_UNIT_MASK: u32 = !0x3f;
}

/// The numbers of what a server can say of a device (§20.12).
pub mod device_notice {
    pub const CHANGE: u32 = 1;
    pub const DELETE: u32 = 2;
}

/// The numbers of the hints of a [`Threshold`] (§3.3.23). Each is a `u64`.
pub mod threshold {
    pub const READ_FILE_BYTES: u32 = 0;
    pub const WRITE_FILE_BYTES: u32 = 1;
    pub const READ_IO_BYTES: u32 = 2;
    pub const WRITE_IO_BYTES: u32 = 3;
}

pub type DeviceId = [u8; 16];

xdr_enum! {
    pub enum IoMode { Read = 1, ReadWrite = 2, Any = 3 }
}

xdr_union! {
    /// Which layouts a LAYOUTRETURN gives back.
    pub enum Returned<'a> {
        File { offset: u64, length: u64, stateid: Stateid, body: &'a [u8] } = 1,
        FileSystem = 2,
        All = 3,
    }
}

xdr_struct! {
    pub struct LayoutGetArgs {
        pub signal_when_available: bool,
        pub layout_type: u32,
        pub mode: IoMode,
        pub offset: u64,
        pub length: u64,
        pub least_length: u64,
        pub stateid: Stateid,
        pub max_bytes: u32,
    }

    pub struct LayoutGetResult<'a> {
        pub return_on_close: bool,
        pub stateid: Stateid,
        pub layouts: List<'a, Layout<'a>>,
    }

    pub struct Layout<'a> {
        pub offset: u64,
        pub length: u64,
        pub mode: IoMode,
        pub layout_type: u32,
        /// A [`FilesLayout`], for that type.
        pub body: &'a [u8],
    }

    pub struct FilesLayout<'a> {
        pub device: DeviceId,
        pub util: u32,
        pub first_stripe: u32,
        pub pattern_offset: u64,
        /// With sparse packing: none for the metadata server's, one for all, or one for each server.
        pub handles: List<'a, &'a [u8]>,
    }

    pub struct DeviceInfoArgs {
        pub device: DeviceId,
        pub layout_type: u32,
        pub max_bytes: u32,
        pub notices: Bitmap,
    }

    pub struct DeviceInfoResult<'a> {
        pub layout_type: u32,
        /// A [`FilesDevice`], for that type.
        pub body: &'a [u8],
        pub notices: Bitmap,
    }

    pub struct FilesDevice<'a> {
        /// For each stripe, a position in `servers`.
        pub stripes: List<'a, u32>,
        /// All the addresses of each data server.
        pub servers: List<'a, List<'a, NetAddress<'a>>>,
    }

    pub struct NetAddress<'a> {
        /// `tcp`, `tcp6`, `rdma` or `rdma6` (RFC 5665 §5.1, RFC 8166 §5).
        pub netid: &'a [u8],
        /// A universal address.
        pub address: &'a [u8],
    }

    pub struct LayoutCommitArgs<'a> {
        pub offset: u64,
        pub length: u64,
        pub reclaim: bool,
        pub stateid: Stateid,
        pub last_written: Option<u64>,
        pub modified: Option<Time>,
        pub layout_type: u32,
        pub body: &'a [u8],
    }

    pub struct LayoutReturnArgs<'a> {
        pub reclaim: bool,
        pub layout_type: u32,
        pub mode: IoMode,
        pub returned: Returned<'a>,
    }

    /// Below these sizes, I/O should go to the metadata server (§5.12.6).
    pub struct Threshold<'a> {
        pub layout_type: u32,
        pub hints: Bitmap,
        pub values: &'a [u8],
    }

    /// A `notify4`.
    pub struct Notice<'a> {
        pub kinds: Bitmap,
        pub values: &'a [u8],
    }
}

/// A data server's address, and whether it speaks RDMA there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataAddress {
    pub socket: SocketAddr,
    pub is_rdma: bool,
}

impl DataAddress {
    pub fn netid(&self) -> &'static [u8] {
        match (self.is_rdma, self.socket.is_ipv4()) {
            (false, true) => b"tcp",
            (false, false) => b"tcp6",
            (true, true) => b"rdma",
            (true, false) => b"rdma6",
        }
    }

    pub fn universal(&self) -> String {
        universal_address(self.socket)
    }
}

impl NetAddress<'_> {
    /// `None` for another transport, or for an address that is malformed.
    pub fn parse(&self) -> Option<DataAddress> {
        let is_rdma = match self.netid {
            b"tcp" | b"tcp6" => false,
            b"rdma" | b"rdma6" => true,
            _ => return None,
        };
        let host = str::from_utf8(self.address).ok()?.rsplitn(3, '.').nth(2)?.parse().ok()?;
        Some(DataAddress { socket: SocketAddr::new(host, universal_port(self.address)?), is_rdma })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_spelled_as_linux_reads_them() {
        for (socket, is_rdma, netid, universal) in [
            ("10.9.1.2:20050", true, "rdma", "10.9.1.2.78.82"),
            ("[::1]:2050", false, "tcp6", "::1.8.2"),
        ] {
            let address = DataAddress { socket: socket.parse().unwrap(), is_rdma };
            assert_eq!((address.netid(), &*address.universal()), (netid.as_bytes(), universal));
            let on_wire = NetAddress { netid: netid.as_bytes(), address: universal.as_bytes() };
            assert_eq!(on_wire.parse(), Some(address));
        }
        assert_eq!(NetAddress { netid: b"udp", address: b"10.9.1.2.8.1" }.parse(), None);
        assert_eq!(NetAddress { netid: b"tcp", address: b"10.9.8.1" }.parse(), None);
    }
}
