"""The Python package beside what it has to match, in one run.

speed.py large WIREFS URL         reads the file at URL into an array, beside `wirefs bench`
speed.py small URL FOLDER         reads the small files of URL, beside plain Python in FOLDER
speed.py make FOLDER FILES        makes such files
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import fsspec

ROUNDS = int(os.environ.get("ROUNDS", 7))
SMALL_BYTES = 4096


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(what: str, ours: Callable[[], float], rival: str, theirs: Callable[[], float]) -> None:
    """Takes turns, so that both meet the same load. The first round warms up."""
    pairs = [(ours(), theirs()) for _ in range(ROUNDS + 1)][1:]
    ratios = [first / second for first, second in pairs]
    first, second = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(
        f"{what}: {first:,.0f}; {rival}: {second:,.0f}; "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def large(wirefs: str, url: str) -> None:
    import numpy

    fs, path = fsspec.url_to_fs(url)
    array = numpy.ones(fs.size(path), numpy.uint8)
    job = [wirefs, "bench", url, "--rw=read", "--bs=1M", "--iodepth=32", "--json"]

    def bench() -> float:
        report = subprocess.run(job, capture_output=True, check=True).stdout
        return float(json.loads(report)["jobs"][0]["read"]["bw_bytes"]) / 2**20

    def ours() -> float:
        return array.nbytes / 2**20 / seconds(lambda: fs.read_into(path, array))

    compare("MiB/s into an array", ours, "wirefs bench", bench)


def small(url: str, folder: str) -> None:
    fs, path = fsspec.url_to_fs(url)
    paths = fs.ls(path, detail=False)
    local = [os.path.join(folder, os.path.basename(path)) for path in paths]
    is_mount = subprocess.check_output(["stat", "-f", "--format=%T", folder]) == b"nfs\n"

    def read(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def theirs() -> float:
        if is_mount:
            # An epoch over a dataset that is larger than memory finds nothing cached.
            subprocess.run(["sysctl", "--quiet", "vm.drop_caches=2"], check=True)
        return len(paths) / seconds(lambda: [read(path) for path in local])

    def one_by_one() -> float:
        return len(paths) / seconds(lambda: [fs.cat_file(path) for path in paths])

    if list(fs.cat(paths).values()) != [read(path) for path in local]:
        sys.exit("the contents differ")
    rival = f"open and read in {folder}"
    compare("files/s by cat", lambda: len(paths) / seconds(lambda: fs.cat(paths)), rival, theirs)
    compare("files/s by cat_file, one at a time", one_by_one, rival, theirs)


def make(folder: str, files: str) -> None:
    os.makedirs(folder)
    for number in range(int(files)):
        with open(f"{folder}/{number:06}", "wb") as file:
            file.write(os.urandom(SMALL_BYTES))


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {"large": large, "small": small, "make": make}
    parts[sys.argv[1]](*sys.argv[2:])
