//! Registration with the local rpcbind (RFC 1833).
