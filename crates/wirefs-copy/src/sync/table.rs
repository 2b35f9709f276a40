//! The names in one folder of the destination, to be matched with the source's as those are listed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::partial::{self, Partial};
use crate::entry::Entry;
use crate::failure::{At, Result};
use crate::info::Info;

/// Names lie end to end in one allocation, since a folder may hold millions.
#[derive(Default)]
pub(crate) struct Table {
    names: Vec<u8>,
    /// In the order of their names.
    rows: Vec<Row>,
    /// By the hash of their final name.
    partials: HashMap<u64, Vec<(Partial, Info)>>,
}

struct Row {
    name_start: usize,
    name_len: u32,
    is_matched: bool,
    info: Info,
}

impl Row {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.name_start..][..self.name_len as usize]
    }
}

impl Table {
    /// Lists the folder that holds `entry`, or that it is if it has been entered.
    pub async fn read(entry: &Entry) -> Result<Self> {
        let (mut listing, mut table) = (entry.list().await?, Self::default());
        loop {
            let entries = listing.next().await.at(&entry.shown)?;
            if entries.is_empty() {
                table.rows.sort_unstable_by_key(|row| row.name(&table.names));
                // A folder that changes while it is listed may show a name twice.
                table.rows.dedup_by_key(|row| row.name(&table.names));
                return Ok(table);
            }
            for (name, info) in entries {
                if let Some(partial) = Partial::parse(&name).filter(|_| !info.is_dir()) {
                    table.partials.entry(partial.name).or_default().push((partial, info));
                    continue;
                }
                let (name_start, name_len) = (table.names.len(), name.len() as u32);
                table.names.extend_from_slice(name.as_bytes());
                table.rows.push(Row { name_start, name_len, is_matched: false, info });
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.partials.is_empty()
    }

    /// What has the name, which then no longer counts as unmatched.
    pub(super) fn take(&mut self, name: &OsStr) -> Option<Info> {
        let at = self.rows.binary_search_by(|row| row.name(&self.names).cmp(name.as_bytes()));
        let row = &mut self.rows[at.ok()?];
        row.is_matched = true;
        Some(row.info)
    }

    pub fn unmatched(&self) -> impl Iterator<Item = (&OsStr, &Info)> {
        let rows = self.rows.iter().filter(|row| !row.is_matched);
        rows.map(|row| (OsStr::from_bytes(row.name(&self.names)), &row.info))
    }

    /// The unfinished copies that were to get `name`.
    pub(super) fn take_partials(&mut self, name: &OsStr) -> Vec<(Partial, Info)> {
        match self.partials.is_empty() {
            true => Vec::new(),
            false => self.partials.remove(&partial::hash(name.as_bytes())).unwrap_or_default(),
        }
    }

    pub(super) fn take_other_partials(&mut self) -> Vec<Partial> {
        self.partials.drain().flat_map(|(_, left)| left).map(|(partial, _)| partial).collect()
    }
}
