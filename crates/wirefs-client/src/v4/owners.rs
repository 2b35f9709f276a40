//! Owners that a server gives by name, as it does under Kerberos (RFC 8881 §5.9).

use std::collections::BTreeMap;

use wirefs_proto::gss::Flavor;
use wirefs_proto::nfs4::Who;
use wirefs_sys::accounts::owners::Class;
use wirefs_sys::sync::SharedMutex;

use crate::Changes;

/// Past this, all are forgotten.
const KNOWN_NAMES_LIMIT: usize = 4096;
const NAME_BYTES_LIMIT: usize = 512;

/// This host's number for it. The first look-up of a name waits for the name service.
pub(super) fn id_of(who: Who<'_>, class: Class) -> Option<u32> {
    type Known = BTreeMap<Vec<u8>, Option<u32>>;
    static KNOWN: SharedMutex<[Known; 2]> = SharedMutex::new([Known::new(), Known::new()]);
    let name = match who {
        Who::Id(id) => return Some(id),
        Who::Name(name) => Some(name).filter(|name| name.len() <= NAME_BYTES_LIMIT)?,
    };
    if let Some(id) = KNOWN.lock()[class as usize].get(name) {
        return *id;
    }
    let id = class.id_of(name).ok()?;
    let known = &mut KNOWN.lock()[class as usize];
    if known.len() >= KNOWN_NAMES_LIMIT {
        known.clear();
    }
    *known.entry(name.into()).or_insert(id)
}

/// Under Kerberos the kernel's server takes no numbers.
pub(super) fn names_for(changes: Changes, flavor: Flavor) -> [Option<Vec<u8>>; 2] {
    [(Class::User, changes.uid), (Class::Group, changes.gid)]
        .map(|(class, id)| class.name_of(id.filter(|_| flavor != Flavor::Sys)?).ok()?)
}
