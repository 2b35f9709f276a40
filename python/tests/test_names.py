"""Names, attributes and errors."""

import errno
import os
from collections.abc import Callable

import fsspec
import pytest
from sites import Server, Site


def test_each_error_is_the_local_one_and_has_the_path(site: Site) -> None:
    fs = site.fs
    fs.mkdir(site / "folder")
    fs.pipe(site / "folder/file", b"")
    fs.symlink("loop", site / "loop")
    cases: list[tuple[Callable[[str], object], str, int]] = [
        (fs.cat_file, "missing", errno.ENOENT),
        (fs.info, "folder/file/below", errno.ENOTDIR),
        (fs.cat_file, "folder", errno.EISDIR),
        (fs.cat_file, "loop", errno.ELOOP),
        (fs.rmdir, "folder", errno.ENOTEMPTY),
        (fs.rm, "folder", errno.EISDIR),
        (fs.mkdir, "folder", errno.EEXIST),
        (fs.touch, "n" * 300, errno.ENAMETOOLONG),
        (lambda path: fs.open(path, "xb"), "folder/file", errno.EEXIST),
        (lambda path: fs.open(path, "wb"), "missing/file", errno.ENOENT),
    ]
    for call, name, number in cases:
        with pytest.raises(OSError) as raised:
            call(site / name)
        assert (raised.value.errno, raised.value.filename) == (number, site / name)
        assert type(raised.value) is type(OSError(number, ""))


def test_a_lost_server_is_not_a_missing_file(server: Server) -> None:
    server.kill()
    for call in (server.filesystem().exists, server.filesystem().find):
        with pytest.raises(ConnectionRefusedError):
            call(server.export)


def test_wrong_options_are_named_before_anything_is_sent() -> None:
    with pytest.raises(ValueError, match="no server is named"):
        fsspec.filesystem("nfs")
    with pytest.raises(ValueError, match="vers=3: no such option"):
        fsspec.filesystem("nfs", host="127.0.0.1", vers=3)


def test_a_name_is_taken_as_it_stands(site: Site) -> None:
    names = sorted(["a b", "100%25", "#1", "größe", "why?", "[x]"])
    for name in names:
        with fsspec.open(site.url(name), "wb", expand=False) as file:
            file.write(name.encode())
    assert sorted(os.listdir(site.local)) == names
    assert site.fs.ls(site.path, detail=False) == [site / name for name in names]
    site.fs.rm(site / "[x]")
    assert not site.fs.exists(site / "[x]")


def test_a_name_need_not_be_utf_8(server: Server) -> None:
    name = server.export / os.fsdecode(b"\xff")
    server.filesystem().pipe_file(name, b"data")
    assert os.listdir(os.fsencode(server.export)) == [b"\xff"]
    assert server.filesystem().ls(server.export, detail=False) == [str(name)]


def test_info_agrees_with_the_disk(site: Site) -> None:
    site.fs.pipe(site / "file", b"12345")
    site.fs.chmod(site / "file", 0o640)
    site.fs.symlink("file", site / "link")
    info, disk = site.fs.info(site / "link"), os.stat(site.local / "file")
    assert (info["type"], info["islink"], info["size"]) == ("file", True, 5)
    assert (info["mode"], info["ino"]) == (0o100640, disk.st_ino)
    assert info["mtime"] == pytest.approx(disk.st_mtime, abs=1e-3)


def test_walking_ends_at_a_loop_and_removing_follows_no_link(site: Site) -> None:
    site.fs.makedirs(site / "tree/inner")
    site.fs.makedirs(site / "outside")
    site.fs.pipe({site / "tree/inner/file": b"1", site / "outside/kept": b"22"})
    site.fs.symlink("..", site / "tree/inner/up")
    site.fs.symlink("../outside", site / "tree/out")
    assert site.fs.find(site / "tree") == [site / "tree/inner/file", site / "tree/out/kept"]
    assert site.fs.du(site / "tree") == 3
    site.fs.rm(site / "tree", recursive=True)
    assert site.fs.find(site.path) == [site / "outside/kept"]


def test_a_move_is_a_rename_and_a_copy_spares_its_source(site: Site) -> None:
    site.fs.pipe(site / "old", b"data")
    before = site.fs.info(site / "old")["ino"]
    site.fs.mv(site / "old", site / "new")
    assert site.fs.info(site / "new")["ino"] == before and not site.fs.exists(site / "old")
    site.fs.symlink("new", site / "link")
    with pytest.raises(OSError, match="same file"):
        site.fs.cp_file(site / "new", site / "link")
    assert site.fs.cat(site / "new") == b"data"
