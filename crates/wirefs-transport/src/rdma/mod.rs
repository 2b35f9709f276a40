//! RPC over RDMA.
