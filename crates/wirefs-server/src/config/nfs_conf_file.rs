//! The syntax of nfs.conf(5): sections, quotes, comments, includes and variables.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::problem::{Origin, Problem};
use super::text;

/// How many files one configuration may include. It also ends a file that includes itself.
const INCLUDES_MAX: usize = 64;

/// The outside world, as a file may refer to it.
pub(super) struct Surroundings<'a> {
    pub read: &'a dyn Fn(&Path) -> io::Result<Vec<u8>>,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

/// The last value given to each key, by lower-case section and key.
pub(super) struct Values<'a> {
    surroundings: Surroundings<'a>,
    values: BTreeMap<(String, String), (String, Origin)>,
    /// The settings that could not be read.
    pub malformed: BTreeMap<(String, String), Origin>,
    includes: usize,
    pub problems: Vec<Problem>,
}

impl<'a> Values<'a> {
    pub fn new(surroundings: Surroundings<'a>) -> Self {
        Self {
            surroundings,
            values: BTreeMap::new(),
            malformed: BTreeMap::new(),
            includes: 0,
            problems: Vec::new(),
        }
    }

    /// Reads one file, starting in `section`.
    pub fn read(&mut self, file: &Path, section: Option<&str>) -> io::Result<()> {
        let bytes = (self.surroundings.read)(file)?;
        let lines = text::lines(&bytes).map_err(io::Error::other)?;
        let file: Arc<Path> = file.into();
        let mut section = section.map(str::to_owned);
        let mut statement = String::new();
        for line in &lines {
            statement += String::from_utf8_lossy(line.text).trim();
            if statement.ends_with('\\') && line.number < lines.len() {
                statement.pop();
                continue;
            }
            let origin = Origin::Line(file.clone(), line.number);
            if let Err(message) = self.statement(&statement, &mut section, &file, &origin) {
                self.problems.push(origin.malformed(message));
                let key = statement.split(['=', ' ', '\t', ':']).next().unwrap_or_default();
                let setting = (section.clone().unwrap_or_default(), key.to_ascii_lowercase());
                self.malformed.insert(setting, origin);
            }
            statement.clear();
        }
        Ok(())
    }

    fn statement(
        &mut self,
        line: &str,
        section: &mut Option<String>,
        file: &Path,
        origin: &Origin,
    ) -> Result<(), String> {
        if line.is_empty() || line.starts_with(['#', ';']) {
            return Ok(());
        }
        if let Some(rest) = line.strip_prefix('[') {
            *section = rest.split(']').next().map(|name| name.trim().to_ascii_lowercase());
            return if rest.contains(']') {
                Ok(())
            } else {
                Err("this section name lacks its `]`".into())
            };
        }
        let (key, value) = line
            .split_once('=')
            .ok_or_else(|| format!("expected `name = value` or `[section]`, not {line:?}"))?;
        let (key, value) = (key.trim().to_ascii_lowercase(), unquote(value.trim())?);
        match section {
            _ if value.is_empty() => {}
            _ if key == "include" => self.include(value, section.as_deref(), file, origin)?,
            Some(section) => {
                self.values.insert((section.clone(), key), (value.to_owned(), origin.clone()));
            }
            None => self.problems.push(
                origin.warning(format!("{key:?} is ignored: it stands before any [section]")),
            ),
        }
        Ok(())
    }

    fn include(
        &mut self,
        name: &str,
        section: Option<&str>,
        from: &Path,
        origin: &Origin,
    ) -> Result<(), String> {
        self.includes += 1;
        if self.includes > INCLUDES_MAX {
            return Err(format!("over {INCLUDES_MAX} includes; does a file include itself?"));
        }
        let optional = name.strip_prefix('-');
        let file = from.with_file_name("").join(optional.unwrap_or(name));
        let Err(error) = self.read(&file, section) else { return Ok(()) };
        let message = format!("cannot include {}: {error}", text::escaped(&file));
        if error.kind() != io::ErrorKind::NotFound {
            self.problems.push(origin.fatal(message));
        } else if optional.is_none() {
            self.problems.push(origin.warning(message));
        }
        Ok(())
    }

    /// A value, with `$name` replaced. The process's environment beats `[environment]`.
    pub fn get(&mut self, section: &str, key: &str) -> Option<(String, Origin)> {
        let (value, origin) = self.values.get(&(section.to_owned(), key.to_owned()))?.clone();
        let Some(name) = value.strip_prefix('$') else { return Some((value, origin)) };
        let in_file = self.values.get(&("environment".to_owned(), name.to_ascii_lowercase()));
        let found = (self.surroundings.variable)(name)
            .filter(|value| !value.is_empty())
            .or_else(|| in_file.map(|(value, _)| value.clone()));
        if found.is_none() {
            self.problems
                .push(origin.warning(format!("{value:?} is not set, so `{key}` is ignored")));
        }
        Some((found?, origin))
    }

    pub fn mistake_in(&self, section: &str, key: &str) -> Option<Origin> {
        self.malformed.get(&(section.to_owned(), key.to_owned())).cloned()
    }

    pub fn keys(&self, section: &str) -> Vec<(String, Origin)> {
        let in_section = self.values.iter().filter(|((name, _), _)| name == section);
        in_section.map(|((_, key), (_, origin))| (key.clone(), origin.clone())).collect()
    }
}

fn unquote(value: &str) -> Result<&str, String> {
    for quote in ['"', '\''] {
        if let Some(rest) = value.strip_prefix(quote) {
            let (inside, _) = rest.split_once(quote).ok_or("a quotation mark is not closed")?;
            return Ok(inside);
        }
    }
    let starts_word = |at: &usize| *at == 0 || value[..*at].ends_with(char::is_whitespace);
    let comment = value.match_indices(['#', ';']).map(|(at, _)| at).find(starts_word);
    Ok(value[..comment.unwrap_or(value.len())].trim_end())
}
