//! Watching a running server: counters, Prometheus metrics and the control socket.

mod meter;

pub(crate) use meter::{ExportSlot, Meter, Operation, Record, Watch};
