//! The client library and the commands built on it, against a server in this process.

mod cluster;
mod commands;
mod everyday;
mod faults;
mod first_release;
mod handles;
mod library;
mod promises;
mod referrer;
mod relay;
mod simulation;
mod site;
mod striper;
mod striping;
mod sync;
mod wrong_results;
