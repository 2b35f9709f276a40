//! Structures and constants of `infiniband/verbs.h` and `rdma/rdma_cma.h`, under their C names.
//!
//! A field whose name starts with `_` only fills space. A structure that ends in `..` is a prefix
//! of one that the library allocates. `layout.rs` checks the rest against the headers.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::sockaddr_storage;

macro_rules! structures {
    ($(struct $name:ident {
        $($field:ident $(as $path:literal)?: $kind:ty,)* $(.. $($prefix:literal)?)?
    })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $kind,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub const STRUCTURES: &[super::layout::Structure] = &[$(super::layout::Structure {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            is_prefix: !concat!($(".." $(, $prefix)?)?).is_empty(),
            fields: &[$((
                [$($path,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$kind>(),
            ),)*],
        },)*];
    };
}

macro_rules! constants {
    ($($name:ident: $kind:ty = $value:expr;)*) => {
        $(pub const $name: $kind = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64),)*];
    };
}

pub type Post<Q, T> = Option<unsafe extern "C" fn(*mut Q, *mut T, *mut *mut T) -> c_int>;

structures! {
    struct ibv_device {
        _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64], ..
    }
    struct ibv_context {
        device: *mut ibv_device,
        _before_windows: [usize; 7],
        alloc_mw as "ops.alloc_mw":
            Option<unsafe extern "C" fn(*mut ibv_pd, c_uint) -> *mut ibv_mw>,
        _bind: usize,
        dealloc_mw as "ops.dealloc_mw": Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _before_poll: usize,
        poll_cq as "ops.poll_cq":
            Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq":
            Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_shared: [usize; 7],
        post_srq_recv as "ops.post_srq_recv": Post<ibv_srq, ibv_recv_wr>,
        _before_post: [usize; 4],
        post_send as "ops.post_send": Post<ibv_qp, ibv_send_wr>,
        post_recv as "ops.post_recv": Post<ibv_qp, ibv_recv_wr>,
        _after_post: [usize; 5],
        cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int, ..
    }
    struct ibv_device_attr {
        fw_ver: [c_char; 64], _guids: [u64; 2], max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32,
        max_qp: c_int, max_qp_wr: c_int, device_cap_flags: c_uint, _scatter: [c_int; 3],
        max_cqe: c_int, max_mr: c_int,
        max_pd: c_int, max_qp_rd_atom: c_int, _others: [c_int; 2], max_qp_init_rd_atom: c_int,
        _more: [c_int; 13], max_srq: c_int, max_srq_wr: c_int, _rest: [c_int; 2],
    }
    struct ibv_port_attr { _link: [u32; 5], max_msg_sz: u32, _rest: [u32; 7], }
    struct ibv_pd { context: *mut ibv_context, .. }
    struct ibv_mr { _owner: [usize; 4], handle: u32, lkey: u32, rkey: u32, }
    struct ibv_mw { context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32, .. }
    struct ibv_async_event { _element: usize, event_type: c_uint, }
    struct ibv_comp_channel { context: *mut ibv_context, fd: c_int, .. }
    struct ibv_srq { context: *mut ibv_context, .. }
    struct ibv_srq_init_attr {
        srq_context: *mut c_void, max_wr as "attr.max_wr": u32, max_sge as "attr.max_sge": u32,
        _limit: u32,
    }
    struct ibv_cq { context: *mut ibv_context, .. }
    struct ibv_qp { context: *mut ibv_context, _queues: [usize; 5], handle: u32, qp_num: u32, .. }
    struct ibv_wc {
        wr_id: u64, status: c_uint, opcode: c_uint, vendor_err: u32, byte_len: u32,
        _immediate: u32, qp_num: u32, _rest: [u32; 4],
    }
    struct ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: c_uint, sq_sig_all: c_int,
    }
    struct ibv_qp_attr {
        qp_state: c_uint, _numbers: [u32; 8], cap: ibv_qp_cap, _destination: [u64; 2],
        _route: [u8; 6], traffic_class as "ah_attr.grh.traffic_class": u8, _local: [u8; 6],
        is_global as "ah_attr.is_global": u8, _alternate: [u8; 40],
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, _rest: [u8; 11],
    }
    struct ibv_sge { addr: u64, length: u32, lkey: u32, }
    struct ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int,
        opcode: c_uint, send_flags: c_uint, invalidate_rkey: u32,
        remote_addr as "wr.rdma.remote_addr": u64, rkey as "wr.rdma.rkey": u32, _others: [u32; 7],
        window as "bind_mw.mw": *mut ibv_mw, window_key as "bind_mw.rkey": u32,
        window_region as "bind_mw.bind_info.mr": *mut ibv_mr,
        window_address as "bind_mw.bind_info.addr": u64,
        window_length as "bind_mw.bind_info.length": u64,
        window_flags as "bind_mw.bind_info.mw_access_flags": c_uint,
    }
    struct ibv_recv_wr {
        wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int,
    }
    struct rdma_event_channel { fd: c_int, .. }
    struct rdma_cm_id {
        verbs: *mut ibv_context, channel: *mut rdma_event_channel, context: *mut c_void,
        qp: *mut ibv_qp,
        source as "route.addr.src_storage": sockaddr_storage,
        destination as "route.addr.dst_storage": sockaddr_storage,
        _path: [u64; 7], ps: c_uint, port_num: u8, ..
    }
    struct rdma_conn_param {
        private_data: *const c_void, private_data_len: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8,
        qp_num: u32,
    }
    struct rdma_cm_event {
        id: *mut rdma_cm_id, listen_id: *mut rdma_cm_id, event: c_uint, status: c_int,
        conn as "param.conn": rdma_conn_param, ..
    }
}

constants! {
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
    IBV_ACCESS_REMOTE_WRITE: c_uint = 2;
    IBV_ACCESS_REMOTE_READ: c_uint = 4;
    IBV_ACCESS_MW_BIND: c_uint = 16;
    IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;
    IBV_QPT_RC: c_uint = 2;
    IBV_QPS_RTR: c_uint = 2;
    IBV_QPS_RTS: c_uint = 3;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_WR_RDMA_WRITE: c_uint = 0;
    IBV_WR_SEND: c_uint = 2;
    IBV_WR_RDMA_READ: c_uint = 4;
    IBV_WR_LOCAL_INV: c_uint = 7;
    IBV_WR_BIND_MW: c_uint = 8;
    IBV_WR_SEND_WITH_INV: c_uint = 9;
    IBV_DEVICE_MEM_MGT_EXTENSIONS: c_uint = 1 << 21;
    IBV_DEVICE_MEM_WINDOW_TYPE_2B: c_uint = 1 << 24;
    IBV_MW_TYPE_2: c_uint = 2;
    IBV_SEND_SIGNALED: c_uint = 2;
    IBV_SEND_INLINE: c_uint = 8;
    IBV_WC_SUCCESS: c_uint = 0;
    IBV_WC_LOC_LEN_ERR: c_uint = 1;
    IBV_WC_WR_FLUSH_ERR: c_uint = 5;
    IBV_WC_REM_INV_REQ_ERR: c_uint = 9;
    IBV_WC_REM_ACCESS_ERR: c_uint = 10;
    IBV_WC_RETRY_EXC_ERR: c_uint = 12;
    IBV_WC_RNR_RETRY_EXC_ERR: c_uint = 13;
    IBV_EVENT_QP_ACCESS_ERR: c_uint = 3;
    IBV_EVENT_COMM_EST: c_uint = 4;
    IBV_EVENT_DEVICE_FATAL: c_uint = 8;
    IBV_EVENT_PORT_ACTIVE: c_uint = 9;
    IBV_EVENT_PORT_ERR: c_uint = 10;
    RDMA_PS_TCP: c_uint = 0x106;
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_OPTION_ID_AFONLY: c_int = 2;
    RDMA_CM_EVENT_ADDR_RESOLVED: c_uint = 0;
    RDMA_CM_EVENT_ADDR_ERROR: c_uint = 1;
    RDMA_CM_EVENT_ROUTE_RESOLVED: c_uint = 2;
    RDMA_CM_EVENT_ROUTE_ERROR: c_uint = 3;
    RDMA_CM_EVENT_CONNECT_REQUEST: c_uint = 4;
    RDMA_CM_EVENT_CONNECT_ERROR: c_uint = 6;
    RDMA_CM_EVENT_UNREACHABLE: c_uint = 7;
    RDMA_CM_EVENT_REJECTED: c_uint = 8;
    RDMA_CM_EVENT_ESTABLISHED: c_uint = 9;
    RDMA_CM_EVENT_DISCONNECTED: c_uint = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: c_uint = 11;
    RDMA_CM_EVENT_ADDR_CHANGE: c_uint = 14;
}
