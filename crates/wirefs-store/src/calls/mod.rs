//! The calls on names and attributes, by topic.

pub(crate) mod acls;
pub(crate) mod create;
pub(crate) mod inspect;
pub(crate) mod lease;
pub(crate) mod list;
pub(crate) mod locks;
pub(crate) mod lookup;
pub(crate) mod modify;
pub(crate) mod remove;
pub(crate) mod xattrs;
