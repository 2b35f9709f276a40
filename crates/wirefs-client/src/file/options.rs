//! How a file is to be opened.

/// Options for [`Client::open_with`](crate::Client::open_with). Every open file can be read, and
/// one that is created or truncated can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct OpenOptions {
    write: bool,
    pub(crate) create: bool,
    pub(crate) create_new: bool,
    pub(crate) truncate: bool,
    pub(crate) mode: u32,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self { write: false, create: false, create_new: false, truncate: false, mode: 0o644 }
    }
}

impl OpenOptions {
    /// Opens an existing file for reading.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows writing.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Creates the file if it does not exist.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Creates the file, and fails if the name exists, even as a symbolic link.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    /// Empties the file.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// The mode of a new file, `0o644` by default. No umask is applied.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    pub(crate) fn writes(self) -> bool {
        self.write || self.create || self.create_new || self.truncate
    }
}
