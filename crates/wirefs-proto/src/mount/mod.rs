//! The MOUNT protocol, version 3 (RFC 1813 Appendix I).
