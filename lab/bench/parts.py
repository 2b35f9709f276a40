"""The comparisons. Within each round the contenders take turns, so that drift hits them alike."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from rig import HERE, NOBODY, Load, Rig, Server, evict, operations_per_second, output_of
from table import Table

MIB = 1 << 20
LOADS = [
    Load("read", MIB, 32),
    Load("randread", 4096, 32),
    Load("randread", 4096, 1),
    Load("write", MIB, 32),
    Load("randwrite", 4096, 32),
]
METADATA_FILES = 4000


def ceiling(rig: Rig, load: Load) -> float:
    result = rig.run_load("ceiling", rig.data_file(), load)
    return float(result["operations"] / result["seconds"])


def libnfs(rig: Rig) -> list[Table]:
    """wirefs and NFS-Ganesha under libnfs, NFSv3, on a cached file"""
    speed = Table("libnfs: operations per second", [("wirefs", "Ganesha")])
    cost = Table("libnfs: the server's CPU, in µs per operation", [("wirefs", "Ganesha")])
    strain = Table("libnfs: its own use of a core, in per cent (near 100, it is the limit)")
    with rig.ganesha() as ganesha, rig.wirefs_server() as wirefs:
        for load in [load for load in LOADS if rig.wants(load)] * rig.rounds:
            speed.add(str(load), "ceiling", ceiling(rig, load))
            for name, server in [("Ganesha", ganesha), ("wirefs", wirefs)]:
                url = server.libnfs_url(rig.data_file())
                before = server.cpu_seconds()
                result = rig.run_load("libnfs-data", url, load)
                used = server.cpu_seconds() - before
                speed.add(str(load), name, result["operations"] / result["seconds"])
                cost.add(str(load), name, 1e6 * used / result["operations"])
                strain.add(str(load), name, 100 * result["cpu_seconds"] / result["seconds"])
    return [speed, cost, strain]


def client(rig: Rig) -> list[Table]:
    """the wirefs client and server, NFSv4.2, against TCP with no protocol"""
    ratios = [("root", "ceiling"), ("user", "ceiling")]
    speed = Table("client: operations per second, both ends as root and as a user", ratios)
    cost = Table("client: CPU, in µs per operation, as root")
    # The ceiling never syncs, and under async neither does our client's rare COMMIT.
    with rig.wirefs_server("async") as root, rig.wirefs_server("async", as_nobody=True) as user:
        for load in [load for load in LOADS if rig.wants(load)] * rig.rounds:
            speed.add(str(load), "ceiling", ceiling(rig, load))
            for name, server, launcher in [("root", root, []), ("user", user, NOBODY)]:
                command = [*launcher, rig.wirefs, "bench", server.url(rig.data_file()), "--json"]
                before = server.cpu_seconds()
                report = output_of([*command, *load.fio_options(), *rig.timed()])
                used = server.cpu_seconds() - before
                speed.add(str(load), name, operations_per_second(report))
                if server is root:
                    job = report["jobs"][0]
                    operations = job["read"]["total_ios"] + job["write"]["total_ios"]
                    cost.add(str(load), "client", (job["cpu_ns_per_op"] or 0) / 1000)
                    cost.add(str(load), "server", 1e6 * used / operations)
    return [speed, cost]


def tls(rig: Rig) -> list[Table]:
    """large reads with TLS, against OpenSSL with the same cipher and no protocol"""
    table = Table("tls: operations per second", [("wirefs", "OpenSSL")])
    load, path = Load("read", MIB, 32), rig.data_file()
    identity = f"{path}.pem"
    request = "req -x509 -newkey ed25519 -noenc -subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=CA:FALSE"
    subprocess.run(["openssl", *request.split(), "-keyout", identity, "-out", identity], check=True)
    flags = [f"--tls-certificate={identity}", f"--tls-key={identity}"]
    with rig.wirefs_server("xprtsec=tls", flags=flags) as server:
        command = [rig.wirefs, "bench", f"{server.url(path)}&xprtsec=tls&tls_ca={identity}"]
        for _ in range(rig.rounds):
            result = rig.run_load("tls-ceiling", path, load)
            table.add(str(load), "OpenSSL", result["operations"] / result["seconds"])
            report = output_of([*command, "--json", *load.fio_options(), *rig.timed()])
            table.add(str(load), "wirefs", operations_per_second(report))
    return [table]


def metrics(rig: Rig) -> list[Table]:
    """what --metrics costs the smallest reads, with a scrape in each turn"""
    table = Table("metrics: the server's CPU, in µs per operation", [("with", "without")])
    load, port = Load("randread", 4096, 32), rig.new_port()
    watched = rig.wirefs_server(flags=[f"--metrics=127.0.0.1:{port}"])
    with rig.wirefs_server() as plain, watched as scraped:
        turns = [("without", plain), ("with", scraped)]
        for name, server in [*turns, *reversed(turns)] * rig.rounds:
            command = [rig.wirefs, "bench", server.url(rig.data_file()), "--json"]
            before = server.cpu_seconds()
            job = output_of([*command, *load.fio_options(), *rig.timed()])["jobs"][0]
            if server is scraped:
                with closing(HTTPConnection("127.0.0.1", port)) as scrape:
                    scrape.request("GET", "/metrics")
                    scrape.getresponse().read()
            used = server.cpu_seconds() - before
            table.add(str(load), name, 1e6 * used / job["read"]["total_ios"])
    return [table]


def names_per_second(
    rig: Rig, server: Server, folders: list[Path], action: str, depth: int
) -> float:
    files = METADATA_FILES // len(folders)
    program = rig.program("libnfs-names")
    gate, opener = os.pipe()
    arguments = [action, str(files), str(depth)]
    commands = [[str(program), server.libnfs_url(path), *arguments] for path in folders]
    clients = [subprocess.Popen(words, stdin=gate, stdout=subprocess.PIPE) for words in commands]
    outputs = [process.stdout for process in clients if process.stdout]
    for output in outputs:
        output.readline()
    os.close(opener)
    os.close(gate)
    reports = [output.read() for output in outputs]
    if any(process.wait() for process in clients):
        raise SystemExit(f"libnfs could not {action} its files")
    return files * len(folders) / max(float(json.loads(text)["seconds"]) for text in reports)


def metadata(rig: Rig) -> list[Table]:
    """create, stat, list and delete, against NFS-Ganesha under libnfs"""
    # Ganesha's VFS back end replies without syncing the folder, as an async export does.
    title = "metadata: files per second (wirefs async is as durable as Ganesha; sync is more so)"
    table = Table(title, [("async", "Ganesha")])
    cost = Table("metadata: the server's CPU, in µs per file", table.ratios)
    with rig.ganesha() as ganesha, rig.wirefs_server("async") as lax, rig.wirefs_server() as strict:
        groups = [(1, 1, "1 client"), (8, 1, "8 clients"), (1, 32, "1 client at depth 32")]
        for clients, depth, label in [g for g in groups if rig.wants(g[2])] * rig.rounds:
            for name, server in [("Ganesha", ganesha), ("async", lax), ("sync", strict)]:
                folders = [Path(tempfile.mkdtemp(dir=rig.export)) for _ in range(clients)]
                os.sync()
                for action in ["create", "stat", "list", "delete"]:
                    before = server.cpu_seconds()
                    rate = names_per_second(rig, server, folders, action, depth)
                    table.add(f"{action}, {label}", name, rate)
                    used = server.cpu_seconds() - before
                    cost.add(f"{action}, {label}", name, 1e6 * used / METADATA_FILES)
    return [table, cost]


def disk(rig: Rig) -> list[Table]:
    """uncached reads and committed writes through wirefs, against fio on the same disk"""
    ratios = [("wirefs", "fio direct"), ("wirefs", "fio buffered")]
    table = Table("disk: operations per second, in one pass or at random for a time", ratios)
    path = rig.data_file()
    loads = [Load("read", MIB, 32), Load("write", MIB, 32), Load("randread", 4096, 64)]
    local = ["fio", "--name=disk", f"--filename={path}", "--ioengine=libaio"]
    for load in [load for load in loads if rig.wants(load)] * rig.rounds:
        options = [*load.fio_options(), "--end_fsync=1", "--output-format=json"]
        options += rig.timed() if load.pattern == "randread" else []
        # A new server each time, since one that has seen a block before reads it into the cache.
        with rig.wirefs_server() as server:
            commands = {
                "fio direct": [*local, "--direct=1"],
                "fio buffered": local,
                "wirefs": [str(rig.wirefs), "bench", server.url(path)],
            }
            for name, command in commands.items():
                evict(path)
                table.add(str(load), name, operations_per_second(output_of([*command, *options])))
    return [table]


def fio(rig: Rig) -> list[Table]:
    """wirefs bench against fio, with one job file on one local file"""
    table = Table("fio: operations per second", [("wirefs bench", "fio")])
    path, job = rig.data_file(), rig.work / "job.fio"
    commands = {"fio": ["fio"], "wirefs bench": [str(rig.wirefs), "bench", str(rig.export)]}
    loads = [(load, "direct") for load in LOADS] + [(Load("read", MIB, 1), "buffered")]
    for load, caching in [pair for pair in loads if rig.wants(f"{pair[0]} {pair[1]}")] * rig.rounds:
        engine = "io_uring" if load.depth > 1 else "psync"
        options = [option.removeprefix("--") for option in [*load.fio_options(), *rig.timed()]]
        lines = ["[job]", f"filename={path}", f"ioengine={engine}", f"{caching}=1", *options]
        # Unless told, fio reads through the cache into an unaligned buffer, which some CPUs punish.
        job.write_text("\n".join([*lines, "invalidate=0", "iomem_align=4096", ""]))
        for name, command in commands.items():
            rig.data_file() if caching == "buffered" else evict(path)
            report = output_of([*command, job, "--output-format=json"])
            table.add(f"{load} {caching}", name, operations_per_second(report))
    return [table]


def in_guest(rig: Rig, script: str, table: Table, rows: list[str]) -> list[Table]:
    """Runs a script of this folder, which prints lines of "figure|ROW|COLUMN|VALUE"."""
    if not rows:
        return []
    limit = 120 + rig.rounds * (60 + 5 * len(rows) * (round(rig.seconds) + 30))
    settings = [f"WIREFS={rig.wirefs}", f"ROUNDS={rig.rounds}", f"RUN={max(1, round(rig.seconds))}"]
    command = ["lab/vm", "--timeout", str(limit), "env", *settings, f"lab/bench/{script}", *rows]
    guest = subprocess.run(
        command, cwd=HERE.parents[1], stdout=subprocess.PIPE, text=True, check=False
    )
    if guest.returncode:
        raise SystemExit(f"{script} failed:\n{guest.stdout}")
    for line in guest.stdout.splitlines():
        if line.startswith("figure|"):
            _, row, column, value = line.split("|")
            table.add(row, column, float(value))
    return [table]


def rdma(rig: Rig) -> list[Table]:
    """in the emulated guest: perftest, the kernel's client on both servers, and our client"""
    title = "rdma (emulated): operations per second; knfsd and wirefs are under the kernel's client"
    ratios = [("wirefs", "knfsd"), ("our client", "perftest"), ("our client", "knfsd")]
    rows = [str(load) for load in LOADS if load.depth == 32 and rig.wants(load)]
    return in_guest(rig, "guest-rdma", Table(title, ratios), rows)


def small_files(rig: Rig) -> list[Table]:
    """in the emulated guest: the kernel's client works on small files, on both servers"""
    table = Table("small-files (emulated): files per second", [("wirefs", "knfsd")])
    rows = [row for row in ["rdma", "tcp"] if rig.wants(row)]
    return in_guest(rig, "guest-small-files", table, rows)


def cluster(rig: Rig) -> list[Table]:
    """in the emulated guest: one file at one server and at three, each behind a slow wire"""
    table = Table("cluster (emulated): MiB/s", [("three servers", "one server")])
    return in_guest(rig, "guest-cluster", table, ["rdma"])


def slow_disk(rig: Rig) -> list[Table]:
    """in the emulated guest: dd from a throttled disk, locally and through a kernel mount"""
    table = Table("slow-disk (emulated): MiB/s", [("knfsd", "local"), ("wirefs", "local")])
    rows = [row for row in ["rdma", "tcp"] if rig.wants(row)]
    return in_guest(rig, "guest-slow-disk", table, rows)


def busy_disk(rig: Rig) -> list[Table]:
    """in the emulated guest: one client's cached reads while another saturates a slow disk"""
    table = Table("busy-disk (emulated): p99 of cached 4 KiB reads, in µs", [("busy", "idle")])
    rows = [row for row in ["read", "write"] if rig.wants(row)]
    return in_guest(rig, "guest-busy-disk", table, rows)


PARTS: dict[str, Callable[[Rig], list[Table]]] = {
    part.__name__.replace("_", "-"): part
    for part in [libnfs, client, tls, metrics, metadata, disk, fio]
    + [rdma, small_files, cluster, slow_disk, busy_disk]
}
