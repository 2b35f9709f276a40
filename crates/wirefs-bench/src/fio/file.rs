//! The syntax of a job file: sections, comments, variables and includes.

use std::path::Path;
use std::{env, fs};

use crate::cache::memory_bytes;
use crate::error::{Context, Error, Result};

const MAX_INCLUDE_DEPTH: u32 = 8;
/// Far above any job file, and a guard against being handed a data file.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// One option, from a file or the command line.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    /// The file and line. `None` on the command line.
    pub origin: Option<String>,
    pub name: String,
    pub value: Option<String>,
    /// Variables in the line that are not set, and so read as nothing.
    pub unset_variables: Vec<String>,
}

pub(super) struct Section {
    pub origin: String,
    pub name: String,
    pub settings: Vec<Setting>,
}

pub(super) fn read(path: &Path) -> Result<Vec<Section>> {
    let mut sections = Vec::new();
    read_into(path, &mut sections, 0).map(|()| sections)
}

fn read_into(path: &Path, sections: &mut Vec<Section>, depth: u32) -> Result<()> {
    let text = text_of(path).doing(|| format!("read the job file {}", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let origin = format!("{}:{}", path.display(), index + 1);
        let invalid = |problem: &str| Err(Error::Invalid(format!("{origin}: {problem}")));
        let line = line.split([';', '#']).next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        if line.contains(|next: char| next.is_control() && next != '\t') {
            return invalid("this holds control codes; save the file as plain UTF-8 text");
        }
        let (line, unset_variables) = substitute(line);
        if let Some(header) = line.strip_prefix('[') {
            match header.strip_suffix(']').map(str::trim) {
                Some(name) if !name.is_empty() => {
                    sections.push(Section { origin, name: name.into(), settings: Vec::new() });
                }
                _ => return invalid("a section starts with a line like [name]"),
            }
        } else if let Some(("include", included)) = line.split_once(char::is_whitespace) {
            if depth == MAX_INCLUDE_DEPTH {
                return invalid("includes nest too deeply; does a file include itself?");
            }
            read_into(&path.with_file_name(included.trim()), sections, depth + 1)?;
        } else {
            let Some(section) = sections.last_mut() else {
                return invalid("this comes before the first [section]");
            };
            let (name, value) = line.split_once('=').unzip();
            let name = name.unwrap_or(&line).trim().to_ascii_lowercase();
            let (origin, value) = (Some(origin), value.map(String::from));
            section.settings.push(Setting { origin, name, value, unset_variables });
        }
    }
    Ok(())
}

fn text_of(path: &Path) -> std::io::Result<String> {
    use std::io::Read;
    let mut bytes = Vec::new();
    if fs::File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)? as u64 == MAX_FILE_BYTES
    {
        return Err(std::io::ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Replaces `${NAME}` and fio's keywords, and lists the variables that are not set.
fn substitute(line: &str) -> (String, Vec<String>) {
    let (mut done, mut unset, mut rest) = (String::new(), Vec::new(), line);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        done += before;
        match env::var(name) {
            Ok(value) => done += &value,
            Err(_) => unset.push(name.to_owned()),
        }
        rest = after;
    }
    done += rest;
    if done.contains('$') {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        done = done
            .replace("$ncpus", &cores.to_string())
            .replace("$pagesize", &rustix::param::page_size().to_string())
            .replace("$mb_memory", &(memory_bytes() >> 20).to_string());
    }
    (done, unset)
}
