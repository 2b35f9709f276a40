//! The NFSv3 front end (RFC 1813).
