//! What the drivers of real adapters say of themselves, in Linux and in rdma-core's providers.
//!
//! None of these has been run. Where firmware decides a value, it is a usual one.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub name: &'static str,
    pub vendor: u32,
    pub is_iwarp: bool,
    /// A queue pair that asks for more is refused.
    pub inline_bytes: u32,
    pub read_depth: u8,
    pub queue_depth: u16,
    /// All of them set `IBV_DEVICE_MEM_MGT_EXTENSIONS`, whatever this says.
    pub sends_with_invalidate: bool,
    /// Whether such a Send may be inline.
    pub invalidates_inline: bool,
    pub has_windows: bool,
    pub has_shared_receives: bool,
    /// Whether Sends and Writes complete ahead of an earlier RDMA Read.
    pub overtakes_reads: bool,
    pub deregistration: Duration,
}

pub const MLX5: Profile = Profile {
    name: "mlx5",
    vendor: 0x02c9,
    is_iwarp: false,
    inline_bytes: 512,
    read_depth: 16,
    queue_depth: 32_768,
    sends_with_invalidate: true,
    invalidates_inline: true,
    has_windows: true,
    has_shared_receives: true,
    overtakes_reads: false,
    deregistration: Duration::from_micros(100),
};

/// `BNXT_RE_MAX_INLINE_SIZE`, `BNXT_QPLIB_MAX_OUT_RD_ATOM` and `bnxt_re_ibv_to_bnxt_wr_opcd`.
pub const BNXT_RE: Profile = Profile {
    name: "bnxt_re",
    vendor: 0x14e4,
    inline_bytes: 96,
    read_depth: 126,
    sends_with_invalidate: false,
    has_windows: false,
    ..MLX5
};

/// An E810 in iWARP mode: `IRDMA_MAX_INLINE_DATA_SIZE` and `ICRDMA_MAX_IRD_SIZE`.
pub const IRDMA: Profile = Profile {
    name: "irdma",
    vendor: 0x8086,
    is_iwarp: true,
    inline_bytes: 101,
    read_depth: 127,
    queue_depth: 4063,
    has_windows: false,
    has_shared_receives: false,
    ..MLX5
};

/// `T4_MAX_SEND_INLINE` and `c4iw_max_read_depth`.
pub const CXGB4: Profile = Profile {
    name: "cxgb4",
    vendor: 0x1425,
    inline_bytes: 296,
    read_depth: 32,
    has_shared_receives: true,
    ..IRDMA
};

/// `HFI1_MAX_RDMA_ATOMIC`. A deregistration waits for RCU, in `rvt_check_refs`.
pub const HFI1: Profile = Profile {
    name: "hfi1",
    vendor: 0x1175,
    inline_bytes: 0,
    queue_depth: 16_383,
    has_windows: false,
    deregistration: Duration::from_millis(3),
    ..MLX5
};

/// `SIW_MAX_INLINE`, `siw_activate_tx_from_sq`, and the order of completions in `siw_qp_tx.c`.
pub const SIW: Profile = Profile {
    name: "siw",
    vendor: 0x62_6d74,
    inline_bytes: 80,
    read_depth: 128,
    invalidates_inline: false,
    overtakes_reads: true,
    ..CXGB4
};

pub const ALL: [Profile; 6] = [MLX5, BNXT_RE, IRDMA, CXGB4, HFI1, SIW];
