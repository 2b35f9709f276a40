//! Handles last as long as their files, and no longer.

use std::fs;

use wirefs_store::*;

use crate::served::*;

#[test]
fn a_handle_survives_renames_and_a_restart() {
    for served in everywhere() {
        let (file, folder) = (served.put("a/b/file", b"kept"), served.find("a/b"));
        let (root, above) = (served.root(), served.find("a"));
        served.worker().rename(&folder, b"file", &folder, b"renamed").unwrap();
        served.worker().rename(&above, b"b", &root, b"moved").unwrap();
        let (id, verifier) = (served.store.server_id(), served.store.write_verifier());

        let served = served.restart(|_, _| {});
        assert_eq!(served.contents(&file).unwrap(), b"kept");
        assert_eq!((served.root(), served.find("moved/renamed")), (root, file));
        assert_eq!(served.worker().parent(&folder).unwrap().unwrap().handle, root);
        assert_eq!(served.store.server_id(), id);
        assert_ne!(served.store.write_verifier(), verifier);
    }
}

#[test]
fn a_handle_survives_a_local_move_and_the_loss_of_the_table() {
    for served in everywhere() {
        let (moved, stayed) = (served.put("a/one", b"moved"), served.put("a/two", b"stayed"));
        let served = served.restart(|folder, _| {
            fs::create_dir_all(folder.join("x/y")).unwrap();
            fs::rename(folder.join("a/one"), folder.join("x/y/z")).unwrap();
        });
        assert_eq!(served.contents(&moved).unwrap(), b"moved");
        assert_eq!(served.find("x/y/z"), moved);
        let served = served.restart(|_, state| fs::remove_file(state.join("names")).unwrap());
        assert_eq!(served.contents(&stayed).unwrap(), b"stayed");
    }
}

#[test]
fn a_handle_never_leads_to_the_file_that_took_its_number() {
    for served in everywhere() {
        let (ours, theirs) = (served.put("ours", b"old"), served.put("theirs", b"old"));
        served.worker().remove(&served.root(), b"ours", None).unwrap();
        assert_ne!(served.create("ours"), ours);
        assert_eq!(served.contents(&ours), Err(Error::Stale));
        let served = served.restart(|folder, _| {
            fs::remove_file(folder.join("theirs")).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
            fs::write(folder.join("another"), b"new").unwrap();
        });
        assert_eq!(served.contents(&theirs), Err(Error::Stale));
        assert_eq!(served.worker().attributes(&ours), Err(Error::Stale));
        assert_ne!(served.find("another"), theirs);
    }
}

#[test]
fn no_altered_handle_is_accepted() {
    for served in everywhere() {
        let file = served.put("file", b"secret");
        served.contents(&file).unwrap();
        let used =
            |bytes: &[u8]| Handle::from_bytes(bytes).and_then(|handle| served.contents(&handle));
        for bit in 0..file.as_bytes().len() * 8 {
            let mut bytes = file.as_bytes().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(used(&bytes), Err(Error::Stale | Error::BadHandle)), "bit {bit}");
        }
        for length in (0..100).filter(|length| *length != file.as_bytes().len()) {
            let mut bytes = file.as_bytes().to_vec();
            bytes.resize(length, 0);
            assert!(
                matches!(used(&bytes), Err(Error::Stale | Error::BadHandle)),
                "length {length}"
            );
        }
        let served = served.restart(|_, state| fs::remove_file(state.join("identity")).unwrap());
        assert_eq!(served.worker().check(&file), Err(Error::Stale));
    }
}

#[test]
fn nothing_leads_out_of_the_export() {
    for served in everywhere() {
        served.put("inner/folder/file", b"");
        std::os::unix::fs::symlink("/", served.path("inner/link")).unwrap();
        let inner = served.store.add_export(&served.path("inner"), None).unwrap();
        let (context, root) = (Context { export: &inner, ..served.worker() }, inner.root());
        for name in [&b".."[..], b".", b"folder/file", b"a\0b", b"/"] {
            assert_eq!(context.lookup(&root, name), failure(Errno::ILSEQ));
        }
        assert_eq!(context.lookup(&root, b""), failure(Errno::INVAL));
        assert_eq!(context.lookup(&root, &[b'x'; 256]), failure(Errno::NAMETOOLONG));
        assert_eq!(context.parent(&root), Ok(None));
        assert_eq!(context.attributes(&served.root()), Err(Error::Stale));
        let link = context.lookup(&root, b"link").unwrap().handle;
        assert_eq!(context.lookup(&link, b"etc"), Err(Error::NotDirectory(Kind::Symlink)));

        let folder = context.lookup(&root, b"folder").unwrap().handle;
        assert_eq!(context.parent(&folder).unwrap().unwrap().handle, root);
        fs::rename(served.path("inner/folder"), served.path("outside")).unwrap();
        assert_eq!(context.parent(&folder), Err(Error::Stale));
    }
}

#[test]
fn an_fsid_carries_handles_to_a_new_path_but_not_to_another_folder() {
    for served in everywhere() {
        served.put("old/file", b"kept");
        served.put("other/file", b"other");
        let export = |name| served.store.add_export(&served.path(name), Some("7")).unwrap();
        let old = export("old");
        assert!(std::sync::Arc::ptr_eq(&old, &export("old")));
        let context = Context { export: &old, ..served.worker() };
        let file = context.lookup(&old.root(), b"file").unwrap().handle;
        fs::rename(served.path("old"), served.path("new")).unwrap();
        assert_eq!(
            contents(Context { export: &export("new"), ..context }, &file).unwrap(),
            b"kept"
        );
        assert_eq!(
            contents(Context { export: &export("other"), ..context }, &file),
            Err(Error::Stale)
        );
    }
}

#[test]
fn a_state_folder_takes_one_server_and_no_damaged_identity() {
    let served = in_memory();
    let second = Store::open(served.state.path()).err().unwrap().to_string();
    assert!(second.contains("another server is using it"), "{second}");

    let state = tempfile::tempdir().unwrap();
    fs::write(state.path().join("identity"), b"wirefs identity 1\nshort").unwrap();
    let damaged = Store::open(state.path()).err().unwrap().to_string();
    assert!(damaged.contains("identity file is damaged"), "{damaged}");
}

#[test]
fn a_stored_identity_of_version_1_gives_the_same_ids() {
    let served = in_memory().restart(|_, state| {
        let stored = b"wirefs identity 1\n0123456789abcdefthe id of server";
        fs::write(state.join("identity"), stored).unwrap();
    });
    assert_eq!(&served.store.server_id(), b"the id of server");
    let id = |path: &str, fsid| served.store.add_export(path.as_ref(), fsid).unwrap().id();
    assert_eq!(id("/", Some("7")), ExportId(0xf661_a3be_a008_bab9));
    assert_eq!(id("/", None), ExportId(0xe97f_d80f_998a_b08b));
}
