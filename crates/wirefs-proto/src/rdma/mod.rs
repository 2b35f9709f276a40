//! RPC-over-RDMA version 1 (RFC 8166, 8797).
