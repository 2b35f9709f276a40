//! XDR, RPC, RPC-over-RDMA, MOUNT and NFS messages for wirefs.

pub mod mount;
pub mod nfs3;
pub mod nfs4;
pub mod rdma;
