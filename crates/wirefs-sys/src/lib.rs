//! Aligned buffer pools and system calls for wirefs.

pub mod accounts;
pub mod files;
pub mod ring;
