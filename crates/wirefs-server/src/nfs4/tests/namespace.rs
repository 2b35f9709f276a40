use std::collections::BTreeMap;

use wirefs_proto::xdr::Decoder;

use super::site::*;

const FOLDERS: &[&str] = &["srv/a/inner/deep", "srv/a/plain/inner", "srv/b", "srv/private", "home"];
const EXPORTS: &str = "
    /srv/a            192.0.2.1(ro,no_root_squash)
    /srv/a/inner/deep 192.0.2.1(rw,no_root_squash) 192.0.2.2(rw,no_root_squash)
    /srv/b            192.0.2.1(rw,no_root_squash)
    /home             192.0.2.2(rw,no_root_squash)
";

/// Reads a folder in replies of `max_bytes`, and returns each name with its value of `attribute`.
fn list(host: &Host<'_>, path: &str, attribute: u32, max_bytes: u32) -> Vec<(String, Vec<u8>)> {
    let (folder, mut entries) = (host.find(path).unwrap(), Vec::new());
    let attributes = Bitmap::of(&[attribute]);
    let mut args =
        ReaddirArgs { cookie: 0, verifier: [0; 8], max_name_bytes: 0, max_bytes, attributes };
    loop {
        let answer = host.on(&folder, Operation::Readdir(args));
        args.verifier = answer.get();
        let mut body = answer.body();
        assert!(body.rest().len() <= max_bytes as usize);
        body.get::<Verifier>().unwrap();
        while let Some(Entry { cookie, name, attributes }) = body.get().unwrap() {
            entries.push((String::from_utf8(name.to_vec()).unwrap(), attributes.values.to_vec()));
            args.cookie = cookie;
        }
        if body.bool().unwrap() {
            entries.sort();
            return entries;
        }
    }
}

fn names(host: &Host<'_>, path: &str) -> Vec<String> {
    list(host, path, attr::FILEHANDLE, 160).into_iter().map(|(name, _)| name).collect()
}

fn create_in(host: &Host<'_>, path: &str) -> Result<(), Status> {
    host.open_with(&host.find(path)?, creating("new")).map(drop)
}

#[test]
fn a_client_sees_only_the_way_to_its_exports() {
    let site = Site::with(FOLDERS, EXPORTS);
    let (one, two) = (site.mount(1), site.mount(2));
    assert_eq!(names(&one, ""), ["srv"]);
    assert_eq!(names(&one, "srv"), ["a", "b"]);
    assert_eq!(names(&two, ""), ["home", "srv"]);
    assert_eq!(names(&two, "srv/a"), ["inner"]);
    for hidden in ["home", "srv/private", "state"] {
        assert_eq!(one.find(hidden), Err(Status::NoEnt));
    }
    assert_eq!(create_in(&one, "srv"), Err(Status::Rofs));
    assert_eq!(site.exchange(3, [0; 8]).status(), Status::Access);
}

#[test]
fn a_borrowed_or_altered_handle_is_refused() {
    let site = Site::with(FOLDERS, EXPORTS);
    let (one, two) = (site.mount(1), site.mount(2));
    let mut handle = one.find("srv/b").unwrap();
    assert_eq!(two.on(&handle, Operation::GetFh).status(), Status::Access);
    *handle.last_mut().unwrap() ^= 1;
    assert_eq!(one.on(&handle, Operation::GetFh).status(), Status::Stale);
    assert_eq!(one.on(b"abc", Operation::GetFh).status(), Status::BadHandle);
}

#[test]
fn a_nested_export_has_its_own_options() {
    let site = Site::with(FOLDERS, EXPORTS);
    let host = site.mount(1);
    std::fs::create_dir(site.path("srv/a/plain/inner/deep")).unwrap();
    assert_eq!(create_in(&host, "srv/a/inner"), Err(Status::Rofs));
    assert_eq!(create_in(&host, "srv/a/plain/inner/deep"), Err(Status::Rofs));
    assert_eq!(create_in(&host, "srv/a/inner/deep"), Ok(()));
    let [(_, listed)] = &list(&host, "srv/a/inner", attr::FILEHANDLE, 4096)[..] else { panic!() };
    assert_eq!(Decoder::new(listed).get(), Ok(&host.find("srv/a/inner/deep").unwrap()[..]));
}

#[test]
fn no_name_is_moved_or_linked_across_the_border_of_a_nested_export() {
    let site = Site::with(FOLDERS, &EXPORTS.replace("(ro,", "(rw,"));
    let host = site.mount(1);
    create_in(&host, "srv/a").unwrap();
    let inner = host.find("srv/a/inner/deep").unwrap();
    for (from, change) in [
        ("srv/a", Operation::Rename(RenameArgs { from: b"new", to: b"moved" })),
        ("srv/a/new", Operation::Link(b"linked")),
    ] {
        let from = host.find(from).unwrap();
        let call = [Operation::PutFh(&from), Operation::SaveFh, Operation::PutFh(&inner), change];
        assert_eq!(host.call(&call).status(), Status::Xdev);
    }
}

#[test]
fn going_up_retraces_the_way_down() {
    let site = Site::with(FOLDERS, EXPORTS);
    for host in [site.mount(1), site.mount(2)] {
        assert_eq!(host.find("srv/a/inner/deep/..").unwrap(), host.find("srv/a/inner").unwrap());
        assert_eq!(host.find("srv/a/../..").unwrap(), host.find("").unwrap());
        assert_eq!(host.find(".."), Err(Status::NoEnt));
    }
}

#[test]
fn an_fsid_0_export_is_the_root() {
    let exports = "/srv/a 192.0.2.1(ro,no_root_squash,fsid=0)\n/home 192.0.2.1(rw)";
    let site = Site::with(FOLDERS, exports);
    let host = site.mount(1);
    assert_eq!(names(&host, ""), ["inner", "plain"]);
    assert_eq!(host.find(".."), Err(Status::NoEnt));
    assert_eq!(host.find("home"), Err(Status::NoEnt));
}

#[test]
fn a_reload_shows_at_once() {
    let site = Site::with(FOLDERS, EXPORTS);
    let host = site.mount(1);
    let (root, gone) = (host.find("").unwrap(), host.find("srv/b").unwrap());
    let change = || {
        let answer = host.on(&root, Operation::Getattr(Bitmap::of(&[attr::CHANGE])));
        answer.get::<Attributes>().change.unwrap()
    };
    let before = change();
    site.export("/home 192.0.2.1(rw,no_root_squash)");
    assert_eq!(names(&host, ""), ["home"]);
    assert_ne!(change(), before);
    assert_eq!(host.on(&gone, Operation::GetFh).status(), Status::Stale);
}

#[test]
fn a_long_listing_has_each_name_once_with_its_type() {
    let site = Site::new();
    let mut made = BTreeMap::new();
    for number in 0..300 {
        let name = format!("{number:0width$}", width = number % 9);
        let path = site.path("data").join(&name);
        let kind = match number % 40 {
            0 => std::fs::create_dir(path).map(|()| FileType::Directory),
            _ => std::fs::write(path, "").map(|()| FileType::Regular),
        };
        made.insert(name, (kind.unwrap() as u32).to_be_bytes().to_vec());
    }
    assert_eq!(list(&site.mount(1), "", attr::TYPE, 1000), Vec::from_iter(made));
}
