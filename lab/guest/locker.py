"""Takes fcntl locks for the checks: locker.py hold|try FILE START LENGTH.

"try" exits 0 if it got the lock and 3 if another has it. "hold" prints "held" once it has the
lock. Each SIGUSR1 then makes it write under the lock, which fails if the lock was lost, and
print "written".
"""

import fcntl
import os
import signal
import sys


def main() -> int:
    action, path, start, length = sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    descriptor = os.open(path, os.O_RDWR)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, int(length), int(start))
    except BlockingIOError:
        return 3
    if action == "try":
        return 0
    print("held", flush=True)
    while True:
        signal.sigwait([signal.SIGUSR1])
        os.pwrite(descriptor, b"x", int(start))
        os.fsync(descriptor)
        print("written", flush=True)


if __name__ == "__main__":
    sys.exit(main())
