"""The server under test: `$WIREFS serve`, or with WIREFS_TEST_URL any other.

WIREFS_TEST_URL names an exported folder, and WIREFS_TEST_FOLDER is where this host has it.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import fsspec
import pytest
from sites import Server, Site, serving


@pytest.fixture
def server() -> Iterator[Server]:
    """One that the test may pause or kill."""
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def export() -> Iterator[tuple[str, Path]]:
    if url := os.environ.get("WIREFS_TEST_URL"):
        yield url, Path(os.environ["WIREFS_TEST_FOLDER"])
    else:
        with serving() as server:
            yield f"{server.address}{server.export}?mount_port={server.port}", server.export


@pytest.fixture(params=os.environ.get("WIREFS_TEST_VERSIONS", "4.2 3").split())
def site(request: pytest.FixtureRequest, export: tuple[str, Path]) -> Iterator[Site]:
    url, folder = export
    url += f"{'&' if '?' in url else '?'}version={request.param}"
    fs, path = fsspec.url_to_fs(url)
    # Through the server, which may not notice at once what is done behind its back.
    name = os.urandom(6).hex()
    fs.mkdir(f"{path}/{name}")
    yield Site(fs, f"{path}/{name}", folder / name, url[url.index("?") :])
    shutil.rmtree(folder / name, ignore_errors=True)
