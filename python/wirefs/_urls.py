"""`nfs://` URLs as fsspec has them: the path is taken as it stands, with no `%` escapes."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

OPTION = re.compile("[a-z_]+=[^/]*")


class PathOfUrl(str):
    """A path that was cut from a URL, which is `prefix + path + suffix`."""

    prefix = ""
    suffix = ""


def _split(url: str) -> tuple[str, str, str]:
    """The address, the path and the options. A `?` that no options follow is a wildcard."""
    rest, mark, query = url[len("nfs://") :].rpartition("?")
    if not mark or not all(map(OPTION.fullmatch, query.split("&"))):
        rest, query = url[len("nfs://") :], ""
    address, _, path = rest.partition("/")
    return address, "/" + path, query


def is_url(text: str) -> bool:
    return text[:6].lower() == "nfs://"


def path_of(location: str | os.PathLike[str]) -> str:
    """The absolute path, with no slash at its end."""
    text = os.fspath(location)
    if text[:1] == "/":
        return text if text[-1] != "/" else text.rstrip("/") or "/"
    if not is_url(text):
        return "/" + text.rstrip("/")
    address, rest, query = _split(text)
    path = PathOfUrl(rest.rstrip("/") or "/")
    path.prefix, path.suffix = f"nfs://{address}", query and f"?{query}"
    return path


def options_of(url: str) -> dict[str, Any]:
    if not is_url(url):
        return {}
    address, _, query = _split(url)
    parts = urlsplit(f"nfs://{address}")
    if parts.username is not None:
        raise ValueError("NFS has no user name or password")
    options: dict[str, Any] = {"host": parts.hostname, "port": parts.port}
    for key, value in parse_qsl(query, keep_blank_values=True):
        options[key] = [*options.get(key, []), value] if key == "rail" else value
    return {key: value for key, value in options.items() if value is not None}


def address_of(host: str, port: int | None) -> str:
    host = host.strip("[]")
    return (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")


def query_of(options: dict[str, Any]) -> str:
    given = {key: value for key, value in options.items() if value is not None}
    return f"?{urlencode(given, doseq=True)}" if given else ""
