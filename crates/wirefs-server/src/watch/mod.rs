//! Metrics and the control socket.
