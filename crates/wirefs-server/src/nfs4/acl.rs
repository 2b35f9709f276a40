//! Between POSIX ACLs and NFSv4's (RFC 8881 §6), with the results that the kernel's server gives.
//!
//! NFSv4 can say more than POSIX, so the way back grants a class only what all of its members have.

use std::collections::BTreeMap;

use wirefs_proto::nfs4::{Ace, Status, Who};
use wirefs_store::{AclEntry, AclTag, Acls};
use wirefs_sys::accounts::owners::Class;

use super::stop::{Result, fail};

/// The value of `aclsupport`: ALLOW and DENY entries.
pub const SUPPORT: u32 = 3;
/// As many as the kernel's server takes.
const MAX_ACES: usize = 2048;

const ALLOW: u32 = 0;
const DENY: u32 = 1;

// The flags of §6.2.1.4.
const INHERIT: u32 = 0x01 | 0x02;
const INHERIT_ONLY: u32 = 0x08;
const IS_GROUP: u32 = 0x40;

// The rights of §6.2.1.3.
const READ: u32 = 0x01;
const WRITE_AND_APPEND: u32 = 0x02 | 0x04;
const EXECUTE: u32 = 0x20;
const DELETE_CHILD: u32 = 0x40;
/// To read the attributes and the ACL, and to synchronise.
const OF_ANYONE: u32 = 0x80 | 0x2_0000 | 0x10_0000;
/// To write the attributes and the ACL.
const OF_OWNER: u32 = 0x100 | 0x4_0000;

const OWNER: Who<'_> = Who::Name(b"OWNER@");
const GROUP: Who<'_> = Who::Name(b"GROUP@");
const EVERYONE: Who<'_> = Who::Name(b"EVERYONE@");

/// Each POSIX bit, and the rights that it stands for.
fn meanings(is_folder: bool) -> [(u32, u32); 3] {
    [(4, READ), (2, WRITE_AND_APPEND | if is_folder { DELETE_CHILD } else { 0 }), (1, EXECUTE)]
}

pub fn from_posix(acls: &Acls, is_folder: bool) -> Vec<Ace<'static>> {
    let mut aces = Vec::new();
    add_aces(&mut aces, &acls.access, 0, is_folder);
    add_aces(&mut aces, &acls.default, INHERIT | INHERIT_ONLY, is_folder);
    aces
}

/// The first POSIX class that matches decides, so each is denied what only later ones may do.
fn add_aces(aces: &mut Vec<Ace<'static>>, acl: &[AclEntry], flags: u32, is_folder: bool) {
    let mask = acl.iter().find(|it| it.tag == AclTag::Mask).map_or(7, |it| it.bits);
    let class = |belongs: fn(AclTag) -> bool, mask: u32| -> Vec<_> {
        let members = acl.iter().filter(|it| belongs(it.tag));
        members.map(|it| AclEntry { bits: it.bits & mask, ..*it }).collect()
    };
    let owner = class(|tag| tag == AclTag::Owner, 7);
    let users = class(|tag| matches!(tag, AclTag::User(_)), mask);
    let groups = class(|tag| matches!(tag, AclTag::OwningGroup | AclTag::Group(_)), mask);
    let other = class(|tag| tag == AclTag::Other, 7);
    let sum = |class: &[AclEntry]| class.iter().fold(0, |sum, it| sum | it.bits);
    let mut add = |kind, tag, bits: u32| {
        let (who, mark, always) = match tag {
            AclTag::Owner => (OWNER, 0, OF_ANYONE | OF_OWNER),
            AclTag::User(id) => (Who::Id(id), 0, OF_ANYONE),
            AclTag::OwningGroup => (GROUP, 0, OF_ANYONE),
            AclTag::Group(id) => (Who::Id(id), IS_GROUP, OF_ANYONE),
            AclTag::Mask | AclTag::Other => (EVERYONE, 0, OF_ANYONE),
        };
        let rights = meanings(is_folder).into_iter().filter(|(bit, _)| bits & bit != 0);
        let mask = rights.fold(if kind == ALLOW { always } else { 0 }, |sum, it| sum | it.1);
        aces.extend((mask != 0).then_some(Ace { kind, flags: flags | mark, mask, who }));
    };
    let after_users = sum(&groups) | sum(&other);
    for (class, later) in [(&owner, sum(&users) | after_users), (&users, after_users)] {
        for entry in class {
            add(DENY, entry.tag, later & !entry.bits);
            add(ALLOW, entry.tag, entry.bits);
        }
    }
    // A user may be in several groups, and has what any of them allows.
    groups.iter().for_each(|entry| add(ALLOW, entry.tag, entry.bits));
    groups.iter().for_each(|entry| add(DENY, entry.tag, sum(&other) & !entry.bits));
    other.iter().for_each(|entry| add(ALLOW, entry.tag, entry.bits));
}

/// The rights that entries have settled so far. The first to speak of a right decides.
#[derive(Clone, Copy, Default)]
struct Settled {
    allowed: u32,
    denied: u32,
    is_named: bool,
}

impl Settled {
    fn allow(&mut self, rights: u32) {
        self.allowed |= rights & !self.denied;
    }

    fn deny(&mut self, rights: u32) {
        self.denied |= rights & !self.allowed;
    }
}

/// One POSIX ACL in the making.
struct Draft {
    classes: BTreeMap<AclTag, Settled>,
    /// What holds for a user or group that is first named later on.
    unnamed: Settled,
}

const BASE_TAGS: [AclTag; 3] = [AclTag::Owner, AclTag::OwningGroup, AclTag::Other];

impl Draft {
    fn new() -> Self {
        let classes = BASE_TAGS.map(|tag| (tag, Settled::default())).into();
        Self { classes, unnamed: Settled::default() }
    }

    fn add(&mut self, tag: AclTag, ace: &Ace<'_>) {
        let settle = if ace.kind == ALLOW { Settled::allow } else { Settled::deny };
        let own = self.classes.entry(tag).or_insert(self.unnamed);
        own.is_named = true;
        settle(own, ace.mask);
        // A denial also binds every class that may have a member in common with its own.
        let rights = if ace.kind == DENY && tag != AclTag::Other { own.denied } else { ace.mask };
        let reaches = |other: AclTag| match tag {
            AclTag::Other => true,
            _ if ace.kind == ALLOW => false,
            AclTag::OwningGroup | AclTag::Group(_) => other != AclTag::Other,
            AclTag::User(_) => other == AclTag::Owner,
            AclTag::Owner | AclTag::Mask => false,
        };
        let reached = self.classes.iter_mut().filter(|(other, _)| reaches(**other));
        reached.for_each(|(_, class)| settle(class, rights));
        if reaches(AclTag::Group(0)) {
            settle(&mut self.unnamed, rights);
        }
    }

    /// As setfacl does, a default ACL takes the base entries that it lacks from the folder's own.
    fn complete_from(&mut self, access: &Self) {
        for (tag, class) in &mut self.classes {
            if !class.is_named {
                class.allowed = access.classes[tag].allowed & !class.denied;
            }
        }
    }

    fn finish(&self, is_folder: bool) -> Vec<AclEntry> {
        let entry = |(&tag, class): (&AclTag, &Settled)| {
            let whole = meanings(is_folder).into_iter().filter(|it| class.allowed & it.1 == it.1);
            AclEntry { tag, bits: whole.map(|(bit, _)| bit).sum() }
        };
        let mut acl: Vec<_> = self.classes.iter().map(entry).collect();
        if let [_, masked @ .., other] = &acl[..]
            && masked.len() > 1
        {
            // Linux passes over an ACL whose mask is empty, and those whom it denies would count
            // as others.
            let bits = masked.iter().fold(0, |sum, it| sum | it.bits);
            let mask =
                AclEntry { tag: AclTag::Mask, bits: if bits == 0 { other.bits } else { bits } };
            acl.insert(acl.len() - 1, mask);
        }
        acl
    }
}

pub fn class_of(ace: &Ace<'_>) -> Class {
    if ace.flags & IS_GROUP == 0 { Class::User } else { Class::Group }
}

pub fn to_posix<'a>(
    aces: impl Iterator<Item = Ace<'a>>,
    is_folder: bool,
    id_of: impl Fn(Who<'a>, Class) -> Result<u32>,
) -> Result<Acls> {
    let (mut access, mut default) = (Draft::new(), None);
    for (index, ace) in aces.enumerate() {
        let inherits = ace.flags & (INHERIT | INHERIT_ONLY) != 0;
        // POSIX hands an entry down to files and folders alike, which must not widen a grant.
        let fits_posix = is_folder && (ace.kind == DENY || ace.flags & INHERIT == INHERIT);
        if index >= MAX_ACES {
            return fail(Status::Fbig);
        } else if ace.kind > DENY
            || ace.flags & !(INHERIT | INHERIT_ONLY | IS_GROUP) != 0
            || (inherits && !fits_posix)
        {
            return fail(Status::AttrNotSupp);
        }
        let tag = match ace.who {
            OWNER => AclTag::Owner,
            GROUP => AclTag::OwningGroup,
            EVERYONE => AclTag::Other,
            who if ace.flags & IS_GROUP != 0 => AclTag::Group(id_of(who, Class::Group)?),
            who => AclTag::User(id_of(who, Class::User)?),
        };
        if inherits {
            default.get_or_insert_with(Draft::new).add(tag, &ace);
        }
        if ace.flags & INHERIT_ONLY == 0 {
            access.add(tag, &ace);
        }
    }
    let default = default.map(|mut default| {
        default.complete_from(&access);
        default.finish(is_folder)
    });
    Ok(Acls { access: access.finish(is_folder), default: default.unwrap_or_default() })
}

#[cfg(test)]
mod tests;
