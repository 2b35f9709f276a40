"""Writes through a mount and logs what was acknowledged; later checks a folder against the log.

Usage: ledger.py write MOUNT LOG      runs until SIGTERM
       ledger.py check FOLDER LOG
"""

import hashlib
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

SIZES = [1, 4096, 70_001, 1_500_000]
# How each way opens its files. "commit" then calls fsync; "name" writes nothing and makes names.
WAYS = {"commit": 0, "sync": os.O_SYNC, "direct": os.O_DIRECT | os.O_DSYNC, "name": 0}


def contents(way: str, number: int) -> bytes:
    size = 0 if way == "name" else SIZES[number % len(SIZES)]
    return hashlib.shake_128(f"{way}{number}".encode()).digest(size)


def make(folder: Path, way: str, number: int) -> None:
    path = folder / str(number)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | WAYS[way], 0o644)
    data = contents(way, number)
    assert os.write(descriptor, data) == len(data)
    if way == "commit":
        os.fsync(descriptor)
    os.close(descriptor)
    if way != "name":
        return
    # A call that the server made just before it died is sent again, and then finds its work done.
    with suppress(FileExistsError):
        os.mkdir(f"{path}.folder")
    with suppress(FileExistsError):
        os.symlink("target", f"{path}.symlink")
    with suppress(FileExistsError):
        os.link(path, f"{path}.link")
    with suppress(FileNotFoundError):
        os.rename(path, f"{path}.folder/moved")


def is_intact(folder: Path, way: str, number: int) -> bool:
    path = folder / str(number)
    try:
        if way != "name":
            return path.read_bytes() == contents(way, number)
        return (
            not path.exists()
            and os.readlink(f"{path}.symlink") == "target"
            and os.path.samefile(f"{path}.link", f"{path}.folder/moved")
        )
    except FileNotFoundError:
        return False


def write(mount: Path, log: Path) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    lines = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def keep_writing(way: str) -> None:
        (mount / way).mkdir()
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            make(mount / way, way, number)
            os.write(lines, f"{way} {number}\n".encode())
            os.fsync(lines)

    with ThreadPoolExecutor(len(WAYS)) as pool:
        list(pool.map(keep_writing, WAYS))


def check(folder: Path, log: Path) -> None:
    entries = [line.split() for line in log.read_text().splitlines()]
    lost = [entry for entry in entries if not is_intact(folder / entry[0], entry[0], int(entry[1]))]
    print(f"{len(lost)} of {len(entries)} acknowledged changes were lost", *lost[:3])
    if lost or {way for way, _ in entries} != set(WAYS):
        sys.exit(1)


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
