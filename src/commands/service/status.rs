//! `wirefs status`

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{HumanBytes, HumanDuration};
use wirefs_server::watch::{ClusterStatus, Limit, Status};

use super::counted;
use super::state::State;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print nothing, and exit 0 only if this member leads its cluster
    #[arg(long, conflicts_with = "json")]
    leading: bool,

    #[command(flatten)]
    state: State,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut control = args.state.connect()?;
    if args.leading {
        return Ok(if control.cluster()?.leading { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let status = control.status()?;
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

    summary.extend(status.cluster.as_ref().map(members));

    let exports =
        status.entries.iter().map(|it| [&it.export, &it.client, &it.options].map(String::clone));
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
        table(["EXPORT", "CLIENTS", "OPTIONS"], exports, "No exports"),
        table(
            ["CLIENT", "ADDRESS", "NFS", "OPEN", "LOCKS", "DELEGATED", "NAME"],
            clients,
            "No NFSv4 clients, and no NFSv3 clients with locks",
        ),
        table(["HOLDER", "LOCK", "BYTES", "FILE"], locks, "No locks"),
    ]
    .into_iter()
    .chain((!status.limits.is_empty()).then(|| limit_table(&status.limits)))
    .collect::<Vec<_>>()
    .join("\n\n")
}

fn members(cluster: &ClusterStatus) -> String {
    let rows = cluster.members.iter().map(|member| {
        let own = if member.is_self { " (this one)" } else { "" };
        [
            format!("{}{own}", member.busy.name),
            if member.is_leader { "leader" } else { "standby" }.to_owned(),
            member.standing.clone(),
            format!("{} RDMA, {} TCP", member.rdma_rails.len(), member.tcp_rails.len()),
            member.connections.to_string(),
            HumanBytes(member.read_bytes).to_string(),
            HumanBytes(member.written_bytes).to_string(),
        ]
    });
    let header = ["MEMBER", "ROLE", "DATA", "RAILS", "CONNECTIONS", "READ", "WRITTEN"];
    let role = if cluster.leading { "Leading" } else { "Standing by, and so without clients," };
    format!("\n{role} in term {}\n\n{}", cluster.term, table(header, rows, "No leader yet"))
}

pub(super) fn limit_table(limits: &[Limit]) -> String {
    let rows = limits.iter().map(|limit| {
        let bytes = limit.bytes_per_second.map(|it| HumanBytes(it.get()).to_string());
        let calls = limit.calls_per_second.map(|it| it.to_string());
        [Some(limit.whom.to_string()), bytes, calls].map(|it| it.unwrap_or_else(|| "-".into()))
    });
    table(["LIMITED", "BYTES/S", "CALLS/S"], rows, "No limits")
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
