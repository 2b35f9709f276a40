//! Finds names for inode numbers, among the descriptors that the process holds anyway.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::config::escaped;

const DESCRIPTORS_SEARCHED_MAX: usize = 8192;

#[derive(Default)]
pub(super) struct FileNames(HashMap<u64, Vec<PathBuf>>);

impl FileNames {
    /// Reads only procfs, so that a disk that hangs cannot hang a watcher.
    pub fn of_open_files() -> Self {
        let mut names = Self::default();
        let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        for descriptor in descriptors.take(DESCRIPTORS_SEARCHED_MAX) {
            let path = std::fs::read_link(descriptor.path()).ok().filter(|path| path.is_absolute());
            if let Some((path, inode)) = path.and_then(|it| Some((it, inode_of(&descriptor)?))) {
                names.0.entry(inode).or_default().push(path);
            }
        }
        names
    }

    /// The file's path, or else its export and inode number, as `find -inum` takes them.
    pub fn name(&self, export: Option<&Path>, inode: u64) -> String {
        let Some(export) = export else { return format!("inode {inode}") };
        match self.0.get(&inode).into_iter().flatten().find(|path| path.starts_with(export)) {
            Some(path) => escaped(path),
            None => format!("{} inode {inode}", escaped(export)),
        }
    }
}

fn inode_of(descriptor: &std::fs::DirEntry) -> Option<u64> {
    let info = Path::new("/proc/self/fdinfo").join(descriptor.file_name());
    let info = std::fs::read_to_string(info).ok()?;
    info.lines().find_map(|line| line.strip_prefix("ino:")?.trim().parse().ok())
}
