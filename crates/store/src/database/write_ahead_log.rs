//! Tells damage in SQLite's write-ahead log from a torn write.
//!
//! SQLite ends the log at the first frame with a wrong checksum, and says nothing. That is right
//! after a torn write, but after damage it drops acknowledged batches. A transaction is written only
//! once the one before is synced, so a sound frame that follows a commit proves that all before it
//! was once whole. The format is at <https://sqlite.org/fileformat2.html#walformat>.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use crate::{Error, Result};

const HEADER: usize = 32;
const FRAME_HEADER: usize = 24;
/// SQLite's default, which every store has.
const PAGE: usize = 4096;

type Checksum = [u32; 2];

/// Must come before any write to the database, which would go over the evidence.
pub(super) fn check(database: &Path) -> Result<()> {
    let mut path = database.canonicalize().unwrap_or_else(|_| database.into()).into_os_string();
    path.push("-wal");
    let mut log = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let Some(offset) = first_damage(&mut log)? else { return Ok(()) };
    // A running server may have overtaken the first reading.
    log.rewind()?;
    if first_damage(&mut log)? != Some(offset) {
        return Ok(());
    }
    let path = path.display();
    Err(Error::Damaged(format!(
        "near byte {offset} of {path}, which has committed work after that"
    )))
}

fn first_damage(log: &mut impl Read) -> Result<Option<usize>> {
    let mut header = [0; HEADER];
    if !fill(log, &mut header)? {
        return Ok(None);
    }
    // The magic number is odd if the machine that wrote the log was big-endian.
    let word = if header[3] & 1 == 1 { u32::from_be_bytes } else { u32::from_le_bytes };
    let mut previous = stored(&header[24..]);
    let header_is_sound = header[0] != 0 && sum([0, 0], &header[..24], word) == previous;
    let mut broken_at = (!header_is_sound).then_some(0);
    let (mut frame, mut offset, mut follows_commit) = ([0; FRAME_HEADER + PAGE], HEADER, false);
    while fill(log, &mut frame)? {
        let (head, page) = frame.split_at(FRAME_HEADER);
        // Frames with another salt are left over from before the log was last reused.
        let is_current = !header_is_sound || head[8..16] == header[16..24];
        let is_blank = head[..4] == [0; 4];
        let is_sound = is_current
            && !is_blank
            && sum(sum(previous, &head[..8], word), page, word) == stored(&head[16..]);
        if !is_sound {
            broken_at.get_or_insert(offset);
        } else if follows_commit && broken_at.is_some() {
            return Ok(broken_at);
        }
        // A hole also spoils the frame after it, whose checksum goes on from one that is lost.
        let in_hole = is_blank || previous == [0, 0];
        // A commit before the break proves nothing: the next batch may be torn from its first byte.
        follows_commit = broken_at.is_some()
            && ((is_current && head[4..8] != [0; 4]) || (follows_commit && in_hole));
        previous = stored(&head[16..]);
        offset += frame.len();
    }
    Ok(None)
}

/// False at the end of the file.
fn fill(log: &mut impl Read, buffer: &mut [u8]) -> Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        read => Ok(read.map(|()| true)?),
    }
}

fn stored(bytes: &[u8]) -> Checksum {
    [0, 1].map(|index| u32::from_be_bytes(bytes.as_chunks().0[index]))
}

fn sum(start: Checksum, bytes: &[u8], word: fn([u8; 4]) -> u32) -> Checksum {
    let (pairs, _) = bytes.as_chunks().0.as_chunks();
    pairs.iter().fold(start, |[first, second], &[even, odd]| {
        let first = first.wrapping_add(word(even)).wrapping_add(second);
        [first, second.wrapping_add(word(odd)).wrapping_add(first)]
    })
}
