//! An `nfs://` target, through the wirefs client.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::folder::{Folder, Purpose};

pub(crate) fn open(url: &str, _: Purpose) -> Result<(Box<dyn Folder>, Option<PathBuf>)> {
    Err(Error::Invalid(format!("{url}: this build cannot load URLs; mount the export instead")))
}
