"""The file system that fsspec makes for `nfs://`, and its blocking methods."""

from __future__ import annotations

import asyncio
import errno
import functools
import os
import posixpath
import secrets
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from glob import has_magic
from typing import Any, Concatenate, ParamSpec, TypeVar

from fsspec.asyn import get_loop

from wirefs import _urls
from wirefs._files import AsyncFile, Editor, Reader, Writer, buffered
from wirefs._operations import Operations, Path
from wirefs._waiting import block, wait

P = ParamSpec("P")
T = TypeVar("T")

# fsspec's own keywords, which every file system takes.
FSSPEC_OPTIONS = frozenset(
    {
        "asynchronous",
        "loop",
        "batch_size",
        "use_listings_cache",
        "listings_expiry_time",
        "max_paths",
    }
)
# How many files `get`, `put`, `copy` and `pipe` work on at once. Each holds up to 20 MiB.
FILES_IN_FLIGHT = 16


def _blocking(
    operation: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(operation)
    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return block(operation(self, *arguments, **options))

    return method


def _on_loop(name: str) -> Callable[..., Any]:
    """For fsspec's own operations, which make tasks and so need an event loop."""

    def method(self: NFSFileSystem, *arguments: Any, **options: Any) -> Any:
        operation = getattr(self, name)(*arguments, **options)
        future = asyncio.run_coroutine_threadsafe(operation, get_loop())
        try:
            return future.result()
        finally:
            future.cancel()

    method.__doc__ = getattr(Operations, name[1:]).__doc__
    return method


class NFSFileSystem(Operations):
    """An NFS server, by its absolute paths.

    Each blocking method has a coroutine of the same name with a leading underscore. It connects on
    first use, and again in a forked or unpickled copy. Nothing is cached.

    Parameters
    ----------
    host, port:
        The server.
    auto_mkdir:
        Whether writing a file makes the folders above it.
    options:
        Those of a wirefs URL: `version`, `proto`, `nconnect`, `rail`, `timeout` and so on.
    """

    protocol = "nfs"
    root_marker = "/"
    mirror_sync_methods = False

    def __init__(
        self, host: str = "", port: int | None = None, *, auto_mkdir: bool = False, **options: Any
    ) -> None:
        if not host:
            raise ValueError("no server is named: give host=, or a URL such as nfs://HOST/PATH")
        shared = {key: options.pop(key) for key in FSSPEC_OPTIONS & options.keys()}
        shared["batch_size"] = shared.get("batch_size") or FILES_IN_FLIGHT
        self.host, self.port = host, port
        self._prefix, self._query = f"nfs://{_urls.address_of(host, port)}", _urls.query_of(options)
        # fsspec's thread is started only when it is needed, and in the process that needs it.
        super().__init__(
            f"{self._prefix}/{self._query}", auto_mkdir, **shared | {"asynchronous": True}
        )
        self.asynchronous = shared.get("asynchronous", False)

    @property
    def loop(self) -> Any:
        return get_loop()

    @property
    def fsid(self) -> str:
        return self._prefix

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return [_urls.path_of(it) for it in path] if isinstance(path, list) else _urls.path_of(path)

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        return _urls.options_of(path)

    def unstrip_protocol(self, name: str) -> str:
        return name if _urls.is_url(name) else self._prefix + _urls.path_of(name)

    info = _blocking(Operations._info)
    exists = _blocking(Operations._exists)
    lexists = _blocking(Operations._lexists)
    isfile = _blocking(Operations._isfile)
    isdir = _blocking(Operations._isdir)
    modified = _blocking(Operations._modified)
    ls = _blocking(Operations._ls)
    glob = _blocking(Operations._glob)
    du = _blocking(Operations._du)
    cat = _blocking(Operations._cat)
    cat_file = _blocking(Operations._cat_file)
    cat_ranges = _blocking(Operations._cat_ranges)
    read_into = _blocking(Operations._read_into)
    read_ranges_into = _blocking(Operations._read_ranges_into)
    touch = _blocking(Operations._touch)
    chmod = _blocking(Operations._chmod)
    symlink = _blocking(Operations._symlink)
    get_file = _blocking(Operations._get_file)
    put_file = _blocking(Operations._put_file)
    cp_file = _blocking(Operations._cp_file)
    mkdir = _blocking(Operations._mkdir)
    makedirs = _blocking(Operations._makedirs)
    rmdir = _blocking(Operations._rmdir)
    rm_file = _blocking(Operations._rm_file)
    rm = _blocking(Operations._rm)
    get = _on_loop("_get")
    put = _on_loop("_put")
    sizes = _on_loop("_sizes")
    _copy_on_loop = _on_loop("_copy")
    _pipe_on_loop = _on_loop("_pipe")

    def find(
        self,
        path: Path,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        """Every file below `path`. A folder that cannot be read is an error."""
        return block(self._find(path, maxdepth, withdirs, detail=detail))

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """Copies within the server. The data passes through this process."""
        self._copy_on_loop(path1, path2, recursive=recursive, maxdepth=maxdepth, **options)

    def pipe_file(self, path: Path, value: Any, mode: str = "overwrite", **_: Any) -> None:
        """Makes a file of `value`, which is any buffer, and commits it."""
        if not self._intrans:
            return block(self._pipe_file(path, value, mode))
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def pipe(self, path: Path | dict[Any, Any], value: Any = None, **options: Any) -> None:
        """As `pipe_file`, or for each item of a dictionary."""
        if isinstance(path, dict) and not self._intrans:
            self._pipe_on_loop(path, **options)
            return
        for name, data in path.items() if isinstance(path, dict) else [(path, value)]:
            self.pipe_file(name, data, **options)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Renames in one step. Patterns, lists and moves between exports copy and then remove."""
        if isinstance(path1, str | os.PathLike) and maxdepth is None:
            source, target = _urls.path_of(path1), _urls.path_of(path2)
            if source == target:
                return
            if not has_magic(source) or self.lexists(source):
                if os.fspath(path2).endswith("/") or self.isdir(target):
                    target = posixpath.join(target, posixpath.basename(source))
                try:
                    return block(self._replace(source, target))
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                path1, path2, recursive = source, target, True
        self.copy(path1, path2, recursive=recursive, maxdepth=maxdepth, on_error="raise")
        self.rm(path1, recursive=recursive, maxdepth=maxdepth)

    def created(self, path: Path) -> datetime:
        """The last change of its attributes, as fsspec gives for a local file."""
        return datetime.fromtimestamp(self.info(path)["created"], UTC)

    def _isfilestore(self) -> bool:
        return True

    def _open(
        self, path: Path, mode: str = "rb", autocommit: bool = True, **_: Any
    ) -> Reader | Writer | Editor:
        path = first = _urls.path_of(path)
        if not autocommit and "r" not in mode:
            if "a" in mode:
                raise ValueError("a transaction cannot append")
            if "x" in mode and self.lexists(path):
                raise FileExistsError(errno.EEXIST, "it already exists", path)
            first = posixpath.join(posixpath.dirname(path), f".wirefs-{secrets.token_hex(8)}")
        return buffered(block(self._open_file(first, mode)), self, path)

    async def open_async(self, path: Path, mode: str = "rb", **options: Any) -> AsyncFile:
        """A file whose `read`, `readinto`, `write`, `flush` and `close` are coroutines."""
        if options.get("compression"):
            raise ValueError("open_async cannot decompress")
        return await self._open_file(path, mode)

    def negotiated(self, path: Path) -> dict[str, Any]:
        """The `version`, `proto` and `nconnect` that serve `path`."""
        agreed = wait(self._server.negotiated(_urls.path_of(path)))
        return dict(zip(("version", "proto", "nconnect"), agreed, strict=True))

    def disconnect(self) -> None:
        """Ends the session, which equal file systems share. Close files first."""
        wait(self._server.disconnect())
