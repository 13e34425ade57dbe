//! Backups, restores and transfers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use apportion_store::{Error, Location, Reader, Store, announce, backup, restore, transfer};

use crate::samples::{act, add, contents, fill, invitation};
use crate::site::{Site, now};

on_each_database!(
    a_restore_has_all_that_was_committed_and_reuses_no_id,
    a_backup_under_load_is_of_one_moment,
    a_backup_is_private_and_overwrites_nothing,
    a_restore_is_refused_by_a_store_with_state,
    a_restore_that_fails_leaves_nothing,
    a_transfer_moves_everything_there_and_back,
    a_transfer_that_was_cut_short_can_be_made_again,
);

/// The backup of a filled store, and what was in it.
fn backed_up(site: &Site) -> (PathBuf, String) {
    let ((location, mut store), file) = (site.store(), site.path());
    fill(&mut store);
    store.set_invitations(&[invitation()]).and_then(|()| store.commit()).unwrap();
    announce(&location, &["old:1".to_owned()]).unwrap();
    let committed = contents(&store).unwrap();
    add(&mut store, 999, 0);
    backup(&location, &file).unwrap();
    (file, committed)
}

fn a_restore_has_all_that_was_committed_and_reuses_no_id(site: &Site) {
    let (file, committed) = backed_up(site);
    site.tamper(&Location::file(&file), "UPDATE server SET backed_up = backed_up - 86400000");
    let (target, before) = (site.location(), now());
    let restoration = restore(&file, &target).unwrap();
    let mut store = Store::open(&target).unwrap();
    assert!(contents(&store).unwrap() == committed && store.epoch() > before);
    assert!(restoration.backed_up <= before - 86_400_000);
    assert_eq!(restoration.first_id, 97_000_000);
    assert_eq!(store.restoration().unwrap(), Some(restoration));
    assert!(store.invitations().unwrap().is_empty() && store.servers().unwrap().is_empty());
    store.set_restoration(None).and_then(|()| store.commit()).unwrap();

    let second = site.path();
    backup(&target, &second).unwrap();
    assert!(restore(&second, &Location::memory()).unwrap().first_id > 107_000_000);
    assert_eq!([400, 401].map(|key| add(&mut store, key, 0)), [97_000_000, 97_000_001]);
    store.add_act(None, &act("third")).unwrap();
    assert_eq!(store.acts(u64::MAX, 1).unwrap(), [(3, act("third"))]);
}

fn a_backup_under_load_is_of_one_moment(site: &Site) {
    let ((location, mut store), file) = (site.store(), site.path());
    let mut submit = |key: u64| {
        let id = add(&mut store, key, 0);
        store.set_policy(&id.to_string()).and_then(|()| store.commit()).unwrap();
    };
    (0..20).for_each(&mut submit);
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| backup(&location, &file).unwrap());
        (20..).take_while(|_| !copying.is_finished()).for_each(submit);
    });
    let copy = Reader::open(&Location::file(file)).unwrap();
    let counts = [true, false].map(|ended| copy.submissions(0, ended, u32::MAX).unwrap().len());
    assert_eq!(counts, [copy.policy().unwrap().parse::<usize>().unwrap(); 2]);
}

fn a_backup_is_private_and_overwrites_nothing(site: &Site) {
    let ((file, _), (location, _store)) = (backed_up(site), site.store());
    let bytes = fs::read(&file).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(matches!(backup(&location, &file), Err(Error::Occupied(_))));
    let refusal = Store::open(&Location::file(&file)).unwrap_err();
    assert!(refusal.to_string().contains("`apportion restore`") && !refusal.is_passing());
    assert!(fs::read(&file).unwrap() == bytes);

    let folder = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(folder.path()).unwrap().count();
    assert!(matches!(backup(&site.location(), &folder.path().join("b")), Err(Error::Empty(_))));
    backup(&location, &folder.path().join("b")).unwrap();
    assert_eq!(files(), 1);
}

fn a_restore_is_refused_by_a_store_with_state(site: &Site) {
    let ((file, _), (target, mut store)) = (backed_up(site), site.store());
    store.set_policy("mine").and_then(|()| store.commit()).unwrap();
    drop(store);
    assert!(matches!(restore(&file, &target), Err(Error::Occupied(_))));
    assert_eq!(Store::open(&target).unwrap().policy().unwrap(), "mine");
}

fn a_restore_that_fails_leaves_nothing(site: &Site) {
    let ((file, committed), (target, _)) = (backed_up(site), site.store());
    let live = site.path();
    Store::open(&Location::file(&live)).unwrap();
    assert!(matches!(restore(&live, &target), Err(Error::NotBackup(_))));
    let (cut, bytes) = (site.path(), fs::read(&file).unwrap());
    fs::write(&cut, &bytes[..bytes.len() / 2]).unwrap();
    assert!(matches!(restore(&cut, &target), Err(Error::Unsound(_))));
    // The last table of the copy refuses its second row.
    site.tamper(&target, "CREATE UNIQUE INDEX obstacle ON acts ((id - id))");
    assert!(matches!(restore(&file, &target), Err(Error::Database(_))));
    site.tamper(&target, "DROP INDEX obstacle");
    restore(&file, &target).unwrap();
    assert!(contents(&Reader::open(&target).unwrap()).unwrap() == committed);
}

fn a_transfer_moves_everything_there_and_back(site: &Site) {
    let (home, away, back) = (Location::file(site.path()), site.location(), Location::memory());
    let mut store = Store::open(&home).unwrap();
    fill(&mut store);
    store.set_invitations(&[invitation()]).and_then(|()| store.commit()).unwrap();
    let (committed, epoch) = (contents(&store).unwrap(), store.epoch());
    drop(store);
    for (from, to) in [(&home, &away), (&away, &back)] {
        transfer(from, to).unwrap();
        let refusal = Store::open(from).unwrap_err();
        assert!(matches!(&refusal, Error::Moved(place) if *place == to.to_string()), "{refusal}");
    }
    assert!(matches!(transfer(&home, &site.location()), Err(Error::Moved(_))));
    let mut store = Store::open(&back).unwrap();
    assert!(contents(&store).unwrap() == committed);
    assert!((epoch + 1..epoch + 9).contains(&store.epoch()));
    assert_eq!((store.restoration().unwrap(), add(&mut store, 400, 0)), (None, 311));
    assert_eq!(store.invitations().unwrap(), [invitation()]);
}

fn a_transfer_that_was_cut_short_can_be_made_again(site: &Site) {
    let (source, (target, _)) = (Location::file(site.path()), site.store());
    fill(&mut Store::open(&source).unwrap());
    site.tamper(&target, "CREATE UNIQUE INDEX obstacle ON acts ((id - id))");
    assert!(matches!(transfer(&source, &target), Err(Error::Database(_))));
    let committed = contents(&Store::open(&source).unwrap()).unwrap();
    site.tamper(&target, "DROP INDEX obstacle");
    // As a crash between the two commits would leave it.
    site.tamper(&source, &format!("UPDATE server SET moved_to = '{target}'"));
    transfer(&source, &target).unwrap();
    assert!(matches!(transfer(&source, &target), Err(Error::Occupied(_))));
    assert!(contents(&Store::open(&target).unwrap()).unwrap() == committed);
}
