//! Queued disk I/O.
