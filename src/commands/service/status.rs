//! `wirefs status`

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::HumanDuration;
use wirefs_server::watch::Status;

use super::counted;
use super::state::State;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    state: State,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let status = args.state.connect()?.status()?;
    let text = if args.json { serde_json::to_string_pretty(&status)? } else { render(&status) };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

fn render(status: &Status) -> String {
    let Status { version, pid, load, .. } = status;
    let uptime = HumanDuration(Duration::from_secs(status.uptime_seconds));
    let port = |name, port, open| format!("\n{name} port {port}: {}", counted(open, "connection"));
    let mut summary = format!("wirefs {version}, process {pid}, up {uptime}");
    summary += &port("TCP", status.port, load.tcp_connections);
    summary.extend(status.rdma_port.map(|number| port("RDMA", number, load.rdma_connections)));
    if load.in_grace {
        summary += "\nIn the grace period: new opens and locks wait until absent clients reclaim";
    }

    let exports = status.exports.iter().map(|path| [path.clone()]);
    let clients = status.clients.iter().map(|client| {
        [
            client.id.clone(),
            match client.address {
                Some(address) if client.absent => format!("{address} (silent)"),
                Some(address) => address.to_string(),
                None => "absent".to_owned(),
            },
            client.version.clone(),
            client.opens.to_string(),
            client.locks.len().to_string(),
            client.delegations.to_string(),
            client.name.clone(),
        ]
    });
    let locks = status.clients.iter().flat_map(|client| {
        client.locks.iter().map(|lock| {
            let last = lock.last_byte.map_or("end".to_owned(), |last| last.to_string());
            [
                client.address.map_or(client.id.clone(), |address| address.to_string()),
                if lock.exclusive { "write" } else { "read" }.to_owned(),
                format!("{}-{last}", lock.first_byte),
                lock.file.clone(),
            ]
        })
    });
    [
        summary,
        table(["EXPORT"], exports, "No exports"),
        table(
            ["CLIENT", "ADDRESS", "NFS", "OPEN", "LOCKS", "DELEGATED", "NAME"],
            clients,
            "No NFSv4 clients",
        ),
        table(["HOLDER", "LOCK", "BYTES", "FILE"], locks, "No locks"),
    ]
    .join("\n\n")
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    if_empty: &str,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if table.is_empty() { if_empty.to_owned() } else { table.trim_fmt() }
}
