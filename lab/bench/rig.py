"""The servers and load programs that the comparisons are made of."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
START_LIMIT_SECONDS = 30
LIBRARIES = {"libnfs": ["-lnfs"], "tls": ["-lssl", "-lcrypto"]}


@dataclass(frozen=True)
class Load:
    pattern: str
    block_bytes: int
    depth: int

    def __str__(self) -> str:
        kib = self.block_bytes >> 10
        size = f"{kib >> 10}M" if kib >= 1024 else f"{kib}k"
        return f"{self.pattern} {size} depth {self.depth}"

    def fio_options(self) -> list[str]:
        return [f"--rw={self.pattern}", f"--bs={self.block_bytes}", f"--iodepth={self.depth}"]


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    port: int
    mount_port: int

    def cpu_seconds(self) -> float:
        # clock_getcpuclockid(3) gives this id to a process's CPU clock.
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def libnfs_url(self, path: Path) -> str:
        return f"nfs://127.0.0.1{path}?version=3&nfsport={self.port}&mountport={self.mount_port}"

    def url(self, path: Path) -> str:
        return f"nfs://127.0.0.1:{self.port}{path}?version=4.2&proto=tcp"


def output_of(command: list[Any]) -> Any:
    """Runs a program that prints JSON. What else it says is shown only if it fails."""
    done = subprocess.run(command_line(command), capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return json.loads(done.stdout)


def operations_per_second(fio_report: Any) -> float:
    return float(sum(job[side]["iops"] for job in fio_report["jobs"] for side in ("read", "write")))


def evict(path: Path) -> None:
    """Drops one file from the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Rig:
    work: Path
    wirefs: Path
    rounds: int
    seconds: float
    file_mib: int
    only: list[str]
    next_port: int = 3049

    def __post_init__(self) -> None:
        # Here an ordinary user can run it too.
        self.work.chmod(0o755)
        self.wirefs = Path(shutil.copy(self.wirefs, self.work / "wirefs"))
        self.export = self.work / "export"
        self.export.mkdir()
        self.export.chmod(0o777)

    def wants(self, row: object) -> bool:
        return not self.only or any(part in str(row) for part in self.only)

    def program(self, name: str) -> Path:
        path = self.work / name
        if not path.exists():
            libraries = LIBRARIES.get(name.split("-")[0], [])
            flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
            subprocess.run(["cc", *flags, "-o", path, HERE / f"{name}.c", *libraries], check=True)
        return path

    def data_file(self) -> Path:
        """A file of random bytes, clean and in the page cache."""
        path = self.export / "data"
        if not path.exists():
            with path.open("wb") as file:
                block = os.urandom(1 << 20)
                for _ in range(self.file_mib):
                    file.write(block)
            path.chmod(0o666)
        with path.open("rb") as file:
            os.fsync(file.fileno())
            while file.read(1 << 20):
                pass
        return path

    def run_load(self, name: str, file: object, load: Load) -> Any:
        arguments = [file, load.pattern, load.block_bytes, load.depth, self.seconds]
        return output_of([self.program(name), *arguments])

    def timed(self) -> list[str]:
        return ["--time_based", f"--runtime={round(self.seconds * 1000)}ms"]

    def new_port(self) -> int:
        self.next_port += 1
        return self.next_port

    @contextmanager
    def _serving(self, command: list[Any], port: int, mount_port: int) -> Iterator[Server]:
        log = self.work / f"{port}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command_line(command), stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + START_LIMIT_SECONDS
            while not (is_open(port) and is_open(mount_port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(process, port, mount_port)
        finally:
            process.kill()
            process.wait()

    @contextmanager
    def wirefs_server(
        self, options: str = "sync", as_nobody: bool = False, flags: Sequence[str] = ()
    ) -> Iterator[Server]:
        port = self.new_port()
        state = self.work / f"state-{port}"
        state.mkdir()
        if as_nobody:
            os.chown(state, 65534, 65534)
        command = [*(NOBODY if as_nobody else []), self.wirefs, "serve", self.export]
        command += [f"--port={port}", f"--state={state}", f"-orw,no_root_squash,insecure,{options}"]
        command += ["--no-rdma", "--no-rpcbind", *flags]
        with self._serving(command, port, port) as server:
            yield server

    @contextmanager
    def ganesha(self) -> Iterator[Server]:
        port, mount_port = self.new_port(), self.new_port()
        config = self.work / "ganesha.conf"
        settings = (HERE / "ganesha.conf").read_text()
        for key, value in [("PORT", port), ("MOUNT", mount_port), ("WORK", self.work)]:
            settings = settings.replace(f"@{key}@", str(value))
        config.write_text(settings)
        command = ["ganesha.nfsd", "-F", "-L", "STDERR", "-f", config, "-p", self.work / "pid"]
        Path("/run/rpcbind").mkdir(exist_ok=True)
        with (
            self._serving(["rpcbind", "-f"], 111, 111),
            self._serving(command, port, mount_port) as server,
        ):
            yield server


def command_line(words: list[Any]) -> list[str]:
    return [str(word) for word in words]


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
