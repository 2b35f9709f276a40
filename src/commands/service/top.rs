//! `wirefs top`

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use indicatif::HumanBytes;
use wirefs_server::watch::{Activity, Busy};

use super::state::State;

const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";
const REVERSE: &str = "\x1b[7m";
const PLAIN: &str = "\x1b[0m";
/// The width of the columns of figures, together.
const FIGURES_WIDTH: usize = 50;
const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Args {
    /// Seconds between samples
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,

    /// Stop after this many samples [default: at Ctrl-C in a terminal, else 1]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,

    /// Print each sample as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    state: State,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.2..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.2 to 3600")
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut control = args.state.connect()?;
    let mut output = std::io::stdout().lock();
    let is_live = output.is_terminal();
    control.activity()?;
    for _ in 0..args.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        std::thread::sleep(args.interval);
        let activity = control.activity()?;
        if args.json {
            writeln!(output, "{}", serde_json::to_string(&activity)?)?;
        } else if is_live {
            let size = rustix::termios::tcgetwinsize(&output)?;
            let or = |size: u16, usual| if size == 0 { usual } else { usize::from(size) };
            let screen =
                Screen { columns: or(size.ws_col, 80), rows: or(size.ws_row, 24) - 1, is_live };
            let lines = screen.lines(&activity).into_iter();
            let frame: String = lines.map(|line| format!("{CLEAR_LINE}{line}\n")).collect();
            write!(output, "{HOME}{frame}{CLEAR_BELOW}")?;
        } else {
            let screen = Screen { columns: 100, rows: 60, is_live };
            writeln!(output, "{}\n", screen.lines(&activity).join("\n"))?;
        }
        output.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}

struct Screen {
    columns: usize,
    rows: usize,
    is_live: bool,
}

impl Screen {
    fn lines(&self, activity: &Activity) -> Vec<String> {
        let fit = |line: String| line.chars().take(self.columns).collect::<String>();
        let mut lines: Vec<String> = summary(activity).into_iter().map(fit).collect();
        let mut sections = vec![
            ("EXPORT", &activity.exports),
            ("OPERATION", &activity.operations),
            ("CLIENT", &activity.clients),
            ("USER", &activity.users),
            ("FILE", &activity.files),
        ];
        if !activity.members.is_empty() {
            sections.insert(0, ("MEMBER", &activity.members));
        }
        // Each section has a title; the rest of the screen is shared as evenly as they can use it.
        let room = self.rows.saturating_sub(lines.len() + sections.len());
        let fits = |most: &usize| {
            sections.iter().map(|(_, rows)| rows.len().min(*most)).sum::<usize>() <= room
        };
        let most = (0..=room).rev().find(fits).unwrap_or(0);
        for (title, rows) in sections {
            let is_timed = matches!(title, "EXPORT" | "OPERATION");
            let [errors, latency] = if is_timed { ["ERR/s", "LATENCY"] } else { ["", ""] };
            let figures = ["OPS/s", "RD MiB/s", "WR MiB/s", errors, latency].map(String::from);
            let title = fit(self.row(title, &figures));
            lines.push(if self.is_live { format!("{REVERSE}{title}{PLAIN}") } else { title });
            lines.extend(
                rows.iter().take(most).map(|row| fit(self.row(&row.name, &figures_of(row)))),
            );
        }
        lines.truncate(self.rows);
        lines
    }

    /// A long name loses its start, since paths differ at their ends.
    fn row(&self, name: &str, figures: &[String; 5]) -> String {
        let width = self.columns.saturating_sub(FIGURES_WIDTH).clamp(10, 70);
        let name = match name.chars().count().checked_sub(width) {
            Some(excess @ 1..) => format!("…{}", name.chars().skip(excess + 1).collect::<String>()),
            _ => name.to_owned(),
        };
        let each = FIGURES_WIDTH / figures.len();
        figures
            .iter()
            .fold(format!("{name:<width$}"), |row, figure| format!("{row}{figure:>each$}"))
    }
}

fn summary(activity: &Activity) -> Vec<String> {
    let Activity { load, total, queue_share, disk_share, wire_share, .. } = activity;
    let [operations, read, written, ..] = figures_of(total);
    let grace = if load.in_grace { "; in the grace period" } else { "" };
    let (pool, limit) = (HumanBytes(load.pool_bytes), HumanBytes(load.pool_limit_bytes));
    vec![
        format!("wirefs       {operations} ops/s, read {read} MiB/s, write {written} MiB/s{grace}"),
        format!(
            "connections  RDMA {}, TCP {}; credits {}; buffers {pool} of {limit}",
            load.rdma_connections, load.tcp_connections, load.credits
        ),
        format!(
            "NFSv4        clients {}, slots {}, open files {}, locks {}, delegations {}",
            load.clients, load.slots, load.opens, load.locks, load.delegations
        ),
        format!(
            "waiting      in queue {queue_share:.2}, on disk {disk_share:.2}, \
             on the wire {wire_share:.2} s/s; workers {}",
            load.workers
        ),
    ]
}

fn figures_of(row: &Busy) -> [String; 5] {
    let latency = |seconds: f64| match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    };
    [
        format!("{:.0}", row.operations_per_second),
        format!("{:.1}", row.read_bytes_per_second / MIB),
        format!("{:.1}", row.written_bytes_per_second / MIB),
        row.errors_per_second.map(|errors| format!("{errors:.0}")).unwrap_or_default(),
        row.mean_latency_seconds.map(latency).unwrap_or_default(),
    ]
}
