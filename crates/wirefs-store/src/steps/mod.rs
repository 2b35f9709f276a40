//! The steps that calls share, in the order in which a call takes them.

pub(crate) mod mutation;
pub(crate) mod opening;
pub(crate) mod permission;
pub(crate) mod rights;
