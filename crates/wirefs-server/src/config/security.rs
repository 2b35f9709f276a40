//! What `sec=` and `xprtsec=` ask of a client, and the rights that each flavour gets.

use std::fmt;

use wirefs_proto::gss::Flavor;
use wirefs_sys::gss;
use wirefs_transport::TransportSecurity;

/// The options that may differ between security flavours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rights {
    pub writable: bool,
    pub secure: bool,
    pub root_squash: bool,
    pub all_squash: bool,
}

impl Rights {
    fn apply(&mut self, word: &str) -> bool {
        match word {
            "rw" | "ro" => self.writable = word == "rw",
            "secure" | "insecure" => self.secure = word == "secure",
            "root_squash" | "no_root_squash" => self.root_squash = word == "root_squash",
            "all_squash" | "no_all_squash" => self.all_squash = word == "all_squash",
            _ => return false,
        }
        true
    }

    fn is_within(self, other: Self) -> bool {
        self.writable <= other.writable
            && self.secure >= other.secure
            && self.root_squash >= other.root_squash
            && self.all_squash >= other.all_squash
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Security {
    /// What the latest words say.
    latest: Rights,
    /// The flavours that `sec=` has named, in order. `None` is `sec=none`, which is not offered.
    named: Vec<(Option<Flavor>, Rights)>,
    /// Those of the latest `sec=` in this list of words, to which the words after it apply.
    current: Vec<Option<Flavor>>,
    /// Empty if `xprtsec=` has named none, which allows all.
    transports: Vec<TransportSecurity>,
}

impl Default for Security {
    fn default() -> Self {
        let latest = Rights { writable: false, secure: true, root_squash: true, all_squash: false };
        Self { latest, named: Vec::new(), current: Vec::new(), transports: Vec::new() }
    }
}

impl Security {
    fn entries(&self) -> impl Iterator<Item = (Option<Flavor>, Rights)> {
        let default = self.named.is_empty().then_some((Some(Flavor::Sys), self.latest));
        self.named.iter().copied().chain(default)
    }

    /// The flavours that a client may use, the best first.
    pub fn flavors(&self) -> impl Iterator<Item = (Flavor, Rights)> {
        let offered = self.entries().filter_map(|(flavor, rights)| Some((flavor?, rights)));
        offered.filter(|(flavor, _)| *flavor == Flavor::Sys || gss::is_available())
    }

    pub fn rights_of(&self, flavor: Flavor) -> Option<Rights> {
        self.flavors().find(|(named, _)| *named == flavor).map(|(_, rights)| rights)
    }

    /// For a call whose flavour does not count.
    pub fn usual_rights(&self) -> Rights {
        self.rights_of(Flavor::Sys).or(self.named.first().map(|it| it.1)).unwrap_or(self.latest)
    }

    pub fn allows(&self, transport: TransportSecurity) -> bool {
        self.transports.is_empty() || self.transports.contains(&transport)
    }

    pub fn takes_kerberos(&self) -> bool {
        self.flavors().any(|(flavor, _)| flavor != Flavor::Sys)
    }

    /// The word of `sec=`, as it stands in a file.
    pub fn flavors_word(&self) -> String {
        flavors_word(self.entries().map(|(flavor, _)| flavor))
    }

    pub fn transports_word(&self) -> String {
        format!(
            "xprtsec={}",
            self.transports.iter().map(|it| it.name()).collect::<Vec<_>>().join(":")
        )
    }

    /// The word and the reason, if none of its flavours can be offered.
    pub(super) fn unenforceable(&self) -> Option<(String, &'static str)> {
        let names_kerberos = self.named.iter().any(|(flavor, _)| flavor.is_some());
        let reason = if names_kerberos { gss::NO_LIBRARY } else { "use sec=sys and all_squash" };
        self.flavors().next().is_none().then(|| (self.flavors_word(), reason))
    }

    /// Whether it gives no way in, and no right, that `other` denies.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        let is_within = |(flavor, ours): (_, Rights)| {
            other.rights_of(flavor).is_some_and(|it| ours.is_within(it))
        };
        self.flavors().all(is_within)
            && TransportSecurity::ALL.into_iter().all(|it| self.allows(it) <= other.allows(it))
    }

    pub(super) fn begin_list(&mut self) {
        self.current.clear();
    }

    /// False if `word` is not one of the [`Rights`].
    pub(super) fn apply_right(&mut self, word: &str) -> bool {
        for (_, rights) in self.named.iter_mut().filter(|it| self.current.contains(&it.0)) {
            rights.apply(word);
        }
        self.latest.apply(word)
    }

    /// Whether a right has changed that no flavour gets.
    pub(super) fn has_changed_in_vain(&self, before: &Self) -> bool {
        before.latest != self.latest && !self.named.is_empty() && self.current.is_empty()
    }

    /// Takes the value of `sec=`. Returns a warning, or what was expected.
    pub(super) fn name_flavors(&mut self, names: &str) -> Result<Option<String>, &'static str> {
        let flavor = |name: &str| match &*name.trim().to_ascii_lowercase() {
            "none" | "null" => Some(None),
            "unix" => Some(Some(Flavor::Sys)),
            name => Flavor::ALL.into_iter().find(|it| it.name() == name).map(Some),
        };
        let flavors = names.split(':').map(flavor).collect::<Option<_>>();
        self.current = flavors.ok_or("sys, krb5, krb5i, krb5p or none, joined by colons")?;
        for &flavor in &self.current {
            if self.named.iter().all(|(named, _)| *named != flavor) {
                self.named.push((flavor, self.latest));
            }
        }
        let offered: Vec<_> = self.flavors().map(|(flavor, _)| Some(flavor)).collect();
        let lacks_some = (1..self.named.len()).contains(&offered.len());
        Ok(lacks_some.then(|| {
            format!("of these security flavours, only {} is offered", flavors_word(offered))
        }))
    }

    /// Takes the value of `xprtsec=`, or says what was expected.
    pub(super) fn name_transports(&mut self, names: &str) -> Result<(), &'static str> {
        for name in names.split(':') {
            let mut all = TransportSecurity::ALL.into_iter();
            let transport = all.find(|it| it.name().eq_ignore_ascii_case(name.trim()));
            let transport = transport.ok_or("none, tls or mtls, joined by colons")?;
            if !self.transports.contains(&transport) {
                self.transports.push(transport);
            }
        }
        Ok(())
    }
}

fn flavors_word(flavors: impl IntoIterator<Item = Option<Flavor>>) -> String {
    let names: Vec<_> = flavors.into_iter().map(|it| it.map_or("none", Flavor::name)).collect();
    format!("sec={}", names.join(":"))
}

/// As the end of a line of `exportfs -v`.
impl fmt::Display for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pick = |on: bool, yes: &'static str, no: &'static str| if on { yes } else { no };
        for alike in self.entries().collect::<Vec<_>>().chunk_by(|a, b| a.1 == b.1) {
            let rights = alike[0].1;
            write!(f, ",{}", flavors_word(alike.iter().map(|it| it.0)))?;
            f.write_str(pick(rights.writable, ",rw", ",ro"))?;
            f.write_str(pick(rights.secure, ",secure", ",insecure"))?;
            f.write_str(pick(rights.root_squash, ",root_squash", ",no_root_squash"))?;
            f.write_str(pick(rights.all_squash, ",all_squash", ",no_all_squash"))?;
        }
        if self.transports.is_empty() { Ok(()) } else { write!(f, ",{}", self.transports_word()) }
    }
}
