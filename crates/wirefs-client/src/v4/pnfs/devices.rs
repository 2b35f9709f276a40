//! The devices and data servers that one session with the metadata server has named.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::future::join_all;
use wirefs_proto::nfs4::{
    Bitmap, DataAddress, DeviceId, DeviceInfoArgs, DeviceInfoResult, FILES_LAYOUT, FilesDevice, Op,
    Operation,
};
use wirefs_proto::xdr::Decoder;
use wirefs_sys::sync::LocalMutex;

use super::data_server::{DataServer, Identity};
use crate::error::decode;
use crate::rpc::Call;
use crate::v4::Nfs4;
use crate::{Error, Result};

/// Room for 4,096 stripes over 256 servers, with eight addresses each.
const DEVICE_BYTES: u32 = 128 << 10;
/// How many data servers are known at once. A device that would add more is not used.
const MAX_DATA_SERVERS: usize = 4096;

pub(super) struct Device {
    pub stripes: Vec<u32>,
    pub servers: Vec<Arc<DataServer>>,
}

struct Known {
    server: Arc<DataServer>,
    /// No device named it at the last renewal, nor has one since.
    is_idle: bool,
}

pub(super) struct Devices {
    pub identity: Arc<Identity>,
    /// With no notices asked for, a device holds only while a layout names it (RFC 8881 §12.2.10).
    devices: LocalMutex<HashMap<DeviceId, Weak<Device>>>,
    /// They outlast their devices, so that one file after another costs no new sessions.
    servers: LocalMutex<HashMap<Vec<DataAddress>, Known>>,
}

impl Devices {
    pub fn new(identity: Identity) -> Self {
        let (devices, servers) = Default::default();
        Self { identity: Arc::new(identity), devices, servers }
    }

    pub async fn get(&self, nfs: &Arc<Nfs4>, id: DeviceId) -> Result<Arc<Device>> {
        if let Some(device) = self.devices.lock().get(&id).and_then(Weak::upgrade) {
            return Ok(device);
        }
        let max_bytes = DEVICE_BYTES.min(nfs.session().read_limit());
        let (layout_type, notices) = (FILES_LAYOUT, Bitmap::EMPTY);
        let ask = Operation::GetDeviceInfo(DeviceInfoArgs {
            device: id,
            layout_type,
            max_bytes,
            notices,
        });
        let results = nfs.run_with(&[ask], &mut Call::expecting(max_bytes as usize)).await?;
        let DeviceInfoResult { body, .. } = results.get(Op::GetDeviceInfo)?;
        let FilesDevice { stripes, servers } = decode(&mut Decoder::new(body))?;
        let servers = servers.iter().map(|all| self.server(all.iter().filter_map(|it| it.parse())));
        let (stripes, servers) = (stripes.iter().collect(), servers.collect::<Result<_>>()?);
        let device = Arc::new(Device { stripes, servers });
        let mut devices = self.devices.lock();
        devices.retain(|_, device| device.strong_count() > 0);
        devices.insert(id, Arc::downgrade(&device));
        Ok(device)
    }

    fn server(&self, addresses: impl Iterator<Item = DataAddress>) -> Result<Arc<DataServer>> {
        let (addresses, mut servers) = (addresses.collect::<Vec<_>>(), self.servers.lock());
        if servers.len() >= MAX_DATA_SERVERS && !servers.contains_key(&addresses) {
            return Err(Error::invalid("the server names too many data servers"));
        }
        let known = servers.entry(addresses).or_insert_with_key(|addresses| Known {
            server: Arc::new(DataServer::new(self.identity.clone(), addresses.clone())),
            is_idle: false,
        });
        known.is_idle = false;
        Ok(known.server.clone())
    }

    /// The next layout asks what its device is, whatever others still use.
    pub fn forget(&self) {
        self.devices.lock().clear();
    }

    /// Renews the leases of the data servers that are in use, and ends the others' sessions.
    pub fn renew(&self) {
        self.servers.lock().retain(|_, known| {
            let is_unused = Arc::strong_count(&known.server) == 1;
            let stays = !(is_unused && known.is_idle);
            known.is_idle = is_unused;
            let server = known.server.clone();
            tokio::spawn(
                async move { if stays { server.renew().await } else { server.end().await } },
            );
            stays
        });
    }

    pub async fn end(&self) {
        let servers = std::mem::take(&mut *self.servers.lock());
        join_all(servers.values().map(|known| known.server.end())).await;
    }
}
