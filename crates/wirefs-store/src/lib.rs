//! Local files for the wirefs server: handles, credentials and the data path.
