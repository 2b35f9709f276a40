"""NFS for Python, over RDMA and TCP, with no mount: an fsspec file system for ``nfs://``."""

from wirefs._filesystem import NFSFileSystem

__all__ = ["NFSFileSystem"]
