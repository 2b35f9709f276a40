//! The exports file and nfs.conf.
