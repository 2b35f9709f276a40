//! Extended attributes (RFC 8276).

use std::sync::Arc;

use wirefs_proto::nfs4::{
    ListXattrsArgs, ListXattrsResult, Op, Operation, SetXattrArgs, SetXattrMode, Status,
};

use super::Nfs4;
use crate::rpc::Call;
use crate::{Error, Result};

/// Linux's longest value, and its longest list of names.
const XATTR_BYTES: usize = 64 << 10;
/// The most that one file's names and values may come to.
const MAX_TOTAL_BYTES: usize = 64 << 20;

impl Nfs4 {
    pub async fn xattrs(self: &Arc<Self>, handle: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let (mut cookie, mut found, mut total_bytes) = (0, Vec::new(), 0);
        loop {
            let list = ListXattrsArgs { cookie, max_bytes: XATTR_BYTES as u32 };
            let list = [Operation::PutFh(handle), Operation::ListXattrs(list)];
            let results = Box::pin(self.run_with(&list, &mut Call::expecting(XATTR_BYTES))).await?;
            let listed: ListXattrsResult = results.get(Op::ListXattrs)?;
            let names: Vec<_> = listed.names.iter().map(<[u8]>::to_vec).collect();
            if !listed.eof && names.is_empty() {
                return Err(Error::malformed());
            }
            for name in names {
                let mut call = Call::expecting(XATTR_BYTES);
                let get = [Operation::PutFh(handle), Operation::GetXattr(&name)];
                let value = match Box::pin(self.run_with(&get, &mut call)).await {
                    Err(error) if error.status() == Some(Status::NoXattr) => None,
                    results => Some(results?.get::<&[u8]>(Op::GetXattr)?.to_vec()),
                };
                total_bytes += 64 + name.len() + value.as_ref().map_or(0, Vec::len);
                if total_bytes > MAX_TOTAL_BYTES {
                    return Err(Error::invalid("its extended attributes exceed 64 MiB"));
                }
                found.extend(value.map(|value| (name, value)));
            }
            if listed.eof {
                return Ok(found);
            }
            cookie = listed.cookie;
        }
    }

    pub async fn set_xattr(
        self: &Arc<Self>,
        handle: &[u8],
        name: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        let operation = match value {
            Some(value) if value.len() > XATTR_BYTES => {
                return Err(Error::invalid("an extended attribute holds at most 64 KiB"));
            }
            Some(value) => {
                Operation::SetXattr(SetXattrArgs { mode: SetXattrMode::Either, name, value })
            }
            None => Operation::RemoveXattr(name),
        };
        match self.run(&[Operation::PutFh(handle), operation]).await {
            Err(error) if error.status() == Some(Status::NoXattr) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
