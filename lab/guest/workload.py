"""File work through the kernel's NFS client, compared with what reaches the exported folder.

Usage: workload.py MOUNT EXPORT [CASE...]
"""

import errno
import mmap
import os
import random
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

KIB = 1 << 10
MIB = 1 << 20
USER = 4321

# A case is given one empty folder twice: as the client sees it, and as the server does.
Case = Callable[[Path, Path], None]
CASES: dict[str, Case] = {}
noise = random.Random(20049)


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def forget() -> None:
    """Empties the client's caches, so that the next look goes to the server."""
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


@contextmanager
def opened(path: Path, flags: int, mode: int = 0o644) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def fails_with(code: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        assert error.errno == code, f"{error}, not {errno.errorcode[code]}"
    else:
        raise AssertionError(f"success, not {errno.errorcode[code]}")


@contextmanager
def as_user() -> Iterator[None]:
    os.setegid(USER)
    os.seteuid(USER)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


@case
def transfer_lengths(remote: Path, stored: Path) -> None:
    """Single calls whose lengths cross each point at which RDMA changes how it moves data."""
    lengths = [*range(1, 6), *range(3701, 4104, 3), 64 * KIB + 1, MIB - 1, MIB, MIB + 2]
    with opened(remote / "file", os.O_CREAT | os.O_RDWR | os.O_DIRECT) as file:
        expected = bytearray()
        for length in lengths:
            data = noise.randbytes(length)
            assert os.pwrite(file, data, len(expected)) == length
            # Asking for more than there is also tests a short reply at the end of the file.
            assert os.pread(file, length + 7, len(expected)) == data, f"{length} bytes"
            expected += data
    assert (stored / "file").read_bytes() == expected


@case
def streaming(remote: Path, stored: Path) -> None:
    data = noise.randbytes(12 * MIB + 3)
    (remote / "file").write_bytes(data)
    forget()
    assert (stored / "file").read_bytes() == data
    assert (remote / "file").read_bytes() == data


@case
def parallel_writers(remote: Path, stored: Path) -> None:
    block = 48 * KIB + 1
    blocks = [noise.randbytes(block) for _ in range(128)]
    with opened(remote / "file", os.O_CREAT | os.O_RDWR | os.O_DIRECT) as file:

        def there_and_back(index: int) -> bytes:
            os.pwrite(file, blocks[index], index * block)
            return os.pread(file, block, index * block)

        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(there_and_back, range(len(blocks)))) == blocks
    assert (stored / "file").read_bytes() == b"".join(blocks)


@case
def holes_and_truncation(remote: Path, stored: Path) -> None:
    with opened(remote / "file", os.O_CREAT | os.O_WRONLY) as file:
        os.pwrite(file, b"headtail", 0)
        os.ftruncate(file, 4)
        os.pwrite(file, b"far", 6 * MIB)
    forget()
    assert (remote / "file").read_bytes() == b"head".ljust(6 * MIB, b"\0") + b"far"
    assert (stored / "file").stat().st_blocks * 512 < MIB


@case
def shared_mapping(remote: Path, stored: Path) -> None:
    data = noise.randbytes(300_001)
    with opened(remote / "file", os.O_CREAT | os.O_RDWR) as file:
        os.ftruncate(file, len(data))
        with mmap.mmap(file, len(data)) as mapping:
            mapping[:] = data
            mapping.flush()
    assert (stored / "file").read_bytes() == data


@case
def long_listing(remote: Path, stored: Path) -> None:
    """The replies are too long to travel inline."""
    names = {f"{index}-{'n' * (index % 90)}" for index in range(900)}
    for name in names:
        (stored / name).touch()
    forget()
    assert sorted(os.listdir(remote)) == sorted(names)


@case
def links(remote: Path, stored: Path) -> None:
    target = "/".join(["step"] * 200)
    (remote / "soft").symlink_to(target)
    (remote / "file").write_text("shared")
    (remote / "hard").hardlink_to(remote / "file")
    forget()
    assert os.readlink(remote / "soft") == os.readlink(stored / "soft") == target
    assert (stored / "hard").samefile(stored / "file")
    assert (remote / "hard").stat().st_nlink == 2


@case
def names_are_bytes(remote: Path, stored: Path) -> None:
    names = sorted(map(os.fsdecode, [b"\x80\xfe", b"tab\there", b"A", b"a", b"z" * 255]))
    for name in names:
        (remote / name).touch()
    forget()
    assert sorted(os.listdir(remote)) == sorted(os.listdir(stored)) == names


@case
def renames_and_removals(remote: Path, stored: Path) -> None:
    (remote / "old").mkdir()
    with opened(remote / "old/file", os.O_CREAT | os.O_RDWR) as file:
        (remote / "old").rename(remote / "new")
        os.write(file, b"moved")
        os.fsync(file)
        assert (stored / "new/file").read_bytes() == b"moved"
        with fails_with(errno.ENOTEMPTY):
            (remote / "new").rmdir()
        (remote / "new/file").unlink()
        forget()
        assert os.pread(file, 9, 0) == b"moved"
    assert not (stored / "new/file").exists()


@case
def exclusive_creation(remote: Path, stored: Path) -> None:
    exclusive = os.O_CREAT | os.O_EXCL | os.O_WRONLY
    os.close(os.open(remote / "ours", exclusive, 0o604))
    made = (stored / "ours").stat()
    assert made.st_mode & 0o7777 == 0o604
    assert abs(made.st_mtime - time.time()) < 600
    assert not (remote / "taken").exists()
    (stored / "taken").touch()
    with fails_with(errno.EEXIST):
        os.open(remote / "taken", exclusive)


@case
def attributes(remote: Path, stored: Path) -> None:
    moment = 1_234_567_890_987_654_321
    # The chmod recalls a delegation, whose times race with the utime.
    names = [f"file{index}" for index in range(8)]
    for name in names:
        (remote / name).touch()
        os.chown(remote / name, USER, USER + 1)
        os.chmod(remote / name, 0o2751)
        os.utime(remote / name, ns=(moment, moment))
    forget()
    for seen in ((side / name).stat() for name in names for side in (remote, stored)):
        assert (seen.st_uid, seen.st_gid) == (USER, USER + 1)
        assert (seen.st_mode & 0o7777, seen.st_mtime_ns) == (0o2751, moment)


@case
def permissions(remote: Path, stored: Path) -> None:
    (stored / "private").touch(0o600)
    with as_user():
        with fails_with(errno.EACCES):
            (remote / "private").read_bytes()
        with opened(remote / "sealed", os.O_CREAT | os.O_WRONLY, 0o400) as file:
            os.write(file, b"its creator may still write")
    assert (stored / "sealed").stat().st_uid == USER
    assert (stored / "sealed").read_bytes() == b"its creator may still write"


def holds_removed_file(export: Path) -> bool:
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with suppress(OSError):
            if link.readlink().match(f"{export}/*/* (deleted)"):
                return True
    return False


@case
def full_disk(remote: Path, stored: Path) -> None:
    # The server keeps a file for two seconds, so earlier cases may still be about to free space.
    deadline = time.monotonic() + 20
    while holds_removed_file(stored.parent):
        assert time.monotonic() < deadline, "a removed file stays open"
        time.sleep(0.1)
    os.sync()
    with opened(stored / "filler", os.O_CREAT | os.O_WRONLY) as filler:
        os.posix_fallocate(filler, 0, shutil.disk_usage(stored).free - MIB)
    with (
        fails_with(errno.ENOSPC),
        as_user(),
        opened(remote / "file", os.O_CREAT | os.O_WRONLY) as file,
    ):
        os.write(file, bytes(6 * MIB))
        os.fsync(file)


def main(mount: str, export: str, *chosen: str) -> int:
    failures = 0
    for name in chosen or CASES:
        folder = f"{name}-{os.getpid()}"
        Path(mount, folder).mkdir()
        Path(mount, folder).chmod(0o777)
        try:
            CASES[name](Path(mount, folder), Path(export, folder))
        except (AssertionError, OSError):
            failures += 1
            print(f"FAILED: {name}\n{traceback.format_exc()}", flush=True)
        shutil.rmtree(Path(export, folder), ignore_errors=True)
    print(f"{len(chosen or CASES) - failures} cases passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
