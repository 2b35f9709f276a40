//! XDR, RPC, RPC-over-RDMA, MOUNT and NFS messages, with no I/O.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

#![forbid(unsafe_code)]

pub mod gss;
pub mod mount;
pub mod nfs3;
pub mod nfs4;
pub mod nfsacl;
pub mod nlm;
pub mod rdma;
pub mod rpc;
pub mod xdr;
