//! One range of a file's layout, ready for use.

use std::ops::Range;
use std::sync::Arc;

use wirefs_proto::nfs4::{FILES_LAYOUT, FilesLayout, IoMode, Layout, layout_util};
use wirefs_proto::xdr::Decoder;

use super::data_server::DataServer;
use super::devices::{Device, Devices};
use super::pattern::{Pattern, Position, Units};
use crate::error::decode;
use crate::protocol::Handle;
use crate::v4::Nfs4;
use crate::{Error, Result};

pub(super) struct Segment {
    pub range: Range<u64>,
    pub is_writable: bool,
    pub commits_through_mds: bool,
    pattern: Pattern,
    handles: Vec<Handle>,
    pub device: Arc<Device>,
}

/// The bytes from some offset of a file that lie together on one data server.
pub(super) struct Stretch<'a> {
    pub server: &'a Arc<DataServer>,
    /// `None` stands for the metadata server's.
    pub handle: Option<&'a Handle>,
    pub offset: u64,
    pub len: usize,
}

impl Segment {
    pub async fn new(nfs: &Arc<Nfs4>, devices: &Devices, layout: Layout<'_>) -> Result<Self> {
        if layout.layout_type != FILES_LAYOUT {
            return Err(Error::malformed());
        }
        let files: FilesLayout = decode(&mut Decoder::new(layout.body))?;
        let device = devices.get(nfs, files.device).await?;
        let pattern = Pattern::new(&files, &device.stripes, device.servers.len());
        Ok(Self {
            range: layout.offset..layout.offset.saturating_add(layout.length),
            is_writable: layout.mode == IoMode::ReadWrite,
            commits_through_mds: files.util & layout_util::COMMIT_THROUGH_MDS != 0,
            pattern: pattern.ok_or_else(Error::malformed)?,
            handles: files.handles.iter().map(Into::into).collect(),
            device,
        })
    }

    pub fn serves(&self, offset: u64, writes: bool) -> bool {
        self.range.contains(&offset) && (self.is_writable || !writes)
    }

    pub fn units(&self) -> Units {
        self.pattern.units
    }

    /// `offset` is within the segment.
    pub fn stretch(&self, offset: u64) -> Option<Stretch<'_>> {
        let len = (self.units().rest(offset) as u64).min(self.range.end - offset) as usize;
        let Position { server, handle, offset } =
            self.pattern.locate(&self.device.stripes, offset)?;
        let handle = handle.map(|index| &self.handles[index]);
        Some(Stretch { server: &self.device.servers[server], handle, offset, len })
    }
}
