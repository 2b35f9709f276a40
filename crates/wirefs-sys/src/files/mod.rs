//! System calls on files and credentials.
