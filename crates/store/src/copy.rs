//! Backups, restores and transfers, which are one copy with different marks.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use crate::database::sqlite::Sqlite;
use crate::database::{Access, Transaction};
use crate::records::Restoration;
use crate::row::{Value, values};
use crate::schema::Header;
use crate::tables::{ADDRESSES, STATE, placeholders};
use crate::writer::SET;
use crate::{Error, Location, Reader, Result, now};

/// More ids than a cluster gives out after a backup: so many, and so many for each second.
const IDS_SKIPPED: u64 = 10_000_000;
const IDS_SKIPPED_PER_SECOND: u64 = 1000;
const EVENTS_PER_ID: u64 = 10;
const ROUND_NUMBER: u64 = 1_000_000;

/// Copies a store as it is at one moment, while a server may be running, to a new SQLite file that
/// only this user can read. The file appears whole and synced, or not at all.
pub fn backup(from: &Location, to: &Path) -> Result<()> {
    let occupied = || Error::Occupied(to.display().to_string());
    if to.symlink_metadata().is_ok() {
        return Err(occupied());
    }
    let source = existing(from, Access::Read)?;
    let path = std::path::absolute(to)?;
    let folder = path.parent().ok_or_else(occupied)?;
    let draft = tempfile::Builder::new().prefix(".apportion-backup-").tempfile_in(folder)?;
    let target = Reader { database: Box::new(Sqlite::draft(draft.path())?) };
    target.make_tables()?;
    let backed_up = Some(now());
    source.snapshot(|source| {
        let header = source.header()?;
        header.expect_live()?;
        copy(source, &target, to.display(), || target.set_header(&Header { backed_up, ..header }))
    })??;
    drop(target);
    draft.as_file().sync_all()?;
    draft.persist_noclobber(&path).map_err(|failure| match failure.error.kind() {
        ErrorKind::AlreadyExists => occupied(),
        _ => failure.error.into(),
    })?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Fills an empty store from a backup, wholly or not at all. Job ids skip any that may have been
/// given out since the backup. Invitations, tokens, events and the servers' addresses are forgotten.
pub fn restore(backup: &Path, to: &Location) -> Result<Restoration> {
    let (source, header) = checked(backup).map_err(|error| match error {
        Error::Damaged(cause) => Error::Unsound(cause),
        error => error,
    })?;
    let backed_up = header.backed_up.ok_or_else(|| Error::NotBackup(backup.to_owned()))?;
    let seconds = now().saturating_sub(backed_up).div_ceil(1000);
    let unused = source.next_id()? + IDS_SKIPPED + IDS_SKIPPED_PER_SECOND * seconds;
    let first_id = unused.next_multiple_of(ROUND_NUMBER);
    let restoration = Restoration { backed_up, first_id };
    let target = Reader::lead(to)?;
    copy(&source, &target, to, || {
        let database = &target.database;
        database.write("DELETE FROM addresses", &[])?;
        // One that was used up or withdrawn since the backup must not come back.
        database.write("DELETE FROM settings WHERE name = 'invitations'", &[])?;
        database.write("DELETE FROM tokens", &[])?;
        // So that whoever followed events since the backup is told of a gap.
        let (gap, nothing) =
            (source.last_event()? + EVENTS_PER_ID * first_id, Value::record(&[0; 0]));
        database.write("DELETE FROM events", &[])?;
        database.write("INSERT INTO events VALUES (?1, ?2)", values![gap, nothing])?;
        database.write(SET, values!["restoration", Value::record(&Some(restoration))])?;
        let epoch = now().max(header.epoch.max(target.header()?.epoch) + 1);
        target.set_header(&Header { epoch, first_id, backed_up: None, moved_to: None })
    })?;
    Ok(restoration)
}

/// Moves a stopped server's state to an empty store. The source then refuses servers, and says
/// where its state went.
///
/// The source is closed just before the target commits, so the two are never both live. If the
/// move is cut short between them, making it again completes it.
pub fn transfer(from: &Location, to: &Location) -> Result<()> {
    // Leading would make a file that is missing.
    existing(from, Access::Read)?;
    let source = existing(from, Access::Lead)?;
    let mut header = source.header()?;
    let place = match to {
        Location::File(path) => std::path::absolute(path)?.display().to_string(),
        _ => to.to_string(),
    };
    header.moved_to.take_if(|earlier| *earlier == place);
    header.expect_live()?;
    source.database.prepare_to_write()?;
    let target = Reader::lead(to)?;
    let mut closed = false;
    let copied = copy(&source, &target, to, || {
        // Raised, to fence any server that still has either open.
        header.epoch = header.epoch.max(target.header()?.epoch) + 1;
        target.set_header(&header)?;
        // A read brings out any write that has failed, while the source is still untouched.
        target.header()?;
        header.moved_to = Some(place);
        source.database.within(Transaction::Write, || source.set_header(&header))?;
        closed = true;
        Ok(())
    });
    copied.map_err(|error| if closed { Error::Unfinished(error.into()) } else { error })
}

fn checked(backup: &Path) -> Result<(Reader, Header)> {
    let source = existing(&Location::file(backup), Access::Read)?;
    source.check()?;
    source.header().map(|header| (source, header))
}

fn existing(location: &Location, access: Access) -> Result<Reader> {
    let reader = Reader::connect(location, access)?;
    if reader.has_tables()? && reader.header()?.epoch > 0 {
        Ok(reader)
    } else {
        Err(Error::Empty(location.to_string()))
    }
}

/// Copies every row to a target that has no state, and calls `finish` in the same transaction.
fn copy(
    source: &Reader,
    target: &Reader,
    place: impl ToString,
    finish: impl FnOnce() -> Result<()>,
) -> Result<()> {
    target.database.within(Transaction::Write, || {
        if target.has_state()? {
            return Err(Error::Occupied(place.to_string()));
        }
        for table in STATE.iter().chain([&ADDRESSES]) {
            // A standby may already have announced itself in the target.
            let conflict = if table.name == ADDRESSES.name { "ON CONFLICT DO NOTHING" } else { "" };
            table.walk(source, |page| {
                let values = placeholders(page[0].len());
                let sql = format!("INSERT INTO {} VALUES ({values}) {conflict}", table.name);
                page.iter().try_for_each(|row| target.database.write(&sql, row))
            })?;
        }
        finish()
    })
}
