//! An open device and its limits.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::{Arc, LazyLock};

use crate::ffi::{self, Api, Handle, check};
use crate::{Error, Result};

/// Vendors whose providers in rdma-core carry out Send With Invalidate: Mellanox (two numbers),
/// Intel, Chelsio, Omni-Path, soft-RoCE and soft-iWARP. The capability flag is the kernel driver's,
/// and Broadcom's sets it although its provider has no such request.
const INVALIDATING_VENDORS: [u32; 7] =
    [0x02c9, 0x15b3, 0x8086, 0x1425, 0x1175, 0xff_ffff, 0x62_6d74];

/// Succeeds if the libraries load and find a device.
pub fn probe() -> Result<()> {
    OpenDevices::new(ffi::api()?).map(drop)
}

/// Keeps librdmacm from closing a removed device while our objects still point into it.
struct OpenDevices {
    api: &'static Api,
    list: Handle<*mut ffi::ibv_context>,
}

impl OpenDevices {
    fn new(api: &'static Api) -> Result<Self> {
        // SAFETY: the count may be null.
        let list = unsafe { (api.rdma_get_devices)(ptr::null_mut()) };
        let list = Handle::new(list, "list devices").map_err(|_| Error::NoDevice)?;
        let devices = Self { api, list };
        // SAFETY: the list ends in a null, so it has a first element.
        if unsafe { *devices.list.get() }.is_null() { Err(Error::NoDevice) } else { Ok(devices) }
    }
}

impl Drop for OpenDevices {
    fn drop(&mut self) {
        // SAFETY: the list came from `rdma_get_devices`, and is freed once.
        unsafe { (self.api.rdma_free_devices)(self.list.get()) }
    }
}

/// What a device can do. Each work request here has one scatter entry, which all devices allow.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Work requests in one send or receive queue.
    pub queue_depth: usize,
    /// Entries in one completion queue.
    pub completions: usize,
    /// RDMA Reads that a queue pair may have outstanding.
    pub reads_issued: u8,
    /// RDMA Reads that a queue pair can answer at once.
    pub reads_answered: u8,
    /// The most that one operation moves, and that one registration covers.
    pub transfer_bytes: usize,
    /// Receives in a shared queue, or 0 if it has none.
    pub shared_receives: usize,
    pub is_iwarp: bool,
}

/// Something that befell a device, a port or a queue, apart from any operation.
#[derive(Clone, Copy, Debug)]
pub struct DeviceEvent {
    pub name: &'static str,
    /// An error, or a port that came or went. The others are routine.
    pub is_notable: bool,
}

pub struct Device {
    pub(crate) api: &'static Api,
    pub(crate) context: Handle<ffi::ibv_context>,
    name: String,
    limits: Limits,
    model: String,
    invalidates: bool,
    has_windows: bool,
    _open: OpenDevices,
}

impl Device {
    /// # Safety
    /// `context` must belong to a live identifier of librdmacm.
    pub(crate) unsafe fn new(context: Handle<ffi::ibv_context>, port: u8) -> Result<Arc<Self>> {
        let api = ffi::api()?;
        let open = OpenDevices::new(api)?;
        let mut all = ffi::ibv_device_attr::default();
        // Later releases lengthen this structure, but the exported call fills only the old part.
        let mut one = ffi::ibv_port_attr::default();
        // SAFETY: the context is open, and its device's name ends in a NUL.
        let (name, transport) = unsafe {
            check((api.ibv_query_device)(context.get(), &mut all), "query the device")?;
            check((api.ibv_query_port)(context.get(), port, &mut one), "query the port")?;
            let device = &*(*context.get()).device;
            (CStr::from_ptr(device.name.as_ptr()).to_string_lossy(), device.transport_type)
        };
        let reads = |limit: c_int| limit.clamp(0, 128) as u8;
        let limits = Limits {
            queue_depth: all.max_qp_wr.max(0) as usize,
            completions: all.max_cqe.max(0) as usize,
            reads_issued: reads(all.max_qp_init_rd_atom),
            reads_answered: reads(all.max_qp_rd_atom),
            transfer_bytes: all.max_mr_size.min(one.max_msg_sz.into()) as usize,
            shared_receives: if all.max_srq > 0 { all.max_srq_wr.max(0) as usize } else { 0 },
            is_iwarp: transport == ffi::IBV_TRANSPORT_IWARP,
        };
        let has = |flag| all.device_cap_flags & flag != 0;
        let (vendor, part) = (all.vendor_id, all.vendor_part_id);
        let firmware = all.fw_ver.map(|letter| letter as u8);
        let firmware = CStr::from_bytes_until_nul(&firmware).unwrap_or_default().to_string_lossy();
        Ok(Arc::new(Self {
            api,
            context,
            name: name.into_owned(),
            limits,
            model: format!("vendor {vendor:#x}, part {part}, firmware {firmware:?}"),
            invalidates: has(ffi::IBV_DEVICE_MEM_MGT_EXTENSIONS)
                && INVALIDATING_VENDORS.contains(&vendor),
            has_windows: has(ffi::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
            _open: open,
        }))
    }

    /// As in sysfs, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Whether it has Send With Invalidate.
    pub fn invalidates(&self) -> bool {
        self.invalidates
    }

    /// Whether it has memory windows that are tied to one queue pair.
    pub fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// Its vendor, part number and firmware.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Waits for the next asynchronous event. An error means that the device is gone.
    pub fn next_event(&self) -> Result<DeviceEvent> {
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: the context is open, and for any number the library returns a static string.
        // The event is acknowledged at once, since destroying its object waits for that.
        let name = unsafe {
            let status = (self.api.ibv_get_async_event)(self.context.get(), &mut event);
            check(status, "read the device's events")?;
            (self.api.ibv_ack_async_event)(&mut event);
            CStr::from_ptr((self.api.ibv_event_type_str)(event.event_type))
        };
        let is_notable = matches!(
            event.event_type,
            0..=ffi::IBV_EVENT_QP_ACCESS_ERR
                | ffi::IBV_EVENT_DEVICE_FATAL
                | ffi::IBV_EVENT_PORT_ACTIVE
                | ffi::IBV_EVENT_PORT_ERR
        );
        Ok(DeviceEvent { name: name.to_str().unwrap_or("unknown event"), is_notable })
    }

    /// Before Linux 5.12, a fork leaves the device writing to pages that only the child has.
    pub(crate) fn survives_fork(&self) -> bool {
        static COPIES_PINNED_PAGES: LazyLock<bool> = LazyLock::new(|| {
            let system = rustix::system::uname();
            let release = system.release().to_string_lossy();
            release.split(['.', '-']).map(|number| number.parse().unwrap_or(0)).ge([5, 12])
        });
        *COPIES_PINNED_PAGES
    }
}

/// A device that was removed and added again is another device.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.context.get() == other.context.get()
    }
}
