"""Forks, pickles, threads, signals and restarts."""

import asyncio
import errno
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import fsspec
import pytest
from sites import Server, Site

DATA = random.Random(1).randbytes(3 << 20)


def in_a_fork(work: Callable[[], None]) -> None:
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_forked_child_reads_on_and_leaves_its_parent_whole(site: Site) -> None:
    site.fs.pipe({site / "file": DATA})
    with site.fs.open(site / "file") as reader, site.fs.open(site / "new", "wb") as writer:
        reader.read(10)
        writer.write(DATA)
        writer.flush()

        def child() -> None:
            assert reader.read() == DATA[10:] and site.fs.cat(site / "file") == DATA
            # This one runs on fsspec's own thread, which the fork has lost.
            assert site.fs.sizes([site / "file"]) == [len(DATA)]
            with pytest.raises(OSError) as raised:
                writer.write(DATA)
            assert raised.value.errno == errno.EBADF

        in_a_fork(child)
        assert reader.read() == DATA[10:]
        writer.write(b"end")
    assert (site.local / "new").read_bytes() == DATA + b"end"


def test_forking_while_other_threads_read_is_safe(site: Site) -> None:
    site.fs.pipe(site / "file", DATA)
    stop = threading.Event()

    def read() -> None:
        assert site.fs.cat(site / "file") == DATA

    def read_on() -> None:
        while not stop.is_set():
            read()

    thread = threading.Thread(target=read_on)
    thread.start()
    try:
        for _ in range(5):
            in_a_fork(read)
    finally:
        stop.set()
        thread.join()


def test_pickles_work_in_a_new_interpreter(site: Site) -> None:
    site.fs.pipe(site / "file", DATA)
    with site.fs.open(site / "file") as file:
        file.seek(len(DATA) - 3)
        pickled = pickle.dumps((site.fs, site / "file", file, fsspec.open(site.url("file"))))
    program = """import pickle, sys
fs, path, file, lazy = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(fs.cat_file(path, 0, 3) + file.read() + lazy.open().read(1))"""
    output = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert (output.stdout, output.stderr) == (DATA[:3] + DATA[-3:] + DATA[:1], b"")


def test_ctrl_c_ends_a_wait_and_the_buffer_is_left_alone(server: Server) -> None:
    fs, path, buffer = server.filesystem(), server.export / "file", bytearray(len(DATA))
    fs.pipe_file(path, DATA)
    # A job that a script starts in the background inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer can only run if the wait lets go of the GIL.
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    with server.paused(), pytest.raises(KeyboardInterrupt):
        timer.start()
        fs.read_into(path, buffer)
    assert fs.cat_file(path) == DATA and not any(buffer)
    buffer.clear()


def test_a_waiting_coroutine_blocks_no_other_and_can_be_cancelled(server: Server) -> None:
    fs = server.filesystem(asynchronous=True)

    async def main() -> None:
        assert await fs._ls(server.export) == []
        with server.paused(), pytest.raises(TimeoutError):
            await asyncio.wait_for(fs._ls(server.export), 0.1)
        assert await fs._ls(server.export) == []

    asyncio.run(main())


def test_open_files_outlive_a_crash_of_the_server(server: Server) -> None:
    fs = server.filesystem()
    fs.pipe_file(server.export / "old", DATA)
    with fs.open(server.export / "old") as reader, fs.open(server.export / "new", "wb") as writer:
        writer.write(DATA)
        writer.flush()
        server.kill()
        # It was never committed, so the server may lose it.
        os.truncate(server.export / "new", 0)
        server.start()
        writer.write(reader.read())
    assert (server.export / "new").read_bytes() == DATA * 2


def test_a_write_that_fails_behind_is_raised_by_close(server: Server) -> None:
    file = server.filesystem(timeout=0.5).open(server.export / "new", "wb")
    file.write(b"data")
    server.kill()
    with pytest.raises(TimeoutError):
        file.close()


def test_a_new_interpreter_is_ready_for_pandas_and_has_imported_nothing_large() -> None:
    program = "import sys; print('_wirefs_pandas' in sys.modules, 'fsspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True False\n"
