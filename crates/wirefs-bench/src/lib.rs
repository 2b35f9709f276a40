//! Workloads and their statistics for wirefs.
