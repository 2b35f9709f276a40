//! Hands each RPC call to its program.
