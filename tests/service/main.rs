//! `wirefs serve` and the subcommands that watch it, as an administrator and a client meet them.

mod cluster;
mod confinement;
mod crowds;
mod session;
mod site;
mod startup;
mod troubles;
mod watching;
mod wire;
