#!/usr/bin/python3 -I
"""A tree to copy, and all that a copy keeps.

tree.py make FOLDER FILES
tree.py digest FOLDER [--no-link-times]
"""

import hashlib
import os
import random
import stat
import sys

AWKWARD_SIZES = [0, 1, 3, 4095, 4096, 4097, 9217, 65537, (1 << 20) - 1, (1 << 20) + 1, 3000001]
FILES_PER_FOLDER = 200


def make(root: str, files: int) -> None:
    dice = random.Random(1)
    for number in range(files):
        folder = f"{root}/{number // FILES_PER_FOLDER % 10}/{number // FILES_PER_FOLDER}"
        if number % FILES_PER_FOLDER == 0:
            os.makedirs(folder)
            os.symlink(str(number), f"{folder}/link")
        size = AWKWARD_SIZES[number] if number < len(AWKWARD_SIZES) else dice.randrange(1000)
        mode = dice.choice([0o400, 0o644, 0o755])
        file = os.open(f"{folder}/{number}", os.O_CREAT | os.O_WRONLY, mode)
        os.write(file, dice.randbytes(size))
        os.close(file)


def digest(root: str, link_times: bool) -> str:
    """Of the names, kinds, modes, times, contents and link texts."""
    total = hashlib.blake2b(digest_size=16)
    for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
        status = entry.stat(follow_symlinks=False)
        time = status.st_mtime_ns if link_times or not stat.S_ISLNK(status.st_mode) else 0
        total.update(f"{entry.name} {status.st_mode} {time} ".encode())
        if stat.S_ISDIR(status.st_mode):
            total.update(digest(entry.path, link_times).encode())
        elif stat.S_ISLNK(status.st_mode):
            total.update(os.readlink(entry.path).encode())
        else:
            with open(entry.path, "rb", buffering=0) as file:
                total.update(file.readall())
    return total.hexdigest()


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(sys.argv[2], int(sys.argv[3]))
    else:
        print(digest(sys.argv[2], link_times="--no-link-times" not in sys.argv[3:]))
