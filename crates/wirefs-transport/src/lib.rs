//! RPC over TCP and RDMA for wirefs.

pub mod rdma;
