//! Starts, reloads and stops a server.
