"""The tests that fsspec ships for every file system."""

import fsspec
import pytest
from fsspec.tests import abstract
from sites import Site
from wirefs import NFSFileSystem


class Fixtures(abstract.AbstractFixtures):  # type: ignore[misc]
    @pytest.fixture
    def fs(self, site: Site) -> NFSFileSystem:
        # The suite writes into folders that it has not made, also on a local disk.
        fs: NFSFileSystem = fsspec.url_to_fs(site.url(""), auto_mkdir=True)[0]
        return fs

    @pytest.fixture
    def fs_path(self, site: Site) -> str:
        return site.path


class TestCopy(abstract.AbstractCopyTests, Fixtures):  # type: ignore[misc]
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):  # type: ignore[misc]
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):  # type: ignore[misc]
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):  # type: ignore[misc]
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):  # type: ignore[misc]
    pass
