"""Reading and writing: whole files, ranges, buffers and file objects."""

import asyncio
import ctypes
import io
import os
import random
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pytest
from sites import Site

# Around the first read of a file, and around one buffer.
SIZES = [0, 1, 4097, (256 << 10) - 1, 256 << 10, (256 << 10) + 1, 1 << 20, (3 << 20) + 5]


def noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def test_files_of_every_size_go_there_and_back(site: Site) -> None:
    files = {site / str(size): noise(size) for size in SIZES}
    site.fs.pipe(files)
    assert [(site.local / str(size)).read_bytes() for size in SIZES] == list(files.values())
    assert site.fs.cat(list(files)) == site.fs.cat(site / "*") == files
    for path, data in files.items():
        with site.fs.open(path) as file:
            assert (file.size, file.read(), file.read()) == (len(data), data, b"")


def test_a_range_is_a_slice(site: Site) -> None:
    data = noise(SIZES[-1])
    site.fs.pipe(site / "file", data)
    edges = [None, 0, 7, 1 << 20, (2 << 20) + 1, len(data), 1 << 40, -1, -(2 << 20), -(1 << 40)]
    ranges = [(start, end) for start in edges for end in random.Random(start).sample(edges, 3)]
    starts, ends = zip(*ranges, strict=True)
    found = site.fs.cat_ranges([site / "file"] * len(ranges), starts, ends)
    for (start, end), part in zip(ranges, found, strict=True):
        assert len(part) == len(data[start:end]) and part == data[start:end], (start, end)


def test_one_failure_in_a_batch_costs_only_itself(site: Site) -> None:
    site.fs.pipe(site / "there", b"data")
    paths = [site / "there", site / "missing"]
    assert site.fs.cat(paths, on_error="omit") == {paths[0]: b"data"}
    assert isinstance(site.fs.cat(paths, on_error="return")[paths[1]], FileNotFoundError)
    with pytest.raises(FileNotFoundError, match="missing"):
        site.fs.cat(paths)


def test_arrays_are_filled_in_place(site: Site) -> None:
    array = np.arange(700_000, dtype=np.float64).reshape(700, 1000)
    site.fs.pipe_file(site / "array", array)
    back, longer = np.zeros_like(array), np.full(array.size + 10, -1.0)
    assert site.fs.read_into(site / "array", back) == array.nbytes
    assert site.fs.read_into(site / "array", longer, offset=8) == array.nbytes - 8
    assert (back == array).all() and (longer[:-11] == array.flat[1:]).all()
    assert (longer[-11:] == -1).all()

    site.fs.read_into(site / "array", first := (ctypes.c_double * 3)())
    assert list(first) == [0, 1, 2]

    rows = np.zeros((3, 1000))
    site.fs.read_ranges_into([(site / "array", n * 800_000, rows[n]) for n in range(3)])
    assert (rows == array[:300:100]).all()
    with site.fs.open(site / "array") as file:
        assert file.readinto(rows) == rows.nbytes and (rows == array[:3]).all()


def test_an_unfit_buffer_is_refused(site: Site) -> None:
    site.fs.pipe(site / "file", b"data")
    with pytest.raises(TypeError, match="read-only"):
        site.fs.read_into(site / "file", b"none")
    with pytest.raises(ValueError, match="contiguous"):
        site.fs.pipe_file(site / "file", np.zeros((4, 4))[:, 0])
    assert site.fs.cat(site / "file") == b"data"


@pytest.mark.parametrize("mode", ["rb", "r+b", "w+b", "a+b"])
def test_a_file_object_agrees_with_a_local_one(site: Site, tmp_path: Path, mode: str) -> None:
    dice, data = random.Random(mode), noise(SIZES[-1])
    site.fs.pipe(site / "file", data)
    (tmp_path / "file").write_bytes(data)
    with site.fs.open(site / "file", mode) as ours, open(tmp_path / "file", mode) as theirs:
        for step in range(120):
            size = dice.choice([0, 1, 5000, 70_000, 300_000, 1_200_000])
            steps: list[tuple[Any, ...]]
            steps = [("read", size), ("read", size), ("readline",), ("seek", size * 2)]
            if mode != "rb":
                steps += [("write", data[step : step + size]), ("truncate", size * 3)]
            name, *arguments = dice.choice(steps)
            found, wanted = (getattr(file, name)(*arguments) for file in (ours, theirs))
            assert found == wanted, (step, name)
            if name in ("write", "truncate"):
                # C's rule: a seek must come between a write and a read.
                assert ours.seek(size) == theirs.seek(size)
    assert (site.local / "file").read_bytes() == (tmp_path / "file").read_bytes()


def test_flush_shows_what_was_written_behind(site: Site) -> None:
    with site.fs.open(site / "log", "wb") as file:
        file.write(b"first")
        file.flush()
        assert (site.local / "log").read_bytes() == b"first"
        with pytest.raises(io.UnsupportedOperation):
            file.read()
    with pytest.raises(ValueError, match="closed"):
        file.write(b"late")


def test_a_url_opens_as_text_and_compressed(site: Site) -> None:
    with fsspec.open(site.url("new/notes.txt.gz"), "wt", compression="infer") as file:
        file.write("größe\n")
    assert (site.local / "new/notes.txt.gz").read_bytes()[:2] == b"\x1f\x8b"
    with fsspec.open(site.url("new/notes.txt.gz"), "rt", compression="infer") as file:
        assert list(file) == ["größe\n"]


def test_a_transaction_names_its_files_at_its_end_or_never(site: Site) -> None:
    with site.fs.transaction:
        site.fs.pipe(site / "kept", b"data")
        assert not site.fs.exists(site / "kept")
    with pytest.raises(KeyError), site.fs.transaction:
        site.fs.pipe(site / "dropped", b"data")
        raise KeyError
    assert os.listdir(site.local) == ["kept"]


def test_coroutines_run_side_by_side_on_the_callers_loop(site: Site) -> None:
    async def main() -> None:
        fs, _ = fsspec.url_to_fs(site.url(""), asynchronous=True)
        await asyncio.gather(*(fs._pipe_file(site / str(size), noise(size)) for size in SIZES))
        found = await asyncio.gather(*(fs._cat_file(site / str(size)) for size in SIZES))
        assert found == [noise(size) for size in SIZES]
        async with await fs.open_async(site / "1", "ab") as file:
            await file.write(b"more")
        async with await fs.open_async(site / "1") as file:
            assert await file.read() == noise(1) + b"more"

    asyncio.run(main())
