//! The client library and the commands built on it, against a server in this process.

mod commands;
mod faults;
mod library;
mod relay;
mod simulation;
mod site;
