use super::*;

const FILE_OWNER: u32 = 1;
const FILE_GROUP: u32 = 10;

fn mapped(aces: &[Ace<'_>], is_folder: bool) -> Result<Acls> {
    let id_of = |who, _| if let Who::Id(id) = who { Ok(id) } else { fail(Status::BadOwner) };
    to_posix(aces.iter().copied(), is_folder, id_of)
}

/// RFC 8881 §6.2.1.
fn allowed_by_nfs4(aces: &[Ace<'_>], user: u32, groups: &[u32]) -> u32 {
    let applies = |ace: &&Ace<'_>| match ace.who {
        OWNER => user == FILE_OWNER,
        GROUP => groups.contains(&FILE_GROUP),
        Who::Id(id) if ace.flags & IS_GROUP != 0 => groups.contains(&id),
        Who::Id(id) => id == user,
        Who::Name(_) => true,
    };
    let allows = |right: u32| {
        aces.iter()
            .filter(applies)
            .find(|it| it.mask & right != 0)
            .is_some_and(|it| it.kind == ALLOW)
    };
    meanings(false).into_iter().filter(|it| allows(it.1)).map(|it| it.0).sum()
}

/// As Linux decides, which goes by the mode alone if the mask is empty.
fn allowed_by_posix(acl: &[AclEntry], user: u32, groups: &[u32]) -> u32 {
    let bits = |tag| acl.iter().find(|it| it.tag == tag).map(|it| it.bits);
    let (mask, other) = (bits(AclTag::Mask).unwrap_or(7), bits(AclTag::Other).unwrap());
    let owning = groups.contains(&FILE_GROUP).then_some(AclTag::OwningGroup);
    let tags = groups.iter().map(|&id| AclTag::Group(id)).chain(owning);
    let by_group = tags.filter_map(bits).reduce(|sum, bits| sum | bits);
    match bits(AclTag::User(user)).or(by_group) {
        _ if user == FILE_OWNER => bits(AclTag::Owner).unwrap(),
        _ if mask == 0 => owning.map_or(other, |_| 0),
        found => found.map_or(other, |bits| bits & mask),
    }
}

fn for_everybody(check: impl Fn(u32, &[u32])) {
    for user in 1..5 {
        for groups in [&[][..], &[10], &[11], &[12], &[10, 11], &[11, 12], &[10, 11, 12]] {
            check(user, groups);
        }
    }
}

#[test]
fn no_acl_that_is_set_grants_more_than_was_asked() {
    let mut dice = fastrand::Rng::with_seed(1);
    let whos = [OWNER, GROUP, EVERYONE, Who::Id(1), Who::Id(2), Who::Id(3)].map(|who| (who, 0));
    let whos = [&whos[..], &[10, 11, 12].map(|id| (Who::Id(id), IS_GROUP))].concat();
    for _ in 0..5000 {
        let count = dice.usize(..7);
        let random_ace = |_| {
            let (who, flags) = whos[dice.usize(..whos.len())];
            let mask = meanings(false).into_iter().filter(|_| dice.bool()).map(|it| it.1).sum();
            Ace { kind: dice.u32(..2), flags, mask, who }
        };
        let aces: Vec<_> = (0..count).map(random_ace).collect();
        let acl = mapped(&aces, false).unwrap().access;
        for_everybody(|user, groups| {
            let surplus =
                allowed_by_posix(&acl, user, groups) & !allowed_by_nfs4(&aces, user, groups);
            assert_eq!(surplus, 0, "user {user} in {groups:?}\n{aces:?}\n{acl:?}");
        });
    }
}

#[test]
fn an_acl_that_is_read_says_what_each_user_may_do() {
    use AclTag::*;
    let mut dice = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let tags = [Owner, User(2), User(3), OwningGroup, Group(11), Group(12), Mask, Other];
        let access = tags.map(|tag| AclEntry { tag, bits: dice.u32(u32::from(tag == Mask)..8) });
        let aces = from_posix(&Acls { access: access.into(), default: Vec::new() }, false);
        for_everybody(|user, groups| {
            assert_eq!(
                allowed_by_nfs4(&aces, user, groups),
                allowed_by_posix(&access, user, groups)
            );
        });
    }
}

#[test]
fn a_shared_folder_keeps_its_acls_on_the_way_there_and_back() {
    use AclTag::*;
    let acl = [(Owner, 7), (OwningGroup, 5), (Group(11), 7), (Mask, 7), (Other, 0)];
    let acl = acl.map(|(tag, bits)| AclEntry { tag, bits }).to_vec();
    let acls = Acls { access: AclEntry::of_mode(0o755), default: acl };
    assert_eq!(mapped(&from_posix(&acls, true), true), Ok(acls));
}

#[test]
fn what_posix_cannot_keep_is_refused() {
    let grant = |kind, flags| [Ace { kind, flags, mask: READ, who: Who::Id(2) }];
    let (audit, for_files, no_propagation) = (2, 0x01, 0x04);
    for (aces, is_folder) in [
        (grant(audit, 0), true),
        (grant(ALLOW, INHERIT), false),
        (grant(ALLOW, for_files), true),
        (grant(ALLOW, INHERIT_ONLY), true),
        (grant(ALLOW, INHERIT | no_propagation), true),
    ] {
        assert_eq!(mapped(&aces, is_folder), fail(Status::AttrNotSupp), "{aces:?}");
    }
}
