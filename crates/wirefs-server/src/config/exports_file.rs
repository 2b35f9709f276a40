//! The syntax of exports(5).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::problem::{Place, Problem};
use super::text::{self, escaped};
use super::{Client, Options};

/// One path, one client and its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub path: PathBuf,
    pub client: Client,
    pub options: Options,
    pub place: Place,
}

struct Word {
    bytes: Vec<u8>,
    place: Place,
}

/// Reads the entries of one file. `file` only names it in problems.
pub(super) fn parse(file: &Path, text: &[u8], problems: &mut Vec<Problem>) -> Vec<Entry> {
    let file: Arc<Path> = file.into();
    let lines = text::lines(text).unwrap_or_else(|message| {
        problems.push(Place::Line(file.clone(), 1).fatal(message));
        Vec::new()
    });
    let mut entries = Vec::new();
    let mut words = Vec::new();
    let mut blank_cr_line: Option<Place> = None;
    let mut warned_of_blank = false;
    for line in &lines {
        let place = Place::Line(file.clone(), line.number);
        let continued = split(line.text, &place, &mut words).unwrap_or_else(|problem| {
            problems.push(problem);
            words.clear();
            false
        });
        if line.ends_in_cr && line.text.trim_ascii().is_empty() {
            blank_cr_line.get_or_insert(place.clone());
        }
        if let Some(blank) =
            blank_cr_line.as_ref().filter(|_| !words.is_empty() && !warned_of_blank)
        {
            warned_of_blank = true;
            problems.push(blank.warning(
                "exportfs would stop at this blank line, which ends in CR LF; wirefs reads on",
            ));
        }
        if continued && (line.ends_in_cr || !line.text.ends_with(b"\\")) {
            problems.push(place.warning(
                "exportfs would not continue this line, since CR or a space follows the \
                 backslash; wirefs does",
            ));
        }
        if !continued || line.number == lines.len() {
            if let Err(problem) = parse_entries(&words, &mut entries, problems) {
                problems.push(problem);
            }
            words.clear();
        }
    }
    entries
}

/// Adds the words of one line, and says whether the next line continues it.
fn split(line: &[u8], place: &Place, words: &mut Vec<Word>) -> Result<bool, Problem> {
    let mut rest = line.trim_ascii();
    loop {
        rest = rest.trim_ascii_start();
        match rest {
            [] | [b'#', ..] => return Ok(false),
            [b'\\'] => return Ok(true),
            _ => {}
        }
        let mut bytes = Vec::new();
        let mut quoted = false;
        loop {
            rest = match rest {
                [] if quoted => return Err(place.fatal("a quotation mark is not closed")),
                [] => break,
                [b'\\'] if !quoted => break,
                [space, ..] if space.is_ascii_whitespace() && !quoted => break,
                [b'"', rest @ ..] => {
                    quoted = !quoted;
                    rest
                }
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                    bytes.push((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'));
                    rest
                }
                [byte, rest @ ..] => {
                    bytes.push(*byte);
                    rest
                }
            };
        }
        words.push(Word { bytes, place: place.clone() });
    }
}

/// Reads `PATH [-OPTIONS] CLIENT(OPTIONS)...`.
fn parse_entries(
    words: &[Word],
    entries: &mut Vec<Entry>,
    problems: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let Some((first, words)) = words.split_first() else { return Ok(()) };
    let path = Path::new(OsStr::from_bytes(&first.bytes));
    if !path.is_absolute() {
        return Err(first.place.fatal(format!(
            "expected a path that starts with /, not `{}`; to continue an entry, \
             end the line directly above with a backslash",
            escaped(path)
        )));
    }
    let path: PathBuf = path.components().collect();
    let mut defaults = None;
    let mut awaits_client = Some(&first.place);
    for Word { bytes, place } in words {
        let word = str::from_utf8(bytes)
            .map_err(|_| place.fatal(format!("`{}` is not UTF-8", bytes.escape_ascii())))?;
        if let Some(list) = word.strip_prefix('-') {
            apply(defaults.get_or_insert_with(Options::of_kernel), list, place, problems)?;
            awaits_client = Some(place);
            continue;
        }
        awaits_client = None;
        let (name, list) = split_options(word).map_err(|message| place.fatal(message))?;
        if name.starts_with("gss/") {
            problems.push(place.error(format!("{name:?} is not served: wirefs has no Kerberos")));
            continue;
        }
        let client = parse_client(name, word, place, problems)?;
        let mut options = defaults.clone().unwrap_or_else(Options::of_kernel);
        match list {
            Some(list) => apply(&mut options, list, place, problems)?,
            None if defaults.is_some() => {}
            None => problems.push(place.warning(format!(
                "{client} has no options, so it gets the defaults: ro,sync,root_squash"
            ))),
        }
        entries.push(Entry { path: path.clone(), client, options, place: place.clone() });
    }
    if let Some(place) = awaits_client {
        problems.push(place.warning(format!(
            "no client follows, so every host may mount {}; write * if that is meant",
            escaped(&path)
        )));
        let options = defaults.unwrap_or_else(Options::of_kernel);
        entries.push(Entry { path, client: Client::ANYONE, options, place: place.clone() });
    }
    Ok(())
}

fn split_options(word: &str) -> Result<(&str, Option<&str>), String> {
    let Some((name, rest)) = word.split_once('(') else { return Ok((word, None)) };
    match rest.split_once(')') {
        Some((list, "")) => Ok((name, Some(list))),
        Some(_) => Err(format!("in {word:?}, a space must follow the `)`")),
        None => Err(format!("{word:?} lacks its `)`; an option list holds no spaces")),
    }
}

fn parse_client(
    name: &str,
    word: &str,
    place: &Place,
    problems: &mut Vec<Problem>,
) -> Result<Client, Problem> {
    if name.is_empty() {
        problems.push(place.warning(format!(
            "{word:?} names no client, so it applies to every host; \
             remove the space before it, or write * there"
        )));
        return Ok(Client::ANYONE);
    }
    if name.starts_with('/') {
        return Err(place.fatal(format!(
            "expected a client, not the path {name:?}; is there a stray backslash before it?"
        )));
    }
    let client: Client = name.parse().map_err(|message| place.fatal(message))?;
    problems.extend(client.trap().map(|trap| place.warning(trap)));
    Ok(client)
}

fn apply(
    options: &mut Options,
    list: &str,
    place: &Place,
    problems: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let warnings = options.apply(list).map_err(|message| place.fatal(message))?;
    problems.extend(warnings.iter().map(|warning| place.warning(warning)));
    Ok(())
}
