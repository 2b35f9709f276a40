//! The MOUNT program (RFC 1813 Appendix I).
