//! Why an operation failed, in words that help on the first day with an adapter.

use std::ffi::c_uint;
use std::fmt;

use crate::ffi;

/// A completion with an error. Its queue pair is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub(crate) status: c_uint,
    pub(crate) name: &'static str,
    pub(crate) vendor_code: u32,
}

impl Failure {
    /// Whether the work was merely discarded, because the connection had ended.
    pub fn is_flush(&self) -> bool {
        self.status == ffi::IBV_WC_WR_FLUSH_ERR
    }

    fn remedy(&self) -> &'static str {
        match self.status {
            ffi::IBV_WC_WR_FLUSH_ERR => "the connection had already ended",
            ffi::IBV_WC_RETRY_EXC_ERR => {
                "the peer is down or packets are lost: check the link, the MTU at both ends and \
                 in between, and on RoCE the traffic class and flow control"
            }
            ffi::IBV_WC_RNR_RETRY_EXC_ERR => {
                "the peer had no receive for a message that it was owed"
            }
            ffi::IBV_WC_REM_ACCESS_ERR => {
                "the peer withdrew its memory, as Linux does when a call is interrupted"
            }
            ffi::IBV_WC_LOC_LEN_ERR | ffi::IBV_WC_REM_INV_REQ_ERR => {
                "the two ends disagree on the size of a message or the number of RDMA Reads"
            }
            _ => "run `wirefs selftest` between the two hosts, and report what it prints",
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, name, vendor_code } = self;
        let remedy = self.remedy();
        write!(formatter, "{name} (status {status}, vendor code {vendor_code:#x}); {remedy}")
    }
}
