"""Servers that tests start, and folders on them."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from wirefs import NFSFileSystem

WIREFS = os.environ.get("WIREFS", Path(__file__).parents[2] / "target/debug/wirefs")


class Server:
    def __init__(self, top: Path) -> None:
        self.top, self.export = top, top / "export"
        self.export.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.address = f"nfs://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            [WIREFS, "serve", self.export, "--listen=127.0.0.1", f"--port={self.port}", "--no-rdma"]
            + ["--no-rpcbind", "--state", self.top / "state", "-o", "rw,insecure,no_root_squash"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.port)).close()
            time.sleep(0.02)
        raise RuntimeError("the server ended as it started")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def filesystem(self, **options: Any) -> NFSFileSystem:
        fs: NFSFileSystem = fsspec.filesystem("nfs", host="127.0.0.1", port=self.port, **options)
        return fs


class Site:
    """An empty folder: `path` on the server, and `local` on this host."""

    def __init__(self, fs: NFSFileSystem, path: str, local: Path, query: str) -> None:
        self.fs, self.path, self.local, self.query = fs, path, local, query

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def url(self, name: str) -> str:
        return self.fs.unstrip_protocol(self / name) + self.query


@contextlib.contextmanager
def serving() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as top:
        server = Server(Path(top).resolve())
        try:
            yield server
        finally:
            server.kill()
