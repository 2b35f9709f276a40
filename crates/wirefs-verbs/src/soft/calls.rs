//! The C functions of both libraries, over the fabric in software. Their structures are leaked.

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::{ptr, slice};

use rustix::net::SocketAddrAny;

use super::fabric::{Area, Channel, CompletionQueue, Endpoint, Pair, fabric};
use super::profiles::Profile;
use super::work::Work;
use crate::ffi::*;

static API: OnceLock<Api> = OnceLock::new();

pub(crate) fn installed_api() -> Option<&'static Api> {
    API.get()
}

/// A function of the libraries, whose callers keep to its manual page.
macro_rules! c {
    (|| -> $result:ty { $($body:tt)* }) => { c!(() $result { $($body)* }) };
    (|$($name:tt: $kind:ty),+| { $($body:tt)* }) => { c!(($($name: $kind),+) () { $($body)* }) };
    (|$($name:tt: $kind:ty),+| -> $result:ty { $($body:tt)* }) => {
        c!(($($name: $kind),+) $result { $($body)* })
    };
    (($($name:tt: $kind:ty),*) $result:ty { $($body:tt)* }) => {{
        #[allow(unused_unsafe, clippy::unused_unit)]
        unsafe extern "C" fn function($($name: $kind),*) -> $result {
            // SAFETY: each pointer is to a whole structure, and this module made the objects.
            unsafe { $($body)* }
        }
        function
    }};
}

fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

fn at<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// # Safety
/// `address` must be whole for its family, which is IPv4 or IPv6.
unsafe fn address_of(address: *const libc::sockaddr) -> SocketAddr {
    // SAFETY: the caller answers for that.
    let any = unsafe {
        let is_ipv4 = c_int::from((*address).sa_family) == libc::AF_INET;
        SocketAddrAny::read(address.cast(), if is_ipv4 { 16 } else { 28 })
    };
    any.try_into().expect("it is an IP address")
}

fn storage_of(address: SocketAddr) -> libc::sockaddr_storage {
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which is longer than any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        let target = ptr::from_mut(&mut storage).cast::<u8>();
        ptr::copy(any.as_ptr().cast(), target, any.addr_len() as usize);
        storage
    }
}

/// # Safety
/// The terms must be whole.
unsafe fn private_data<'a>(terms: *mut rdma_conn_param) -> &'a [u8] {
    // SAFETY: the caller answers for that.
    unsafe { slice::from_raw_parts((*terms).private_data.cast(), (*terms).private_data_len.into()) }
}

/// # Safety
/// It must be a list of requests that have one scatter entry each.
unsafe fn receives(first: *mut ibv_recv_wr) -> impl Iterator<Item = (u64, ibv_sge)> {
    // SAFETY: the caller answers for that.
    let (next, read) = (|at: *mut ibv_recv_wr| unsafe { at.as_ref() }, |at: *mut _| unsafe { *at });
    std::iter::successors(next(first), move |it| next(it.next))
        .map(move |it| (it.wr_id, read(it.sg_list)))
}

pub(super) fn new_context(profile: Profile) -> usize {
    let mut device = ibv_device { transport_type: profile.is_iwarp.into(), ..Default::default() };
    device.name.iter_mut().zip(profile.name.bytes()).for_each(|(to, from)| *to = from as _);
    let mut context = ibv_context { device: leak(device), ..Default::default() };
    context.poll_cq = Some(c!(|queue: *mut ibv_cq, most: c_int, room: *mut ibv_wc| -> c_int {
        let (mut fabric, queue) = (fabric(), queue.addr());
        let own = fabric.queues.entry(queue).or_default();
        if own.completions.is_empty() {
            std::mem::take(&mut own.reading).into_iter().for_each(|id| fabric.answer_reads(id));
        }
        let completions = &mut fabric.queues.entry(queue).or_default().completions;
        let count = completions.len().min(most as usize);
        completions.drain(..count).enumerate().for_each(|(index, it)| room.add(index).write(it));
        count as c_int
    }));
    context.req_notify_cq = Some(c!(|queue: *mut ibv_cq, _: c_int| -> c_int {
        fabric().queues.entry(queue.addr()).or_default().is_armed = true;
        0
    }));
    context.post_recv =
        Some(c!(|pair: *mut ibv_qp, first: *mut ibv_recv_wr, _: *mut *mut ibv_recv_wr| -> c_int {
            let mut fabric = fabric();
            let pair = fabric.pairs.entry((*pair)._queues[0]).or_default();
            pair.receives.extend(receives(first));
            if pair.receives.len() > pair.limits.max_recv_wr as usize { libc::ENOMEM } else { 0 }
        }));
    context.post_srq_recv = Some(c!(|queue: *mut ibv_srq,
                                     first: *mut ibv_recv_wr,
                                     _: *mut *mut ibv_recv_wr|
     -> c_int {
        let mut fabric = fabric();
        fabric.shared_receives.entry(queue.addr()).or_default().extend(receives(first));
        let blocked = fabric.pairs.iter().filter(|(_, pair)| !pair.blocked.is_empty());
        let blocked: Vec<_> = blocked.map(|(id, _)| *id).collect();
        blocked.into_iter().for_each(|id| fabric.advance(id));
        0
    }));
    context.post_send = Some(c!(|pair: *mut ibv_qp,
                                 first: *mut ibv_send_wr,
                                 _: *mut *mut ibv_send_wr|
     -> c_int {
        let mut fabric = fabric();
        let requests = std::iter::successors(first.as_ref(), |it| it.next.as_ref());
        let mut statuses = requests.map(|it| {
            fabric.post(
                (*pair)._queues[0],
                Work {
                    id: it.wr_id,
                    opcode: it.opcode,
                    flags: it.send_flags,
                    local: if it.num_sge > 0 { *it.sg_list } else { ibv_sge::default() },
                    remote_address: it.remote_addr,
                    remote_key: it.rkey,
                    invalidated_key: it.invalidate_rkey,
                    window: it.window.as_ref().map_or(0, |window| window.rkey),
                    binding: (it.window_key, it.window_address, it.window_length, it.window_flags),
                },
            )
        });
        statuses.find(|&status| status != 0).unwrap_or(0)
    }));
    context.alloc_mw = Some(c!(|pd: *mut ibv_pd, _: c_uint| -> *mut ibv_mw {
        leak(ibv_mw { context: (*pd).context, pd, rkey: fabric().new_number() << 8 })
    }));
    context.dealloc_mw = Some(c!(|window: *mut ibv_mw| -> c_int {
        fabric().areas.retain(|key, _| key >> 8 != (*window).rkey >> 8);
        0
    }));
    leak(context).expose_provenance()
}

pub(super) fn install() {
    API.get_or_init(table);
}

#[allow(clippy::too_many_lines)]
fn table() -> Api {
    Api {
        ibv_query_device: c!(|context: *mut ibv_context, limits: *mut ibv_device_attr| -> c_int {
            let fabric = fabric();
            let profile = fabric.devices[fabric.device_of(context.addr())].profile;
            let windows = if profile.has_windows { IBV_DEVICE_MEM_WINDOW_TYPE_2B } else { 0 };
            *limits = ibv_device_attr {
                vendor_id: profile.vendor,
                device_cap_flags: IBV_DEVICE_MEM_MGT_EXTENSIONS | windows,
                max_mr_size: u64::MAX,
                max_cqe: 1 << 20,
                max_qp_wr: profile.queue_depth.into(),
                max_qp_rd_atom: profile.read_depth.into(),
                max_qp_init_rd_atom: profile.read_depth.into(),
                max_srq: profile.has_shared_receives.into(),
                max_srq_wr: profile.queue_depth.into(),
                ..Default::default()
            };
            0
        }),
        ibv_query_port: c!(|_: *mut ibv_context, _: u8, port: *mut ibv_port_attr| -> c_int {
            (*port).max_msg_sz = 1 << 30;
            0
        }),
        ibv_alloc_pd: c!(|context: *mut ibv_context| -> *mut ibv_pd { leak(ibv_pd { context }) }),
        ibv_dealloc_pd: c!(|_: *mut ibv_pd| -> c_int { 0 }),
        ibv_reg_mr_iova2: c!(|pd: *mut ibv_pd,
                              start: *mut libc::c_void,
                              bytes: usize,
                              _: u64,
                              flags: c_uint|
         -> *mut ibv_mr {
            let (mut fabric, start) = (fabric(), start.expose_provenance() as u64);
            let (device, key) = (fabric.device_of((*pd).context.addr()), fabric.new_number() << 8);
            let range = start..start + bytes as u64;
            fabric.areas.insert(key, Area { device, domain: pd.addr(), range, flags, pair: None });
            fabric.note_slow_call(device, "register");
            leak(ibv_mr { lkey: key, rkey: key, ..Default::default() })
        }),
        ibv_dereg_mr: c!(|region: *mut ibv_mr| -> c_int {
            let mut fabric = fabric();
            let Some(Area { device, .. }) = fabric.areas.remove(&(*region).lkey) else {
                return libc::EINVAL;
            };
            fabric.note_slow_call(device, "deregister");
            let cost = fabric.devices[device].profile.deregistration;
            drop(fabric);
            std::thread::sleep(cost);
            0
        }),
        ibv_create_comp_channel: c!(|context: *mut ibv_context| -> *mut ibv_comp_channel {
            let channel = Channel::new();
            let raw = leak(ibv_comp_channel { context, fd: channel.descriptor() });
            fabric().completion_channels.insert(raw.addr(), channel);
            raw
        }),
        ibv_destroy_comp_channel: c!(|raw: *mut ibv_comp_channel| -> c_int {
            fabric().completion_channels.remove(&raw.addr()).map_or(libc::EINVAL, |_| 0)
        }),
        ibv_create_cq: c!(|context: *mut ibv_context,
                           entries: c_int,
                           _: *mut libc::c_void,
                           channel: *mut ibv_comp_channel,
                           _: c_int|
         -> *mut ibv_cq {
            let (raw, channel, capacity) =
                (leak(ibv_cq { context }), channel.addr(), entries as usize);
            let mut fabric = fabric();
            let device = fabric.device_of(context.addr());
            fabric.note_slow_call(device, "make a completion queue");
            fabric
                .queues
                .insert(raw.addr(), CompletionQueue { channel, capacity, ..Default::default() });
            raw
        }),
        ibv_destroy_cq: c!(|raw: *mut ibv_cq| -> c_int {
            fabric().queues.remove(&raw.addr()).map_or(libc::EINVAL, |_| 0)
        }),
        ibv_get_cq_event: c!(|raw: *mut ibv_comp_channel,
                              _: *mut *mut ibv_cq,
                              _: *mut *mut libc::c_void|
         -> c_int {
            let event = fabric().completion_channels.get_mut(&raw.addr()).and_then(Channel::pop);
            event.map_or_else(|| fail(libc::EAGAIN), |()| 0)
        }),
        ibv_ack_cq_events: c!(|_: *mut ibv_cq, _: c_uint| {}),
        ibv_create_srq: c!(|pd: *mut ibv_pd, _: *mut ibv_srq_init_attr| -> *mut ibv_srq {
            let raw = leak(ibv_srq { context: (*pd).context });
            fabric().shared_receives.insert(raw.addr(), Default::default());
            raw
        }),
        ibv_destroy_srq: c!(|raw: *mut ibv_srq| -> c_int {
            fabric().shared_receives.remove(&raw.addr()).map_or(libc::EINVAL, |_| 0)
        }),
        ibv_modify_qp: c!(|_: *mut ibv_qp, _: *mut ibv_qp_attr, _: c_int| -> c_int { 0 }),
        ibv_query_qp: c!(|_: *mut ibv_qp,
                          _: *mut ibv_qp_attr,
                          _: c_int,
                          _: *mut ibv_qp_init_attr|
         -> c_int { libc::EOPNOTSUPP }),
        ibv_get_async_event: c!(|context: *mut ibv_context,
                                 event: *mut ibv_async_event|
         -> c_int {
            let fabric = fabric();
            let reader = fabric.devices[fabric.device_of(context.addr())].event_reader.clone();
            drop(fabric);
            let next = reader.lock().ok().and_then(|reader| reader.recv().ok());
            next.map(|kind| (*event).event_type = kind).map_or_else(|| fail(libc::EIO), |()| 0)
        }),
        ibv_ack_async_event: c!(|_: *mut ibv_async_event| {}),
        ibv_event_type_str: c!(|kind: c_uint| -> *const libc::c_char {
            if kind == IBV_EVENT_PORT_ERR { c"port error" } else { c"port active" }.as_ptr()
        }),
        ibv_wc_status_str: c!(|_: c_uint| -> *const libc::c_char { c"work failed".as_ptr() }),
        rdma_get_devices: c!(|_: *mut c_int| -> *mut *mut ibv_context {
            leak([
                fabric()
                    .devices
                    .first()
                    .map_or(ptr::null_mut(), |it| at::<ibv_context>(it.context)),
                ptr::null_mut(),
            ])
            .cast()
        }),
        rdma_free_devices: c!(|_: *mut *mut ibv_context| {}),
        rdma_create_event_channel: c!(|| -> *mut rdma_event_channel {
            let channel = Channel::new();
            let raw = leak(rdma_event_channel { fd: channel.descriptor() });
            fabric().event_channels.insert(raw.addr(), channel);
            raw
        }),
        rdma_destroy_event_channel: c!(|raw: *mut rdma_event_channel| {
            fabric().event_channels.remove(&raw.addr());
        }),
        rdma_get_cm_event: c!(|raw: *mut rdma_event_channel,
                               out: *mut *mut rdma_cm_event|
         -> c_int {
            let event = fabric().event_channels.get_mut(&raw.addr()).and_then(Channel::pop);
            let Some(event) = event else { return fail(libc::EAGAIN) };
            let data = event.private_data.leak();
            let (private_data, private_data_len) = (data.as_ptr().cast(), data.len() as u8);
            let conn = rdma_conn_param {
                private_data,
                private_data_len,
                initiator_depth: event.read_depth,
                ..Default::default()
            };
            *out = leak(rdma_cm_event {
                id: at(event.id),
                event: event.kind,
                conn,
                ..Default::default()
            });
            0
        }),
        rdma_ack_cm_event: c!(|_: *mut rdma_cm_event| -> c_int { 0 }),
        rdma_create_id: c!(|channel: *mut rdma_event_channel,
                            out: *mut *mut rdma_cm_id,
                            _: *mut libc::c_void,
                            _: c_uint|
         -> c_int {
            *out = leak(rdma_cm_id::default());
            let endpoint = Endpoint { channel: channel.addr(), ..Default::default() };
            fabric().endpoints.insert((*out).expose_provenance(), endpoint);
            0
        }),
        rdma_destroy_id: c!(|id: *mut rdma_cm_id| -> c_int {
            let mut fabric = fabric();
            fabric.disconnect(id.addr());
            fabric.endpoints.remove(&id.addr()).map_or(libc::EINVAL, |_| 0)
        }),
        rdma_migrate_id: c!(|id: *mut rdma_cm_id, channel: *mut rdma_event_channel| -> c_int {
            let (mut fabric, id) = (fabric(), id.addr());
            let old = std::mem::replace(
                &mut fabric.endpoints.entry(id).or_default().channel,
                channel.addr(),
            );
            let unread =
                fabric.event_channels.get_mut(&old).map(|it| it.take_if(|event| event.id == id));
            unread.into_iter().flatten().for_each(|it| fabric.notify(id, it.kind, &[], 0));
            0
        }),
        rdma_set_option: c!(|id: *mut rdma_cm_id,
                             _: c_int,
                             name: c_int,
                             value: *const libc::c_void,
                             _: usize|
         -> c_int {
            let is_set = name == RDMA_OPTION_ID_AFONLY && *value.cast::<c_int>() != 0;
            fabric().endpoints.entry(id.addr()).or_default().has_one_family |= is_set;
            0
        }),
        rdma_bind_addr: c!(|id: *mut rdma_cm_id, address: *const libc::sockaddr| -> c_int {
            let (mut fabric, mut address) = (fabric(), address_of(address));
            if address.port() == 0 {
                address.set_port(fabric.new_number() as u16 | 1 << 15);
            }
            (*id).source = storage_of(address);
            fabric.endpoints.entry(id.addr()).or_default().address = Some(address);
            0
        }),
        rdma_listen: c!(|id: *mut rdma_cm_id, _: c_int| -> c_int {
            fabric().endpoints.entry(id.addr()).or_default().is_listening = true;
            0
        }),
        rdma_resolve_addr: c!(|id: *mut rdma_cm_id,
                               _: *const libc::sockaddr,
                               target: *const libc::sockaddr,
                               _: c_int|
         -> c_int {
            let (mut fabric, target) = (fabric(), address_of(target));
            let device = fabric.device_at(target.ip()).filter(|&it| fabric.devices[it].is_up);
            let Some(device) = device else { return fail(libc::ENETUNREACH) };
            ((*id).verbs, (*id).destination) =
                (at(fabric.devices[device].context), storage_of(target));
            let endpoint = fabric.endpoints.entry(id.addr()).or_default();
            (endpoint.device, endpoint.address) = (device, Some(target));
            fabric.notify(id.addr(), RDMA_CM_EVENT_ADDR_RESOLVED, &[], 0);
            0
        }),
        rdma_resolve_route: c!(|id: *mut rdma_cm_id, _: c_int| -> c_int {
            fabric().notify(id.addr(), RDMA_CM_EVENT_ROUTE_RESOLVED, &[], 0);
            0
        }),
        rdma_create_qp: c!(|id: *mut rdma_cm_id,
                            pd: *mut ibv_pd,
                            asked: *mut ibv_qp_init_attr|
         -> c_int {
            let (mut fabric, limits) = (fabric(), (*asked).cap);
            let (device, number) = (fabric.endpoints[&id.addr()].device, fabric.new_number());
            let profile = fabric.devices[device].profile;
            if limits.max_inline_data > profile.inline_bytes
                || limits.max_send_wr.max(limits.max_recv_wr) > profile.queue_depth.into()
            {
                return fail(libc::EINVAL);
            }
            fabric.note_slow_call(device, "make a queue pair");
            let (completions, shared_receives) = ((*asked).send_cq.addr(), (*asked).srq.addr());
            let pair = Pair {
                number,
                device,
                domain: pd.addr(),
                completions,
                shared_receives,
                limits,
                ..Default::default()
            };
            fabric.pairs.insert(id.addr(), pair);
            (*id).qp = leak(ibv_qp {
                context: (*pd).context,
                _queues: [id.addr(); 5],
                handle: 0,
                qp_num: number,
            });
            0
        }),
        rdma_destroy_qp: c!(|id: *mut rdma_cm_id| {
            let mut fabric = fabric();
            fabric
                .pairs
                .remove(&id.addr())
                .inspect(|pair| fabric.note_slow_call(pair.device, "destroy a queue pair"));
        }),
        rdma_init_qp_attr: c!(|_: *mut rdma_cm_id, _: *mut ibv_qp_attr, _: *mut c_int| -> c_int {
            0
        }),
        rdma_connect: c!(|id: *mut rdma_cm_id, terms: *mut rdma_conn_param| -> c_int {
            let (mut fabric, id) = (fabric(), id.addr());
            let Endpoint { device, address: Some(target), .. } = fabric.endpoints[&id] else {
                return fail(libc::EINVAL);
            };
            let Some(listener) =
                fabric.listener_for(target, fabric.devices[device].profile.is_iwarp)
            else {
                fabric.notify(id, RDMA_CM_EVENT_REJECTED, &[], 0);
                return 0;
            };
            let (verbs, destination) = (at(fabric.devices[device].context), storage_of(target));
            let request =
                leak(rdma_cm_id { verbs, destination, ..Default::default() }).expose_provenance();
            let channel = fabric.endpoints[&listener].channel;
            fabric.endpoints.insert(
                request,
                Endpoint { channel, device, peer: Some(id), ..Default::default() },
            );
            fabric.endpoints.entry(id).or_default().peer = Some(request);
            fabric.notify(
                request,
                RDMA_CM_EVENT_CONNECT_REQUEST,
                private_data(terms),
                (*terms).responder_resources,
            );
            0
        }),
        rdma_accept: c!(|id: *mut rdma_cm_id, terms: *mut rdma_conn_param| -> c_int {
            let (mut fabric, id) = (fabric(), id.addr());
            let Some(peer) = fabric.endpoints[&id].peer else { return fail(libc::ECONNRESET) };
            fabric
                .pairs
                .entry(id)
                .and_modify(|pair| pair.read_depth = (*terms).initiator_depth.into());
            fabric
                .pairs
                .entry(peer)
                .and_modify(|pair| pair.retries_sends = (*terms).rnr_retry_count > 0);
            fabric.notify(peer, RDMA_CM_EVENT_ESTABLISHED, private_data(terms), 0);
            fabric.notify(id, RDMA_CM_EVENT_ESTABLISHED, &[], 0);
            0
        }),
        rdma_reject: c!(|_: *mut rdma_cm_id, _: *const libc::c_void, _: u8| -> c_int { 0 }),
        rdma_notify: c!(|_: *mut rdma_cm_id, _: c_uint| -> c_int { 0 }),
        rdma_disconnect: c!(|id: *mut rdma_cm_id| -> c_int {
            fabric().disconnect(id.addr());
            0
        }),
    }
}
