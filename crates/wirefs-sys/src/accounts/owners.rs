//! NFSv4's names for users and groups, `name@domain` (RFC 8881 §5.9), as idmapd.conf(5) has them.

use std::ffi::CStr;
use std::sync::LazyLock;
use std::{io, ptr};

use super::Key;

static DOMAIN: LazyLock<String> = LazyLock::new(|| {
    let configured = std::fs::read("/etc/idmapd.conf").ok().and_then(|text| domain_in(&text));
    let of_host = || Some(full_host_name()?.split_once('.')?.1.to_owned());
    configured.or_else(of_host).unwrap_or_else(|| "localdomain".into())
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    User,
    Group,
}

impl Class {
    fn find(self, key: Key<'_>) -> io::Result<Option<(u32, Vec<u8>)>> {
        Ok(match self {
            Self::User => super::user(key)?.map(|user| (user.uid, user.name.into_bytes())),
            Self::Group => super::group(key)?.map(|group| (group.gid, group.name.into_bytes())),
        })
    }

    pub fn name_of(self, id: u32) -> io::Result<Option<Vec<u8>>> {
        Ok(self.find(Key::Id(id))?.map(|(_, name)| [&name[..], b"@", DOMAIN.as_bytes()].concat()))
    }

    /// `None` also for a name in another domain.
    pub fn id_of(self, owner: &[u8]) -> io::Result<Option<u32>> {
        let mut parts = owner.rsplitn(2, |&byte| byte == b'@');
        let is_ours = parts.next().is_some_and(|it| it.eq_ignore_ascii_case(DOMAIN.as_bytes()));
        let found = parts.next().filter(|_| is_ours).map(|name| self.find(Key::Name(name)));
        Ok(found.transpose()?.flatten().map(|(id, _)| id))
    }
}

fn domain_in(idmapd_conf: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(idmapd_conf).to_ascii_lowercase();
    let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim);
    let general = lines.skip_while(|line| !line.starts_with("[general]")).skip(1);
    let mut settings =
        general.take_while(|line| !line.starts_with('[')).filter_map(|it| it.split_once('='));
    let (_, value) = settings.find(|(key, _)| key.trim() == "domain")?;
    value.split(['#', ';', '"', '\'', ' ', '\t']).find(|word| !word.is_empty()).map(str::to_owned)
}

fn full_host_name() -> Option<String> {
    let (system, mut found) = (rustix::system::uname(), ptr::null_mut());
    // SAFETY: zeros are valid hints, and the name ends in NUL. After a success the list has a
    // first entry, whose name is null or a string, and it is freed once.
    unsafe {
        let hints = libc::addrinfo { ai_flags: libc::AI_CANONNAME, ..std::mem::zeroed() };
        let status = libc::getaddrinfo(system.nodename().as_ptr(), ptr::null(), &hints, &mut found);
        (status == 0).then_some(())?;
        let name = (*found).ai_canonname;
        let name = (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into());
        libc::freeaddrinfo(found);
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_back_to_its_id_only_in_our_domain() {
        for class in [Class::User, Class::Group] {
            let root = class.name_of(0).unwrap().unwrap();
            assert_eq!(class.id_of(&root).unwrap(), Some(0));
            for other in [&b"root"[..], b"root@elsewhere.invalid", DOMAIN.as_bytes(), b"\0@"] {
                assert_eq!(class.id_of(other).unwrap(), None);
            }
        }
    }

    #[test]
    fn the_domain_is_read_however_the_file_was_saved() {
        let file = "\u{feff}[General]\r\n# Domain = no\r\n DOMAIN=\"Lab.Test\" # ours\r\n";
        assert_eq!(domain_in(file.as_bytes()).as_deref(), Some("lab.test"));
        assert_eq!(domain_in(b"[General]\n[Mapping]\nDomain = other"), None);
    }
}
