//! Encoded COMPOUNDs against real folders, from hosts at any address, on a clock that tests move.

mod delegations;
mod files;
mod limits;
mod locks;
mod namespace;
mod recovery;
mod sessions;
mod site;
