"""The file system's operations, as the coroutines that fsspec builds on."""

from __future__ import annotations

import errno
import multiprocessing.util
import os
import posixpath
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from glob import has_magic
from typing import Any, BinaryIO

from fsspec.asyn import AsyncFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK

from wirefs import _native
from wirefs._buffers import as_buffer
from wirefs._files import AsyncFile
from wirefs._urls import PathOfUrl, path_of
from wirefs._waiting import each_finished, finished

Path = str | os.PathLike[str]
Info = dict[str, Any]
Range = tuple[str, int | None, int | None]

COPY_BYTES = 4 << 20
MISSING = (FileNotFoundError, NotADirectoryError)

_processes: set[int] = set()


def _raising(results: Iterable[Any]) -> None:
    for result in results:
        if isinstance(result, OSError):
            raise result


def _umask() -> int:
    # os.umask would change it for a moment, under other threads.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))


class Operations(AsyncFileSystem):  # type: ignore[misc]
    def __init__(self, url: str, auto_mkdir: bool, **options: Any) -> None:
        self._native, self.auto_mkdir, self._allowed = _native.Server(url), auto_mkdir, ~_umask()
        super().__init__(**options)

    @property
    def _server(self) -> _native.Server:
        if os.getpid() not in _processes:
            _processes.add(os.getpid())
            if multiprocessing.parent_process() is not None:
                # A worker ends with os._exit, past the interpreter's own clean-up.
                multiprocessing.util.Finalize(None, _native.disconnect_all, exitpriority=-100)
        return self._native

    async def _info(self, /, path: Path, **_: Any) -> Info:
        return await finished(self._server.info(path_of(path)))

    async def _kind(self, path: Path) -> str | None:
        """Only a missing name counts as missing: a lost server is an error."""
        try:
            return str((await self._info(path))["type"])
        except MISSING:
            return None

    async def _exists(self, /, path: Path, **_: Any) -> bool:
        return await self._kind(path) not in (None, "link")

    async def _lexists(self, /, path: Path, **_: Any) -> bool:
        return await self._kind(path) is not None

    async def _isfile(self, /, path: Path) -> bool:
        return await self._kind(path) == "file"

    async def _isdir(self, /, path: Path) -> bool:
        return await self._kind(path) == "directory"

    async def _modified(self, /, path: Path) -> datetime:
        return datetime.fromtimestamp((await self._info(path))["mtime"], UTC)

    async def _ls(self, /, path: Path, detail: bool = True, **_: Any) -> list[Any]:
        entries = await finished(self._server.list(path_of(path)))
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    async def _find(
        self, path: Path, maxdepth: int | None = None, withdirs: bool = False, **options: Any
    ) -> Any:
        """Lists many folders at once. One that cannot be read is an error, and not a gap."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        try:
            top = await self._info(path)
        except MISSING:
            return {} if options.get("detail") else []
        found, depth = {top["name"]: top}, 0
        # Each folder to list, and those above it, to which a link may lead back.
        level = (
            {top["name"]: frozenset({(top["dev"], top["ino"])})}
            if top["type"] == "directory"
            else {}
        )
        while level and (maxdepth is None or depth < maxdepth):
            above, level, depth = level, {}, depth + 1
            async for folder, entries in each_finished(self._server.list, above):
                if isinstance(entries, OSError):
                    _raising([] if isinstance(entries, MISSING) else [entries])
                    continue
                for entry in entries:
                    found[entry["name"]] = entry
                    if entry["type"] == "directory":
                        identity = entry["dev"], entry["ino"]
                        if not (entry["islink"] and identity in above[folder]):
                            level[entry["name"]] = above[folder] | {identity}
        names = sorted(name for name, it in found.items() if withdirs or it["type"] != "directory")
        return {name: found[name] for name in names} if options.get("detail") else names

    async def _glob(self, /, path: Path, maxdepth: int | None = None, **options: Any) -> Any:
        matches = await super()._glob(os.fspath(path), maxdepth, **options)
        if isinstance(path, PathOfUrl) and options.get("detail"):
            # Hugging Face datasets makes URLs of these names, and would lose the server.
            return {path.prefix + name + path.suffix: info for name, info in matches.items()}
        return matches

    async def _du(
        self, /, path: Path, total: bool = True, maxdepth: int | None = None, **options: Any
    ) -> Any:
        found = await self._find(path, maxdepth, options.get("withdirs", False), detail=True)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    async def _fetch(self, ranges: list[Range]) -> list[Any]:
        results: list[Any] = await finished(self._server.fetch(ranges))
        blanks: dict[int, _native.Blank] = {}

        def read_large(index: int) -> _native.Call[int]:
            file: _native.File
            file, offset, length = results[index]
            blanks[index] = _native.Blank(length)
            return file.read_into(blanks[index], offset)

        large = [index for index, result in enumerate(results) if type(result) is tuple]
        async for index, count in each_finished(read_large, large):
            results[index] = count if isinstance(count, OSError) else blanks[index].finish(count)
        return results

    async def _cat_file(
        self, /, path: Path, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        results = await self._fetch([(path_of(path), start, end)])
        _raising(results)
        data: bytes = results[0]
        return data

    async def _cat(
        self, /, path: Path | list[Any], recursive: bool = False, on_error: str = "raise", **_: Any
    ) -> Any:
        given = [path_of(it) for it in path] if isinstance(path, list) else [path_of(path)]
        paths = given
        if recursive or has_magic("".join(given)):
            paths = await self._expand_path(given, recursive=recursive)
        results = await self._fetch([(it, None, None) for it in paths])
        # A folder that a pattern or a walk has found has no contents to give.
        named = set(given) if paths is not given and not recursive else set()
        found = {
            name: result
            for name, result in zip(paths, results, strict=True)
            if paths is given or name in named or not isinstance(result, IsADirectoryError)
        }
        if on_error == "raise":
            _raising(found.values())
        if not isinstance(path, list) and list(found) == given:
            return found[given[0]]
        if on_error == "omit":
            return {name: it for name, it in found.items() if not isinstance(it, OSError)}
        return found

    async def _cat_ranges(
        self,
        /,
        paths: Sequence[Path],
        starts: int | Sequence[int | None] | None,
        ends: int | Sequence[int | None] | None,
        max_gap: int | None = None,
        on_error: str = "return",
        **_: Any,
    ) -> list[Any]:
        if not isinstance(paths, list):
            raise TypeError("paths must be a list")
        starts = list(starts) if isinstance(starts, Iterable) else [starts] * len(paths)
        ends = list(ends) if isinstance(ends, Iterable) else [ends] * len(paths)
        results = await self._fetch(list(zip(map(path_of, paths), starts, ends, strict=True)))
        _raising(results if on_error != "return" else [])
        return results

    async def _read_into(self, /, path: Path, buffer: Any, offset: int = 0) -> int:
        """Fills `buffer` from `offset`, and returns the count: less only at the end of the file."""
        return (await self._read_ranges_into([(path, offset, buffer)]))[0]

    async def _read_ranges_into(self, /, ranges: Iterable[tuple[Path, int, Any]]) -> list[int]:
        """As `read_into`, for many `(path, offset, buffer)` at once."""
        targets = [(path_of(path), offset, as_buffer(buffer)) for path, offset, buffer in ranges]
        counts: list[Any] = await finished(self._server.fill(targets))
        _raising(counts)
        return counts

    async def _open_file(self, path: Path, mode: str, makes_parents: bool = False) -> AsyncFile:
        letters = mode.replace("b", "", 1)
        if letters.removesuffix("+") not in ("r", "w", "x", "a") or letters == mode:
            raise ValueError(f"invalid mode: {mode!r}")
        file = AsyncFile(self._server, path_of(path), letters[0] + "b" + letters[1:])
        try:
            return await file.open(0o666 & self._allowed)
        except FileNotFoundError:
            if letters[0] == "r" or not (makes_parents or self.auto_mkdir):
                raise
        await self._makedirs(posixpath.dirname(file.path), exist_ok=True)
        return await file.open(0o666 & self._allowed)

    async def _pipe_file(self, path: Path, value: Any, mode: str = "overwrite", **_: Any) -> None:
        path, how = path_of(path), "x" if mode == "create" else "w"
        if self.auto_mkdir:
            await self._makedirs(posixpath.dirname(path), exist_ok=True)
        await finished(self._server.store(path, as_buffer(value), how, 0o666 & self._allowed))

    async def _touch(self, /, path: Path, truncate: bool = True, **_: Any) -> None:
        await (await self._open_file(path, "wb" if truncate else "ab")).close()
        await finished(self._server.change(path_of(path), None))

    async def _chmod(self, /, path: Path, mode: int) -> None:
        await finished(self._server.change(path_of(path), mode))

    async def _symlink(self, /, target: Path, path: Path) -> None:
        await finished(self._server.symlink(path_of(path), os.fspath(target)))

    async def _get_file(
        self, /, rpath: Path, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        output = options.get("outfile") or (lpath if hasattr(lpath, "write") else None)
        try:
            source = await self._open_file(rpath, "rb")
        except IsADirectoryError:
            return os.makedirs(lpath, exist_ok=True)

        async def pour(output: BinaryIO) -> None:
            callback.set_size(source.size)
            while data := await source.read(COPY_BYTES):
                output.write(data)
                callback.relative_update(len(data))

        async with source:
            if output is not None:
                return await pour(output)
            os.makedirs(os.path.dirname(os.path.abspath(lpath)), exist_ok=True)
            with open(lpath, "wb") as output:
                await pour(output)

    async def _put_file(
        self,
        /,
        lpath: Path,
        rpath: Path,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **_: Any,
    ) -> None:
        if os.path.isdir(lpath):
            return await self._makedirs(rpath, exist_ok=True)
        with open(lpath, "rb") as source:
            callback.set_size(os.fstat(source.fileno()).st_size)
            async with await self._open_file(
                rpath, "xb" if mode == "create" else "wb", True
            ) as copy:
                while data := source.read(COPY_BYTES):
                    callback.relative_update(await copy.write(data))

    async def _cp_file(self, /, path1: Path, path2: Path, **_: Any) -> None:
        try:
            source = await self._open_file(path1, "rb")
        except IsADirectoryError:
            return await self._makedirs(path2, exist_ok=True)
        async with source:
            if await self._exists(path2):
                other = await self._info(path2)
                if all(other[key] == source.details[key] for key in ("dev", "ino")):
                    raise OSError(errno.EINVAL, "it is the same file as its copy", source.path)
            async with await self._open_file(path2, "wb", True) as copy:
                while data := await source.read(COPY_BYTES):
                    await copy.write(data)

    async def _replace(self, path: Path, to: Path) -> None:
        await finished(self._server.rename(path_of(path), path_of(to)))

    async def _mv_file(self, path1: Path, path2: Path) -> None:
        await self._replace(path1, path2)

    async def _mkdir(self, /, path: Path, create_parents: bool = True, **_: Any) -> None:
        path = path_of(path)
        try:
            await finished(self._server.make_folder(path, 0o777 & self._allowed))
        except FileNotFoundError:
            if not create_parents or path == "/":
                raise
            await self._makedirs(posixpath.dirname(path), exist_ok=True)
            await self._mkdir(path, create_parents=False)
        except OSError as error:
            # The folder above an export is read-only or hidden, and a server may say that first.
            if error.errno in (errno.EROFS, errno.EACCES, errno.EINVAL) and await self._exists(
                path
            ):
                raise FileExistsError(errno.EEXIST, "it already exists", path) from None
            raise

    async def _makedirs(self, /, path: Path, exist_ok: bool = False) -> None:
        if exist_ok and await self._isdir(path):
            return
        try:
            await self._mkdir(path)
        except FileExistsError:
            if not (exist_ok and await self._isdir(path)):
                raise

    async def _rmdir(self, /, path: Path) -> None:
        await finished(self._server.remove_folder(path_of(path)))

    async def _rm_file(self, /, path: Path, **_: Any) -> None:
        await finished(self._server.remove_file(path_of(path)))

    async def _rm(
        self,
        /,
        path: Path | list[Any],
        recursive: bool = False,
        maxdepth: int | None = None,
        **_: Any,
    ) -> None:
        """Follows no link. A name that exists is not taken for a pattern."""
        paths: list[str] = []
        for given in map(path_of, path if isinstance(path, list) else [path]):
            is_pattern = has_magic(given) and not await self._lexists(given)
            paths += await self._expand_path(given) if is_pattern else [given]
        # What is inside a folder goes before the folder.
        folders = []
        async for name, result in each_finished(self._server.remove_file, sorted(set(paths))[::-1]):
            if recursive and isinstance(result, OSError) and await self._is_real_folder(name):
                folders.append(name)
            else:
                _raising([result])
        for folder in folders:
            await self._remove_tree(folder, maxdepth)

    async def _is_real_folder(self, path: str) -> bool:
        return await self._isdir(path) and not (await self._info(path))["islink"]

    async def _remove_tree(self, path: str, maxdepth: int | None) -> bool:
        """Returns whether it is gone, which `maxdepth` may prevent."""
        entries = await self._ls(path)
        folders = {it["name"] for it in entries if it["type"] == "directory" and not it["islink"]}
        files = [it["name"] for it in entries if it["name"] not in folders]
        async for _, result in each_finished(self._server.remove_file, files):
            _raising([] if isinstance(result, FileNotFoundError) else [result])
        deeper = None if maxdepth is None else maxdepth - 1
        gone = [deeper != 0 and await self._remove_tree(folder, deeper) for folder in folders]
        if all(gone):
            await self._rmdir(path)
        return all(gone)
