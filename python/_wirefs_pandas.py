"""Lets pandas hand `nfs://` URLs to fsspec. `wirefs.pth` imports this as Python starts.

pandas gives every scheme that `urllib.parse` has heard of to `urlopen`, which cannot open this one.
It does so before it would ask fsspec, and so before anything would import `wirefs`.
"""

import sys


class _Watcher:
    """Finds no module. pandas imports many after the one that lists its schemes."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("pandas."):
            schemes: set[str] = getattr(sys.modules.get("pandas.io.common"), "_VALID_URLS", set())
            schemes.discard("nfs")


sys.meta_path.insert(0, _Watcher())
