//! A torn write loses nothing acknowledged, and damage is reported with the way back.

use std::fs;
use std::path::{Path, PathBuf};

use apportion_store::{Error, Location, Reader, Store, backup};

use crate::samples::{add, contents, fill};
use crate::site::Site;

const PAGE: usize = 4096;
const FRAME: usize = PAGE + 24;

on_each_database!(a_changed_record_is_reported_by_its_table_and_key);

fn a_changed_record_is_reported_by_its_table_and_key(site: &Site) {
    let (location, mut store) = site.store();
    fill(&mut store);
    store.check().unwrap();
    site.tamper(
        &location,
        "UPDATE records SET command = substr(command, 2) WHERE submission = 280",
    );
    let file = site.path();
    for failed in [store.command(280).map(drop), store.check(), backup(&location, &file)] {
        assert_reports(&failed.unwrap_err(), "table records, row 280");
    }
    assert!(!file.exists());
}

fn assert_reports(error: &Error, place: &str) {
    let text = error.to_string();
    assert!(matches!(error, Error::Damaged(_)) && !error.is_passing(), "{text}");
    assert!(text.to_lowercase().contains(place) && text.contains("`apportion restore`"), "{text}");
}

fn log_of(database: &Path) -> PathBuf {
    format!("{}-wal", database.display()).into()
}

/// The files of a server that was killed after three batches, each of one job.
struct Crash {
    database: Vec<u8>,
    log: Vec<u8>,
    /// Where each batch ends in the log.
    ends: [usize; 3],
}

impl Crash {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        let mut store = Store::open(&Location::file(&path)).unwrap();
        store.scrub();
        let ends = [1, 2, 3].map(|key| {
            add(&mut store, key, 0);
            store.commit().unwrap();
            log_of(&path).metadata().unwrap().len() as usize
        });
        Self { database: fs::read(&path).unwrap(), log: fs::read(log_of(&path)).unwrap(), ends }
    }

    /// How many jobs a server finds with this log.
    fn recover(&self, log: &[u8]) -> Result<usize, Error> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        fs::write(&path, &self.database).and_then(|()| fs::write(log_of(&path), log)).unwrap();
        let store = Store::open(&Location::file(&path)).inspect_err(|_| {
            assert!(fs::read(&path).unwrap() == self.database);
            assert!(fs::read(log_of(&path)).unwrap() == log);
        })?;
        store.check()?;
        Ok(store.submissions(0, false, 9)?.len())
    }
}

#[test]
fn a_log_cut_anywhere_in_its_last_batch_loses_only_that() {
    let crash = Crash::new();
    let [_, start, end] = crash.ends;
    let near_an_edge = |cut: usize| (cut - start + 2) % FRAME < 28;
    for cut in (start..end).filter(|&cut| near_an_edge(cut) || cut % 127 == 0) {
        assert_eq!(crash.recover(&crash.log[..cut]).unwrap(), 2, "cut at {cut}");
    }
    assert_eq!(crash.recover(&crash.log).unwrap(), 3);
}

#[test]
fn a_hole_in_the_log_is_a_torn_write_only_in_its_last_batch() {
    let crash = Crash::new();
    let [_, last_batch, _] = crash.ends;
    for start in (0..crash.log.len() - 512).step_by(512) {
        let mut log = crash.log.clone();
        log[start..start + 512].fill(0);
        // The header of a batch's last frame is the only evidence that the batch was committed.
        let hides_commit = (last_batch - FRAME - 511..last_batch - PAGE).contains(&start);
        match crash.recover(&log) {
            Ok(jobs) if log == crash.log => assert_eq!(jobs, 3),
            Ok(jobs) if start >= last_batch => assert_eq!(jobs, 2, "hole at {start}"),
            Ok(jobs) => assert!(hides_commit, "{jobs} jobs, and no report of a hole at {start}"),
            Err(error) => {
                assert!(start < last_batch, "hole at {start}: {error}");
                assert_reports(&error, "near byte");
            }
        }
    }
}

#[test]
fn a_last_batch_that_lost_its_first_block_is_a_torn_write() {
    let crash = Crash::new();
    let (mut log, start) = (crash.log.clone(), crash.ends[1]);
    log[start..(start + 24).next_multiple_of(PAGE)].fill(0);
    assert_eq!(crash.recover(&log).unwrap(), 2);
}

#[test]
fn no_zeroed_page_goes_unreported_or_is_written_over() {
    let site = Site::sqlite();
    let (location, mut store) = site.store();
    fill(&mut store);
    let committed = contents(&store).unwrap();
    drop(store);
    let sound = fs::read(location.to_string()).unwrap();
    let (mut at_open, mut at_read) = (0, 0);
    for start in (PAGE..sound.len()).step_by(PAGE) {
        let (path, mut bytes) = (site.path(), sound.clone());
        bytes[start..start + PAGE].fill(0);
        fs::write(&path, &bytes).unwrap();
        let location = Location::file(&path);
        let read = Store::open(&location).map(|mut store| {
            let read = contents(&store);
            store.scrub();
            read
        });
        match read {
            Err(error) => {
                assert_reports(&error, "page");
                at_open += 1;
            }
            Ok(Err(error)) => {
                assert_reports(&error, "table");
                at_read += 1;
            }
            // It was a free page.
            Ok(Ok(found)) => {
                assert!(found == committed);
                continue;
            }
        }
        assert!(fs::read(&path).unwrap() == bytes, "page at {start}");
        assert!(Reader::open(&location).and_then(|reader| reader.check()).is_err());
    }
    assert!(at_open > 20 && at_read > 0, "{at_open} at open, {at_read} at a read");
}

/// A store too large to check at each start has only this.
#[test]
fn a_read_that_meets_a_zeroed_page_says_which() {
    let site = Site::sqlite();
    let (location, mut store) = site.store();
    fill(&mut store);
    drop(store);
    let mut bytes = fs::read(location.to_string()).unwrap();
    let page = bytes.windows(7).rposition(|text| text == b"Evicted").unwrap() / PAGE;
    bytes[page * PAGE..][..PAGE].fill(0);
    fs::write(location.to_string(), &bytes).unwrap();
    let error = contents(&Reader::open(&location).unwrap()).unwrap_err();
    assert_reports(&error, &format!("page {}", page + 1));
}
