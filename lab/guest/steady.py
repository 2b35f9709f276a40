"""Rewrites a file under a lock until SIGTERM, and fails on any error or wrong byte: steady.py FILE.

Each round writes through the cache, syncs, reads back past the cache, and prints its seconds.
"""

import fcntl
import itertools
import mmap
import os
import signal
import sys
import time

MIB = 1 << 20
BLOCKS = 6


def block(round_number: int, index: int) -> bytes:
    return b"%07d %07d\n" % (round_number, index) * (MIB // 16)


def main(path: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    writing, reading = os.open(path, os.O_RDWR), os.open(path, os.O_RDONLY | os.O_DIRECT)
    fcntl.lockf(writing, fcntl.LOCK_EX | fcntl.LOCK_NB)
    found = mmap.mmap(-1, BLOCKS * MIB)
    for round_number in itertools.count():
        began = time.monotonic()
        wanted = b"".join(block(round_number, index) for index in range(BLOCKS))
        assert os.pwrite(writing, wanted, 0) == len(wanted)
        os.fsync(writing)
        assert os.preadv(reading, [found], 0) == len(wanted)
        assert found[:] == wanted, f"round {round_number} reads other bytes than it wrote"
        print(f"{time.monotonic() - began:.1f}", flush=True)
        if signal.sigtimedwait([signal.SIGTERM], 0.2):
            return


if __name__ == "__main__":
    main(sys.argv[1])
