//! `wirefs limit`

use std::io::Write;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::process::ExitCode;

use clap::ArgGroup;
use ipnet::IpNet;
use wirefs_server::watch::{Limit, Limited};

use super::state::State;
use super::status::limit_table;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("whom").args(["client", "user"]).requires("rate")))]
#[command(group(ArgGroup::new("rate").args(["bytes", "calls", "none"]).multiple(true).requires("whom")))]
pub struct Args {
    /// An address, or a network whose addresses each get the limit
    #[arg(long, value_name = "NETWORK", value_parser = network)]
    client: Option<IpNet>,

    /// A user's number. The limit holds for all clients together
    #[arg(long, value_name = "UID")]
    user: Option<u32>,

    /// File data per second, such as 200M (MiB)
    #[arg(long, value_name = "SIZE", value_parser = size)]
    bytes: Option<NonZeroU64>,

    /// Calls per second
    #[arg(long, value_name = "N")]
    calls: Option<NonZeroU64>,

    /// Lift the limit
    #[arg(long, conflicts_with_all = ["bytes", "calls"])]
    none: bool,

    #[command(flatten)]
    state: State,
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let one = text.parse::<IpAddr>().map(|address| address.to_canonical().into());
    one.or_else(|_| text.parse()).or(Err("expected an address, or a network such as 192.0.2.0/24"))
}

/// Every unit is binary.
fn size(text: &str) -> Result<NonZeroU64, &'static str> {
    let text = text.to_ascii_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit.trim_end_matches("ib"));
    let bytes = digits
        .parse::<u64>()
        .ok()
        .zip(power)
        .and_then(|(n, power)| n.checked_mul(1 << (10 * power)));
    bytes
        .and_then(NonZeroU64::new)
        .ok_or("expected a whole number above 0, and K, M, G or T if you like")
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut control = args.state.connect()?;
    let limits = match args.client.map(Limited::Client).or(args.user.map(Limited::User)) {
        Some(whom) => control.limit(Limit {
            whom,
            bytes_per_second: args.bytes,
            calls_per_second: args.calls,
        })?,
        None => control.status()?.limits,
    };
    writeln!(std::io::stdout(), "{}", limit_table(&limits))?;
    Ok(ExitCode::SUCCESS)
}
