//! The calls on a [`Context`](crate::Context), by topic.

pub(crate) mod create;
pub(crate) mod inspect;
pub(crate) mod list;
pub(crate) mod locks;
pub(crate) mod lookup;
mod modify;
pub(crate) mod ranges;
pub(crate) mod read;
pub(crate) mod remove;
pub(crate) mod sorted;
pub(crate) mod write;
pub(crate) mod xattrs;
