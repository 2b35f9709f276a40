"""File objects. The native file reads ahead and writes behind; `io` buffers the small calls."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Coroutine
from typing import Any, Protocol, Self

from wirefs._buffers import as_buffer
from wirefs._native import Blank, File, Server
from wirefs._waiting import block, finished

# Smaller than this, a read that seeks costs as much. The native file reads further ahead.
READ_BUFFER_BYTES = 64 << 10
WRITE_BUFFER_BYTES = 1 << 20


class AsyncFile:
    """An open file with a position. It is what `open_async` returns, and what `open` wraps."""

    def __init__(self, server: Server, path: str, mode: str) -> None:
        self.path, self.mode, self.size, self.closed = path, mode, 0, False
        self.details: dict[str, Any] = {}
        self._server, self._position, self._process = server, 0, os.getpid()
        # A small file that is only read is held whole.
        self._contents: File | bytes = b""

    def readable(self) -> bool:
        return self.mode[0] == "r" or "+" in self.mode

    def writable(self) -> bool:
        return self.mode[0] != "r" or "+" in self.mode

    async def open(self, permissions: int) -> Self:
        if self.writable():
            call = self._server.open_to_write(self.path, self.mode[0], permissions)
            self._contents, self.size = await finished(call)
            self._position = self.size if self.mode[0] == "a" else 0
        else:
            self._contents, self.details = await finished(self._server.open_to_read(self.path))
            is_whole = isinstance(self._contents, bytes)
            self.size = len(self._contents) if is_whole else self.details["size"]  # type: ignore[arg-type]
        return self

    async def _usable(self) -> File | bytes:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if isinstance(self._contents, File) and self._process != os.getpid():
            if self.writable():
                raise OSError(errno.EBADF, "the parent process opened it for writing", self.path)
            contents, details = await finished(self._server.open_to_read(self.path))
            if details["ino"] != self.details["ino"]:
                raise OSError(errno.ESTALE, "it was replaced after it was opened", self.path)
            self._contents, self._process = contents, os.getpid()
        return self._contents

    async def _to_write(self) -> File:
        file = await self._usable()
        if isinstance(file, bytes) or not self.writable():
            raise io.UnsupportedOperation("not writable")
        return file

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if whence not in bases or bases[whence] + offset < 0:
            raise OSError(errno.EINVAL, "invalid position", self.path)
        self._position = bases[whence] + offset
        return self._position

    async def readinto(self, buffer: Any) -> int:
        contents = await self._usable()
        if not self.readable():
            raise io.UnsupportedOperation("not readable")
        if self._position >= self.size:
            return 0
        if isinstance(contents, bytes):
            target = memoryview(as_buffer(buffer)).cast("B")
            part = memoryview(contents)[self._position : self._position + len(target)]
            target[: len(part)], count = part, len(part)
        else:
            count = await finished(contents.read_into(as_buffer(buffer), self._position))
        self._position += count
        return count

    async def read(self, length: int | None = -1) -> bytes:
        contents, left = await self._usable(), max(self.size - self._position, 0)
        length = left if length is None or length < 0 else min(length, left)
        if isinstance(contents, bytes):
            self._position += length
            return contents[self._position - length : self._position]
        blank = Blank(length)
        return blank.finish(await self.readinto(blank))

    async def write(self, data: Any) -> int:
        file = await self._to_write()
        offset = self.size if self.mode[0] == "a" else self._position
        count = await finished(file.write(as_buffer(data), offset))
        self._position = offset + count
        self.size = max(self.size, self._position) if count else self.size
        return count

    async def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        await finished((await self._to_write()).truncate(size))
        self.size = size
        return size

    async def flush(self, *, commit: bool = False) -> None:
        """Hands what was written to the server, and with `commit` to its disk."""
        if self.writable() and not self.closed and self._process == os.getpid():
            await finished((await self._to_write()).flush(commit))

    async def close(self) -> None:
        """Commits what was written. A file that was only read is closed in the background."""
        file, self._contents, self.closed = self._contents, b"", True
        if isinstance(file, File) and self.writable() and self._process == os.getpid():
            await finished(file.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Raw(io.RawIOBase):
    def __init__(self, file: AsyncFile) -> None:
        self.file, self.name, self.mode = file, file.path, file.mode

    def readable(self) -> bool:
        return self.file.readable()

    def writable(self) -> bool:
        return self.file.writable()

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self.file.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        return block(self.file.readinto(buffer))

    def readall(self) -> bytes:
        return block(self.file.read())

    def write(self, data: Any, /) -> int:
        return block(self.file.write(data))

    def truncate(self, size: int | None = None, /) -> int:
        return block(self.file.truncate(size))

    def close(self) -> None:
        try:
            block(self.file.close())
        finally:
            super().close()


class Opener(Protocol):
    """What a file needs of its file system."""

    def open(self, path: str, mode: str) -> Any: ...
    def info(self, path: str) -> dict[str, Any]: ...
    def rm_file(self, path: str) -> None: ...
    def unstrip_protocol(self, name: str) -> str: ...
    def _replace(self, path: str, to: str) -> Coroutine[Any, Any, None]: ...


def _reopen(fs: Opener, path: str, position: int) -> Any:
    file = fs.open(path, "rb")
    file.seek(position)
    return file


class _Extras(io.BufferedIOBase):
    """What fsspec's files have besides Python's."""

    fs: Opener
    path: str
    blocksize: int
    _file: AsyncFile

    @property
    def size(self) -> int:
        return (
            max(self._file.size, self.tell())
            if self._file.writable() and not self.closed
            else self._file.size
        )

    @property
    def details(self) -> dict[str, Any]:
        return self._file.details or self.fs.info(self._file.path)

    def info(self) -> dict[str, Any]:
        return self.details

    @property
    def full_name(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        if self._file.writable():
            raise TypeError("a file that is open for writing cannot be pickled")
        return _reopen, (self.fs, self.path, self.tell())

    def commit(self) -> None:
        """Gives a file that was written in a transaction its name."""
        self.close()
        if self._file.path != self.path:
            block(self.fs._replace(self._file.path, self.path))

    def discard(self) -> None:
        if self._file.path != self.path:
            try:
                self.close()
            finally:
                self.fs.rm_file(self._file.path)

    def fsync(self) -> None:
        """Returns once everything written is on the server's disk."""
        self.flush()
        block(self._file.flush(commit=True))


class Reader(io.BufferedReader, _Extras):
    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(as_buffer(buffer))

    def read(self, size: int | None = -1, /) -> bytes:
        # The base class would allocate all that is asked for, however short the file.
        is_large = (
            size is not None and size > WRITE_BUFFER_BYTES and size >= self.size - self.tell()
        )
        return super().read(-1 if is_large else size)


class Writer(io.BufferedWriter, _Extras):
    def write(self, data: Any, /) -> int:
        return super().write(as_buffer(data))

    def flush(self) -> None:
        super().flush()
        block(self._file.flush())


class Editor(io.BufferedRandom, _Extras):
    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(as_buffer(buffer))

    def write(self, data: Any, /) -> int:
        return super().write(as_buffer(data))

    def flush(self) -> None:
        super().flush()
        block(self._file.flush())


def buffered(file: AsyncFile, fs: Opener, path: str) -> Reader | Writer | Editor:
    """`path` is the name that the file is to have, which in a transaction it has not yet."""
    size = READ_BUFFER_BYTES if file.readable() else WRITE_BUFFER_BYTES
    kind = Editor if "+" in file.mode else Writer if file.writable() else Reader
    result = kind(_Raw(file), size)
    result.fs, result.path, result.blocksize, result._file = fs, path, size, file
    return result
