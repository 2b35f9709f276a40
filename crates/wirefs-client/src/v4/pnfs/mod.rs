//! Following pNFS files layouts (RFC 8881 §12, §13).
//!
//! The metadata server can do any I/O itself, so nothing here fails a call. Whatever goes wrong
//! with a layout or a data server, the caller is told to turn to the metadata server.

mod callback;
mod data_server;
mod devices;
mod layouts;
mod pattern;
mod segment;
mod striping;

pub(crate) use layouts::{Committer, Layouts};
pub(crate) use striping::{Striping, Target};
