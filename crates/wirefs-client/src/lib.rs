//! An async NFS client over RDMA and TCP.
