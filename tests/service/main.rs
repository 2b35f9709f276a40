//! `wirefs serve` and the subcommands that watch it, as an administrator and a client meet them.

mod cluster;
mod confinement;
mod crowds;
mod habits;
mod kerberos;
mod relay;
mod session;
mod site;
mod startup;
mod tls;
mod troubles;
mod watching;
mod wire;
