//! Users, groups, netgroups and host names, as the C library resolves them.
