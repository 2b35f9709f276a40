//! The wirefs doctor: says where a file system loses speed.
