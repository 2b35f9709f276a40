"""Runs one seeded sequence against each of two servers, and compares what came of it.

    sequence.py VERSION KERNEL_EXPORT WIREFS_EXPORT SEED...

lab/long/beside-the-kernel makes the mounts and links that this uses.
"""

import errno
import fcntl
import multiprocessing
import os
import random
import signal
import stat
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

STEPS = 120
NAMES = ["a", "b", "c", "d", "e", "f"]
USERS = [0, 1000, 1000, 1000, 1000, 1001]
FILE_MODES = [0o666, 0o666, 0o664, 0o644, 0o600, 0o444, 0o2666, 0o6777]
FOLDER_MODES = [0o777, 0o777, 0o777, 0o755, 0o1777, 0o2777, 0o700]
SET_ID = stat.S_ISUID | stat.S_ISGID
KERNEL_CLIENTS = [1, 2]
# Any later time was taken from the clock.
LAST_SET_TIME = 1_000_000_000
# Longer than a clock tick, and than a recall that only inotify can start.
LOCAL_CHANGE_SECONDS = 0.25


def describe(path: str) -> str:
    status = os.lstat(path)
    text = f"{stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid} x{status.st_nlink}"
    if stat.S_ISREG(status.st_mode):
        text += f" {status.st_size} bytes"
    return text + (f" at {status.st_mtime_ns}" if status.st_mtime <= LAST_SET_TIME else "")


def checksum(path: str) -> str:
    return f"crc {zlib.crc32(Path(path).read_bytes()):08x}"


def may(path: str, access: int) -> bool:
    return os.access(path, access, effective_ids=True)


def walk(root: str) -> list[tuple[str, bool]]:
    """Each relative path, and whether it is a folder."""
    found = []
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = f"{folder}/{name}"
            found.append((path[len(root) + 1 :], name in folders and not os.path.islink(path)))
    return sorted(found)


class Run:
    """One server's run. No choice depends on which server it is."""

    def __init__(self, version: str, seed: int, export: str, clients: list[int]) -> None:
        self.dice, self.version = random.Random(seed), version
        self.export, self.clients = export, clients
        self.disk = f"{export}/{version}-{seed}"
        self.mounts = [f"/run/lab/client{client}/{version}-{seed}" for client in clients]
        self.troubles: list[subprocess.Popen[bytes]] = []
        self.log: list[str] = []
        self.tree: list[tuple[str, bool]] = []

    def run(self) -> list[str]:
        os.umask(0)
        os.mkdir(self.disk)
        time.sleep(LOCAL_CHANGE_SECONDS)
        # The first client keeps a file open and locked, with data buffered, through everything.
        kept = os.open(f"{self.mounts[0]}.kept", os.O_RDWR | os.O_CREAT)
        fcntl.lockf(kept, fcntl.LOCK_EX)
        for _ in range(STEPS):
            self.tree = walk(self.disk)
            roll = self.dice.random()
            if roll < 0.03:
                os.write(kept, self.dice.randbytes(5000))
                self.make_trouble()
            elif roll < 0.11:
                self.await_calm()
                time.sleep(0.02)
                self.call("locally", self.disk, 0)
                time.sleep(LOCAL_CHANGE_SECONDS)
            else:
                client = self.dice.choice([0, 0, 1])
                self.call(f"client {client}", self.mounts[client], self.dice.choice(USERS))
                # NFSv3 cannot tell two changes in one clock tick apart.
                time.sleep(0.01 if self.version == "3" else 0)
        self.await_calm()
        self.record("rival lock", lambda: self.try_lock(f"{self.mounts[1]}.kept"))
        self.record("close", lambda: os.close(kept))
        self.record("kept file", lambda: checksum(f"{self.disk}.kept"))
        for where, root in [("disk", self.disk), ("mount", self.mounts[1])]:
            for name, _ in walk(root):
                self.log.append(f"{where}: {name} {self.examine(f'{root}/{name}')}")
        return self.log

    def examine(self, path: str) -> str:
        if os.path.islink(path):
            return f"-> {os.readlink(path)}"
        return describe(path) + (f" {checksum(path)}" if os.path.isfile(path) else "")

    def try_lock(self, path: str) -> None:
        with open(path, "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def make_trouble(self) -> None:
        """Starts something that the calls after it run into."""
        self.await_calm()
        client = self.dice.choice(self.clients)
        kind = self.dice.choice(["stall", "stall", "outage", "outage", "reset", "crash"])
        self.log.append(kind)
        link, thaw = f"ip link set to-client{client}", f"sleep 1.5; fsfreeze -u {self.export}"
        if kind == "stall":
            subprocess.run(["fsfreeze", "-f", self.export], check=True)
            self.troubles.append(subprocess.Popen(thaw, shell=True))
        elif kind == "outage":
            subprocess.run(f"{link} down", shell=True, check=True)
            self.troubles.append(subprocess.Popen(f"sleep 1; {link} up", shell=True))
        elif kind == "reset":
            reset = f"ss --kill --tcp dst 10.9.{client}.2 >/dev/null"
            self.troubles.append(subprocess.Popen(reset, shell=True))
        elif client > 2:
            # A crash must change no result, so the control is spared it.
            os.kill(int(Path("/run/lab/pid").read_text()), signal.SIGKILL)
            os.statvfs(self.mounts[0])

    def await_calm(self) -> None:
        while self.troubles:
            if self.troubles.pop().wait() != 0:
                raise RuntimeError("a stall or an outage could not be made or ended")

    def record(self, what: str, action: Callable[[], object]) -> None:
        try:
            self.log.append(f"{what}: {action()}")
        except OSError as error:
            self.log.append(f"{what}: {errno.errorcode[error.errno or 0]}")

    def pick(self, folders: bool | None) -> str:
        """A name that exists, most of the time."""
        known = [name for name, is_folder in self.tree if folders in (None, is_folder)]
        return self.dice.choice(known) if known and self.dice.random() < 0.9 else self.new_name()

    def new_name(self) -> str:
        folders = ["."] + [name for name, is_folder in self.tree if is_folder and len(name) < 5]
        return f"{self.dice.choice(folders)}/{self.dice.choice(NAMES)}"

    def call(self, who: str, root: str, user: int) -> None:
        dice = self.dice
        new, old, file, folder = self.new_name(), self.pick(None), self.pick(False), self.pick(True)
        mode, folder_mode = dice.choice(FILE_MODES), dice.choice(FOLDER_MODES)
        at, data = dice.randrange(100_000), dice.randbytes(dice.choice([1, 700, 9000, 200_000]))
        when = dice.randrange(LAST_SET_TIME) * 10**9 + dice.randrange(10**9)

        def write(name: str, flags: int) -> int:
            with open(os.open(name, flags | os.O_WRONLY, mode), "wb", buffering=0) as opened:
                return os.pwrite(opened.fileno(), data, at)

        def truncate(name: str) -> None:
            os.truncate(name, at)
            # docs/storage.md: wirefs clears set-ID bits here as a local truncation does, and the
            # kernel's server does not. So the control gets that local truncation too.
            stored = f"{self.disk}/{name}"
            if self.clients == KERNEL_CLIENTS and os.stat(stored).st_mode & SET_ID:
                os.truncate(stored, at)

        def change_space(name: str) -> None:
            with open(name, "r+b") as opened:
                os.posix_fallocate(opened.fileno(), at, len(data))

        def copy(name: str) -> None:
            with open(file, "rb") as source, open(name, "xb") as target:
                while os.copy_file_range(source.fileno(), target.fileno(), 1 << 20):
                    pass

        calls: list[tuple[int, str, Callable[[], object]]] = [
            (4, f"create {new} {mode:o}", lambda: write(new, os.O_CREAT)),
            (3, f"create anew {new} {mode:o}", lambda: write(new, os.O_CREAT | os.O_EXCL)),
            (3, f"write {file}", lambda: write(file, 0)),
            (1, f"append {file}", lambda: write(file, os.O_APPEND)),
            (1, f"replace {file}", lambda: write(file, os.O_TRUNC)),
            (1, f"truncate {file}", lambda: truncate(file)),
            (5, f"read {file}", lambda: checksum(file)),
            (3, f"stat {old}", lambda: describe(old)),
            (2, f"stat {new}", lambda: describe(new)),
            (1, f"access {old}", lambda: [may(old, it) for it in (os.R_OK, os.W_OK, os.X_OK)]),
            (3, f"list {folder}", lambda: sorted(os.listdir(folder))),
            (2, f"mkdir {new} {folder_mode:o}", lambda: os.mkdir(new, folder_mode)),
            (1, f"rmdir {folder}", lambda: os.rmdir(folder)),
            (2, f"unlink {file}", lambda: os.unlink(file)),
            (3, f"rename {old} {new}", lambda: os.rename(old, new)),
            (1, f"link {file} {new}", lambda: os.link(file, new, follow_symlinks=False)),
            (1, f"symlink {new}", lambda: os.symlink("nowhere/at-all", new)),
            (2, f"chmod {file} {mode:o}", lambda: os.chmod(file, mode)),
            (1, f"chmod {folder} {folder_mode:o}", lambda: os.chmod(folder, folder_mode)),
            (1, f"chown {old}", lambda: os.lchown(old, 1000, 1001)),
            (1, f"set times of {file}", lambda: os.utime(file, ns=(when, when))),
        ]
        if self.version == "4.2":
            calls += [
                (1, f"allocate {file}", lambda: change_space(file)),
                (1, f"copy {file} {new}", lambda: copy(new)),
                (1, f"set xattr {old}", lambda: os.setxattr(old, "user.x", data[:50])),
                (1, f"get xattr {old}", lambda: os.getxattr(old, "user.x").hex()),
            ]
        ((_, what, action),) = dice.choices(calls, [weight for weight, _, _ in calls])
        os.chdir(root)
        os.setegid(user)
        os.seteuid(user)
        self.record(f"{who}, user {user}, {what}", action)
        os.seteuid(0)
        os.setegid(0)
        os.chdir("/")


def main() -> int:
    version, kernel_export, our_export, *seeds = sys.argv[1:]
    os.setgroups([])
    differing = 0
    with multiprocessing.Pool(2) as pool:
        for seed in map(int, seeds):
            control = Run(version, seed, kernel_export, KERNEL_CLIENTS)
            theirs, ours = pool.map(Run.run, [control, Run(version, seed, our_export, [3, 4])], 1)
            troubles = ", ".join(line for line in ours if " " not in line) or "no trouble"
            verdict = "agree" if theirs == ours else "DIFFER"
            summary = f"{len(ours)} results {verdict} ({troubles})"
            print(f"NFS {version}, seed {seed}: {summary}", flush=True)
            if theirs != ours:
                differing += 1
                pairs = enumerate(zip(theirs + ["(end)"], ours + ["(end)"], strict=False))
                first, (expected, found) = next(it for it in pairs if it[1][0] != it[1][1])
                print(*(f"    {line}" for line in ours[max(first - 12, 0) : first]), sep="\n")
                print(f"  kernel: {expected}\n  wirefs: {found}", flush=True)
    return differing > 0


if __name__ == "__main__":
    sys.exit(main())
