//! The options of one exports(5) entry.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::security::Security;
use super::text::escaped;

const NOBODY: u32 = 65534;

/// The value of `fsid=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fsid {
    Number(u32),
    Uuid(u128),
}

/// Export options, in the words of exports(5).
///
/// The default, on which parsing builds, is that of a folder named on the command line:
/// `rw,sync,root_squash,secure`, or `insecure` when the process is not root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub(crate) security: Security,
    /// A word that restricts access in a way that wirefs cannot, and what to do about it.
    unenforceable: Option<(String, &'static str)>,
    /// Set if the entry, or one that may come before it, could not be read.
    pub(super) is_in_doubt: bool,
    /// Set by a word that exportfs may not know.
    pub(super) is_unknown_to_exportfs: bool,
    pub(crate) subtree_check: bool,
    pub(crate) exclusive: bool,
    pub(crate) delegates: bool,
    pub(crate) auth_nlm: bool,
    pub(crate) sync: bool,
    wdelay: bool,
    pub(crate) nohide: bool,
    pub(crate) crossmnt: bool,
    pub(crate) fsid: Option<Fsid>,
    /// An empty path stands for the export itself.
    pub(crate) mountpoint: Option<PathBuf>,
    pub(crate) anonuid: u32,
    pub(crate) anongid: u32,
}

impl Default for Options {
    fn default() -> Self {
        let mut options = Self::of_kernel();
        options.security.apply_right("rw");
        if !rustix::process::geteuid().is_root() {
            options.security.apply_right("insecure");
        }
        options
    }
}

impl FromStr for Options {
    type Err = String;

    fn from_str(words: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for warning in options.apply(words)? {
            tracing::warn!("{warning}");
        }
        options.refusal().map_or(Ok(options), Err)
    }
}

impl Options {
    /// The defaults in an exports file.
    pub(super) fn of_kernel() -> Self {
        Self {
            security: Security::default(),
            unenforceable: None,
            is_in_doubt: false,
            is_unknown_to_exportfs: false,
            subtree_check: false,
            exclusive: false,
            delegates: true,
            auth_nlm: true,
            sync: true,
            wdelay: true,
            nohide: false,
            crossmnt: false,
            fsid: None,
            mountpoint: None,
            anonuid: NOBODY,
            anongid: NOBODY,
        }
    }

    #[cfg(test)]
    pub(crate) fn rights(&self) -> super::Rights {
        self.security.usual_rights()
    }

    pub(crate) fn is_root(&self) -> bool {
        self.fsid == Some(Fsid::Number(0))
    }

    /// Why an entry with these options must not be served.
    pub(crate) fn refusal(&self) -> Option<String> {
        if self.is_in_doubt {
            return Some("a mistake in the exports leaves its rights in doubt".into());
        }
        let (word, remedy) =
            self.unenforceable.clone().or_else(|| self.security.unenforceable())?;
        Some(format!("wirefs cannot enforce {word:?}: {remedy}"))
    }

    /// Whether these options give a user no right that `other` denies.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        other.refusal().is_none()
            && self.security.is_within(&other.security)
            && (self.anonuid, self.anongid) == (other.anonuid, other.anongid)
    }

    /// Applies a comma-separated list, and returns warnings.
    pub(super) fn apply(&mut self, words: &str) -> Result<Vec<String>, String> {
        let mut warnings = Vec::new();
        self.security.begin_list();
        for word in words.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
            if key.contains(|letter: char| letter.is_ascii_uppercase()) {
                warnings.push(format!("exportfs would reject {word:?}: it takes lower case only"));
            }
            let before = self.security.clone();
            let key = key.to_ascii_lowercase();
            let known = match value {
                None => self.security.apply_right(&key) || self.apply_flag(&key, &mut warnings),
                Some(value) => self.apply_value(&key, value, &mut warnings)?,
            };
            if !known {
                return Err(format!("unknown export option {word:?}; exports(5) lists them"));
            }
            if self.security.has_changed_in_vain(&before) {
                warnings.push(format!("{word:?} has no effect: it must follow `sec=` directly"));
            }
        }
        Ok(warnings)
    }

    fn apply_flag(&mut self, word: &str, warnings: &mut Vec<String>) -> bool {
        self.is_unknown_to_exportfs |= word.ends_with("exclusive") || word.ends_with("delegations");
        match word {
            "sync" | "async" => self.sync = word == "sync",
            "wdelay" | "no_wdelay" => self.wdelay = word == "wdelay",
            "hide" | "nohide" => self.nohide = word == "nohide",
            "crossmnt" | "nocrossmnt" => self.crossmnt = word == "crossmnt",
            "mountpoint" | "mp" => self.mountpoint = Some(PathBuf::new()),
            "subtree_check" | "no_subtree_check" => self.subtree_check = word == "subtree_check",
            "exclusive" | "no_exclusive" => self.exclusive = word == "exclusive",
            "delegations" | "no_delegations" => self.delegates = word == "delegations",
            "security_label" | "nordirplus" => warnings.push(not_offered(word)),
            "auth_nlm" | "secure_locks" => self.auth_nlm = true,
            "no_auth_nlm" | "insecure_locks" => self.auth_nlm = false,
            // The kernel's server ignores these too.
            "acl" | "no_acl" => {}
            // These choose the kernel's block layouts. A cluster always offers its own.
            "pnfs" | "no_pnfs" => {}
            _ => return false,
        }
        true
    }

    fn apply_value(
        &mut self,
        key: &str,
        value: &str,
        warnings: &mut Vec<String>,
    ) -> Result<bool, String> {
        let word = format!("{key}={value}");
        // Debian 12's exportfs is older than TLS.
        self.is_unknown_to_exportfs |= key == "xprtsec";
        let invalid = |expected: &str| format!("bad option {word:?}: expected {expected}");
        match key {
            "anonuid" => self.anonuid = id(value).ok_or_else(|| invalid("a user number"))?,
            "anongid" => self.anongid = id(value).ok_or_else(|| invalid("a group number"))?,
            "fsid" => {
                self.fsid = Some(fsid(value).ok_or_else(|| invalid("root, a number or a UUID"))?);
            }
            "mountpoint" | "mp" => self.mountpoint = Some(value.into()),
            "sec" => warnings.extend(self.security.name_flavors(value).map_err(invalid)?),
            "xprtsec" => self.security.name_transports(value).map_err(invalid)?,
            "refer" => self.cannot_enforce(&word, "it makes no referrals"),
            "squash_uids" | "squash_gids" => self.cannot_enforce(&word, "use all_squash"),
            "replicas" | "reexport" => warnings.push(not_offered(key)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn cannot_enforce(&mut self, word: &str, remedy: &'static str) {
        self.unenforceable = Some((word.to_owned(), remedy));
    }
}

fn not_offered(word: &str) -> String {
    format!("`{word}` is ignored: wirefs does not offer it")
}

/// Old files spell 4294967294 as -2. No process can take the id -1.
fn id(text: &str) -> Option<u32> {
    let id = text.parse().or_else(|_| text.parse().map(i32::cast_unsigned)).ok()?;
    (id != u32::MAX).then_some(id)
}

fn fsid(text: &str) -> Option<Fsid> {
    let number = match text.strip_prefix("0x") {
        _ if text.eq_ignore_ascii_case("root") => Ok(0),
        // `exportfs -s` prints a large number as negative.
        _ if text.starts_with('-') => text.parse().map(i32::cast_unsigned),
        Some(digits) => u32::from_str_radix(digits, 16),
        None => u32::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let digits: String = text.chars().filter(char::is_ascii_hexdigit).collect();
    let uuid = u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32);
    uuid.map(Fsid::Uuid).or(number.ok().map(Fsid::Number))
}

impl fmt::Display for Fsid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Uuid(uuid) => write!(f, "{uuid:032x}"),
        }
    }
}

/// The words and the order of `exportfs -v`.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pick = |on: bool, yes: &'static str, no: &'static str| if on { yes } else { no };
        f.write_str(pick(self.sync, "sync", "async"))?;
        f.write_str(pick(self.wdelay, ",wdelay", ",no_wdelay"))?;
        f.write_str(pick(self.nohide, ",nohide", ",hide"))?;
        f.write_str(pick(self.crossmnt, ",crossmnt", ""))?;
        f.write_str(pick(self.subtree_check, "", ",no_subtree_check"))?;
        f.write_str(pick(self.auth_nlm, "", ",insecure_locks"))?;
        f.write_str(pick(self.exclusive, ",exclusive", ""))?;
        f.write_str(pick(self.delegates, "", ",no_delegations"))?;
        if let Some(fsid) = self.fsid {
            write!(f, ",fsid={fsid}")?;
        }
        if let Some(path) = &self.mountpoint {
            write!(
                f,
                ",mountpoint{}{}",
                pick(path.as_os_str().is_empty(), "", "="),
                escaped(path)
            )?;
        }
        for (key, id) in [("anonuid", self.anonuid), ("anongid", self.anongid)] {
            if id != NOBODY {
                write!(f, ",{key}={id}")?;
            }
        }
        write!(f, "{}", self.security)
    }
}
