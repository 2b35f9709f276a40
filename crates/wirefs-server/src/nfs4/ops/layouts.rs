//! The files layout, at the metadata server (RFC 8881 §13, §18.40, §18.42 to §18.44).

use std::net::IpAddr;
use std::sync::Arc;

use wirefs_proto::nfs4::{
    Bitmap, DataAddress, DeviceInfoArgs, DeviceInfoResult, FILES_LAYOUT, FilesLayout, IoMode,
    Layout, LayoutCommitArgs, LayoutGetArgs, LayoutGetResult, LayoutReturnArgs, List, NetAddress,
    Returned, Stateid, Status, WHOLE_FILE, device_notice, share,
};
use wirefs_proto::xdr::{Encode, Encoder};
use wirefs_store::{Handle, Sharing};
use wirefs_sys::buffer::MAX_PAYLOAD_BYTES;

use super::stateids::{resolve, state_on};
use crate::access::Protection;
use crate::cluster::{Rail, Striping, View};
use crate::file_state::DelegationKind;
use crate::nfs4::compound::{Compound, regular};
use crate::nfs4::data_handle::Grant;
use crate::nfs4::limits::{LEAST_STRIPED_BYTES, MAX_RAILS};
use crate::nfs4::state::client::Standing;
use crate::nfs4::state::issued::{StateKey, key_of};
use crate::nfs4::state::layouts::Device;
use crate::nfs4::stop::{Result, Stop, fail};

/// One call each, so that a shallow queue already reaches every server.
const STRIPE_UNIT_BYTES: u32 = MAX_PAYLOAD_BYTES as u32;
const NOTICES: Bitmap = Bitmap::of(&[device_notice::CHANGE, device_notice::DELETE]);

fn cluster<'a>(c: &Compound<'a, '_>, layout_type: u32) -> Result<&'a View> {
    let view = c.nfs4.cluster().ok_or(Status::NotSupp)?;
    if layout_type == FILES_LAYOUT { Ok(view) } else { fail(Status::UnknownLayoutType) }
}

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(value);
    bytes
}

pub(super) fn get(c: &mut Compound<'_, '_>, args: &LayoutGetArgs) -> Result {
    let view = cluster(c, args.layout_type)?;
    let file = regular(c.progress.current).map_err(|stop| match stop {
        Stop::Fail(Status::IsDir | Status::Symlink) => Status::WrongType.into(),
        other => other,
    })?;
    let overflows = |length: u64| length != WHOLE_FILE && length.checked_add(args.offset).is_none();
    if args.mode == IoMode::Any {
        return fail(Status::BadIoMode);
    } else if args.length < args.least_length
        || overflows(args.length)
        || overflows(args.least_length)
    {
        return fail(Status::Inval);
    }
    let presented = check_stateid(c, &file, args.stateid)?;
    let (sharing, may_write) = (sharing_of(c, &file, args)?, args.mode == IoMode::ReadWrite);
    check_own_state(c, &file, may_write)?;
    let striping = striping_in_force(view)?;
    let chosen = (file.fileid() % striping.servers.len() as u64) as usize;
    let member = (may_write && sharing == Sharing::OneWriter).then(|| striping.servers[chosen].0);
    let (client, generation) = (c.client()?.clone(), striping.generation);

    let mut holdings = client.holdings();
    // Under this lock, so that whoever fences the client or recalls its layouts finds this layout too.
    if client.standing() != Standing::Present
        || view.striping().is_none_or(|it| it.generation != generation)
    {
        return fail(Status::LayoutTryLater);
    }
    let common = &c.nfs4.state.common;
    let (stateid, grantee) =
        holdings.layouts.grant((file, &presented), args.mode, striping, common, c.now())?;
    drop(holdings);

    let handle = Grant { may_write, generation, grantee }.data_handle(&c.caller.on(&file)?, &file);
    let body = encoded(&FilesLayout {
        device: Device { generation, member }.id(),
        util: STRIPE_UNIT_BYTES,
        first_stripe: if member.is_some() { 0 } else { chosen as u32 },
        pattern_offset: 0,
        handles: List::new(&mut Vec::new(), &[&handle[..]]),
    });
    let (mode, layout_type) = (args.mode, FILES_LAYOUT);
    let layout = encoded(&Layout { offset: 0, length: WHOLE_FILE, mode, layout_type, body: &body });
    if layout.len() + 4 > args.max_bytes as usize {
        return fail(Status::TooSmall);
    }
    c.put(&LayoutGetResult {
        return_on_close: true,
        stateid,
        layouts: List::from_encoded(1, &layout),
    });
    Ok(())
}

/// A client's first LAYOUTGET has an open, lock or delegation stateid (§12.5.3).
fn check_stateid(c: &Compound<'_, '_>, file: &Handle, given: Stateid) -> Result<StateKey> {
    let stateid = Stateid { seqid: 0, ..resolve(given, c.progress.current)? };
    if !c.client()?.holdings().layouts.is_on(&stateid.other, file) {
        state_on(c, file, stateid)?;
    }
    Ok(stateid.other)
}

/// Fails for a file that stays with the metadata server.
fn sharing_of(c: &mut Compound<'_, '_>, file: &Handle, args: &LayoutGetArgs) -> Result<Sharing> {
    let files = c.caller.on(file)?;
    let (sharing, attributes) = (files.export.sharing(file)?, files.attributes(file)?);
    // Linux asks with each OPEN. It asks again, by itself, once it has much to write.
    let is_growing = args.mode == IoMode::ReadWrite && args.stateid != Stateid::CURRENT;
    let is_small = attributes.size < LEAST_STRIPED_BYTES && !is_growing;
    let is_refused = args.mode == IoMode::ReadWrite && !files.options.writable;
    if sharing == Sharing::None || is_small || is_refused || attributes.links == 0 {
        return fail(Status::LayoutUnavailable);
    }
    Ok(sharing)
}

/// Data servers know nothing of opens. Nor may they meet the kernel lease behind a delegation,
/// whose holder would be waiting for them.
fn check_own_state(c: &mut Compound<'_, '_>, file: &Handle, may_write: bool) -> Result {
    let (id, client) = (c.identify(*file)?.id, c.client()?.id);
    let (access, delegation) = c.nfs4.files().with(id, c.now(), |state| {
        (state.access_of(client), state.delegation_of(client).map(|it| (it.kind, it.serial)))
    });
    match delegation {
        Some((kind, serial)) if may_write || kind == DelegationKind::Write => {
            c.account()?.recall(&key_of(c.nfs4.state.common.boot, serial));
            fail(Status::LayoutTryLater)
        }
        _ if may_write && access & share::WRITE == 0 => fail(Status::OpenMode),
        _ => Ok(()),
    }
}

fn striping_in_force(view: &View) -> Result<Arc<Striping>> {
    if view.is_growing() {
        return fail(Status::LayoutTryLater);
    }
    Ok(view.striping().filter(|it| it.servers.len() > 1).ok_or(Status::LayoutUnavailable)?)
}

/// The file system has the size and the times already.
pub(super) fn commit(c: &mut Compound<'_, '_>, args: &LayoutCommitArgs<'_>) -> Result {
    cluster(c, args.layout_type)?;
    note_written(c)?;
    c.put(&None::<u64>);
    Ok(())
}

fn note_written(c: &mut Compound<'_, '_>) -> Result {
    let file = regular(c.progress.current)?;
    let files = c.caller.on(&file)?;
    files.note_written_elsewhere(files.file_id(&file)?);
    Ok(())
}

/// A layout that is gone already counts as returned, since Linux sends its CLOSE behind this.
pub(super) fn give_back(c: &mut Compound<'_, '_>, args: &LayoutReturnArgs<'_>) -> Result {
    cluster(c, args.layout_type)?;
    let (client, mut left) = (c.client()?.clone(), None);
    match args.returned {
        Returned::File { offset, length, stateid, .. } => {
            let (file, key) = (c.file()?, resolve(stateid, c.progress.current)?.other);
            if args.mode != IoMode::Read {
                // No LAYOUTCOMMIT follows writes that were stable at once.
                note_written(c)?;
            }
            let layouts = &mut client.holdings().layouts;
            if layouts.is_on(&key, &file) {
                left = layouts.give_back(&key, args.mode, (offset, length) == (0, WHOLE_FILE));
            }
        }
        Returned::FileSystem => {
            let fsid = c.target()?.fsid();
            client.holdings().layouts.forget_where(|handle| handle.fsid() == fsid);
        }
        Returned::All => client.holdings().layouts.forget_where(|_| true),
    }
    c.put(&left);
    Ok(())
}

pub(super) fn device_info(c: &mut Compound<'_, '_>, args: &DeviceInfoArgs) -> Result {
    let (view, device) = (cluster(c, args.layout_type)?, Device::with_id(args.device));
    let striping = view.striping_of(device.generation).ok_or(Status::NoEnt)?;
    let servers =
        striping.servers.iter().filter(|(id, _)| device.member.is_none_or(|it| it == *id));
    let client = c.caller.request.peer.address.ip().to_canonical();
    // Linux would use RDMA in the clear, and make its Kerberos context at the leader's port.
    let takes_rdma = c.caller.request.protection == Protection::default();
    let usable = |rails: &[Rail]| -> Vec<_> {
        rails.iter().copied().filter(|rail| takes_rdma || !rail.is_rdma).collect()
    };
    let servers: Vec<_> = servers.map(|(_, rails)| rails_for(client, &usable(rails))).collect();
    if servers.is_empty() || servers.iter().any(Vec::is_empty) {
        return fail(Status::NoEnt);
    }
    let body = describe(&servers);
    let needed = body.len() as u32 + 8;
    if (1..needed).contains(&args.max_bytes) {
        c.put(&needed);
        return fail(Status::TooSmall);
    }
    // Without both notices, Linux forgets the device and its sessions at each last close.
    let notices = args.notices.intersection(NOTICES);
    if notices.has(device_notice::DELETE) {
        c.client()?.holdings().layouts.note_device(device);
    }
    let body = if args.max_bytes == 0 { &[] } else { &body[..] };
    c.put(&DeviceInfoResult { layout_type: FILES_LAYOUT, body, notices });
    Ok(())
}

/// An `nfsv4_1_file_layout_ds_addr4`, with one stripe for each server (§13.2.1).
fn describe(servers: &[Vec<Rail>]) -> Vec<u8> {
    let mut body = Vec::new();
    let (mut encoder, count) = (Encoder::new(&mut body), servers.len() as u32);
    encoder.u32(count);
    (0..count).for_each(|stripe| _ = encoder.u32(stripe));
    encoder.u32(count);
    for rails in servers {
        encoder.u32(rails.len() as u32);
        for rail in rails {
            let address = DataAddress { socket: rail.address, is_rdma: rail.is_rdma };
            encoder.put(&NetAddress {
                netid: address.netid(),
                address: address.universal().as_bytes(),
            });
        }
    }
    body
}

/// Linux keeps to the transport and family of the first rail that connects. So RDMA comes first,
/// and then the addresses that are most like the client's own.
fn rails_for(client: IpAddr, rails: &[Rail]) -> Vec<Rail> {
    let bits = |address: IpAddr| match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    };
    let mut rails = rails.to_vec();
    rails.retain(|rail| client.is_loopback() || !rail.address.ip().is_loopback());
    rails.sort_by_key(|rail| (!rail.is_rdma, bits(rail.address.ip()) ^ bits(client)));
    let mut counts = [0; 2];
    rails.retain(|rail| {
        counts[usize::from(rail.is_rdma)] += 1;
        counts[usize::from(rail.is_rdma)] <= MAX_RAILS
    });
    rails
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_come_rdma_first_and_nearest_first() {
        let rail = |address: &str, is_rdma| Rail { address: address.parse().unwrap(), is_rdma };
        let [loopback, far, near, by_rdma, v6] = [
            rail("127.0.0.1:2050", false),
            rail("192.0.2.2:2050", false),
            rail("10.9.1.2:2050", false),
            rail("192.0.2.2:20050", true),
            rail("[2001:db8::2]:2050", false),
        ];
        let all = [v6, loopback, far, near, by_rdma];
        assert_eq!(rails_for([10, 9, 1, 7].into(), &all), [by_rdma, near, far, v6]);
        assert_eq!(rails_for([127, 0, 0, 1].into(), &all)[..2], [by_rdma, loopback]);
        assert_eq!(rails_for([10, 9, 1, 7].into(), &[near; 40]).len(), MAX_RAILS);
    }
}
