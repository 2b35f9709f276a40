//! The syntax of exports(5).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::problem::{Origin, Problem};
use super::text::{self, escaped};
use super::{Client, Options};

/// One path, one client and its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub path: PathBuf,
    pub client: Client,
    pub options: Options,
    pub origin: Origin,
    /// False for a client that could not be read, and so could be any host.
    pub is_client_known: bool,
}

struct Word {
    bytes: Vec<u8>,
    origin: Origin,
}

/// Reads the entries of one file. `file` only names it in problems.
///
/// An entry with a mistake is kept as a refusal, so that its clients do not fall to a wider one.
pub(super) fn parse(file: &Path, text: &[u8], problems: &mut Vec<Problem>) -> Vec<Entry> {
    let file: Arc<Path> = file.into();
    let lines = text::lines(text).unwrap_or_else(|message| {
        problems.push(Origin::Line(file.clone(), 1).fatal(message));
        Vec::new()
    });
    let mut entries = Vec::new();
    let mut words = Vec::new();
    let mut blank_cr_line: Option<Origin> = None;
    let (mut warned_of_blank, mut is_in_doubt, mut path) = (false, false, None);
    for line in &lines {
        let origin = Origin::Line(file.clone(), line.number);
        let known_words = words.len();
        let continued = split(line.text, &origin, &mut words).unwrap_or_else(|problem| {
            problems.push(problem);
            is_in_doubt = true;
            words.truncate(known_words);
            let unquoted: Vec<u8> =
                line.text.iter().copied().filter(|&byte| byte != b'"').collect();
            split(&unquoted, &origin, &mut words).unwrap_or(false)
        });
        if line.ends_in_cr && line.text.trim_ascii().is_empty() {
            blank_cr_line.get_or_insert(origin.clone());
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
            problems.push(origin.warning(
                "exportfs would not continue this line, since CR or a space follows the \
                 backslash; wirefs does",
            ));
        }
        if !continued || line.number == lines.len() {
            let (entries, path) = (&mut entries, &mut path);
            Statement { path, defaults: None, is_in_doubt, entries, problems }.read(&words);
            words.clear();
            is_in_doubt = false;
        }
    }
    entries
}

/// Adds the words of one line, and says whether the next line continues it.
fn split(line: &[u8], origin: &Origin, words: &mut Vec<Word>) -> Result<bool, Problem> {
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
                [] if quoted => return Err(origin.malformed("a quotation mark is not closed")),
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
        words.push(Word { bytes, origin: origin.clone() });
    }
}

/// `PATH [-OPTIONS] CLIENT(OPTIONS)...`
struct Statement<'a> {
    /// Starts as that of the statement before, which a line without one may mean to continue.
    path: &'a mut Option<PathBuf>,
    defaults: Option<Options>,
    /// Whether a mistake so far bears on all entries that follow.
    is_in_doubt: bool,
    entries: &'a mut Vec<Entry>,
    problems: &'a mut Vec<Problem>,
}

impl Statement<'_> {
    fn read(mut self, words: &[Word]) {
        let Some(first) = words.first() else { return };
        if !first.bytes.starts_with(b"/") {
            self.doubt(
                &first.origin,
                format!(
                    "expected a path that starts with /, not `{}`; to continue an entry, \
                 end the line directly above with a backslash",
                    escaped(Path::new(OsStr::from_bytes(&first.bytes)))
                ),
            );
            // A relative path, whose clients have nothing to do with the line above.
            if !first.bytes.contains(&b'(') && words.len() > 1 {
                *self.path = None;
            }
        }
        let (mut awaits_client, mut rest) = (Some(&first.origin), words.iter().peekable());
        while let Some(whole @ Word { bytes, origin }) = rest.next() {
            let mut word = String::from_utf8_lossy(bytes).into_owned();
            if bytes.starts_with(b"/") {
                if !std::ptr::eq(whole, first) {
                    self.doubt(origin, format!(
                        "expected a client, not the path {word:?}; is there a stray backslash before it?"
                    ));
                }
                *self.path = Some(Path::new(OsStr::from_bytes(bytes)).components().collect());
            } else if let Some(list) = word.strip_prefix('-') {
                let mut defaults = self.defaults.take().unwrap_or_else(Options::of_kernel);
                self.apply(&mut defaults, list, origin);
                (self.defaults, awaits_client) = (Some(defaults), Some(origin));
            } else {
                while word.contains('(')
                    && !word.contains(')')
                    && let Some(more) = rest.next_if(|it| !it.bytes.contains(&b'('))
                {
                    word = format!("{word} {}", String::from_utf8_lossy(&more.bytes));
                }
                self.read_entry(&word, origin);
                awaits_client = None;
            }
        }
        if let Some((origin, path)) =
            awaits_client.zip(self.path.as_deref()).filter(|_| !self.is_in_doubt)
        {
            self.problems.push(origin.warning(format!(
                "no client follows, so every host may mount {}; write * if that is meant",
                escaped(path)
            )));
            let options = self.defaults.take().unwrap_or_else(Options::of_kernel);
            self.add(Some(Client::ANYONE), options, origin);
        }
    }

    fn doubt(&mut self, origin: &Origin, message: String) {
        self.problems.push(origin.malformed(message));
        self.is_in_doubt = true;
    }

    fn read_entry(&mut self, word: &str, origin: &Origin) {
        let (name, list) =
            word.split_once('(').map_or((word, None), |(name, list)| (name, Some(list)));
        if name.starts_with("gss/") {
            let message = format!("{name:?} is not served: wirefs has no Kerberos");
            return self.problems.push(origin.error(message));
        }
        let mut options = self.defaults.clone().unwrap_or_else(Options::of_kernel);
        let (list, after) = list.map_or((None, ""), |list| match list.split_once(')') {
            Some((list, after)) => (Some(list), after),
            None => (Some(list), " "),
        });
        let mistake = match list {
            _ if after == " " || list.is_some_and(|list| list.contains(' ')) => Some(format!(
                "{word:?} lacks its `)`, or is cut short; an option list holds no spaces"
            )),
            _ if !after.is_empty() => Some(format!("in {word:?}, a space must follow the `)`")),
            _ => None,
        };
        match (mistake, list) {
            (Some(mistake), _) => {
                self.problems.push(origin.malformed(mistake));
                options.is_in_doubt = true;
            }
            (None, Some(list)) => self.apply(&mut options, list, origin),
            (None, None) if self.defaults.is_some() || self.is_in_doubt => {}
            (None, None) => self.problems.push(origin.warning(format!(
                "{name} has no options, so it gets the defaults: ro,sync,root_squash"
            ))),
        }
        self.read_client(name, word, options, origin);
        // Those whom a missing space has joined to this entry.
        for joined in after.split(')').filter_map(|it| it.trim_start_matches(',').split_once('(')) {
            self.refuse(joined.0, Options::of_kernel(), origin);
        }
    }

    fn read_client(&mut self, name: &str, word: &str, options: Options, origin: &Origin) {
        if name.is_empty() {
            self.problems.push(origin.warning(format!(
                "{word:?} names no client, so it applies to every host; \
                 remove the space before it, or write * there"
            )));
            return self.add(Some(Client::ANYONE), options, origin);
        }
        match name.parse::<Client>() {
            Ok(client) => {
                self.problems.extend(client.trap().map(|trap| origin.warning(trap)));
                self.add(Some(client), options, origin);
            }
            Err(message) => {
                self.problems.push(origin.malformed(message));
                self.refuse(name, options, origin);
            }
        }
    }

    /// Refuses the hosts that can be made out in a name with a mistake.
    fn refuse(&mut self, name: &str, mut options: Options, origin: &Origin) {
        for part in name.split(',').filter(|part| !part.is_empty()) {
            let client = part.trim_matches(['[', ']']).parse().ok();
            options.is_in_doubt = client.is_some();
            self.add(client, options.clone(), origin);
        }
    }

    fn apply(&mut self, options: &mut Options, list: &str, origin: &Origin) {
        match options.apply(list) {
            Ok(warnings) => self.problems.extend(warnings.iter().map(|it| origin.warning(it))),
            Err(message) => {
                self.problems.push(origin.malformed(message));
                options.is_in_doubt = true;
            }
        }
    }

    fn add(&mut self, client: Option<Client>, mut options: Options, origin: &Origin) {
        let Some(path) = self.path.clone() else { return };
        options.is_in_doubt |= self.is_in_doubt;
        let (is_client_known, client) = (client.is_some(), client.unwrap_or(Client::ANYONE));
        self.entries.push(Entry { path, client, options, origin: origin.clone(), is_client_known });
    }
}
