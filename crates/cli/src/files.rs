//! Reads the files that commands are given.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use apportion_notation::document::{Document, LARGEST_FILE};
use apportion_sim::{LARGEST_LOG, Source};

/// A file, or standard input for `-`.
fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// Stops reading once it is too large.
fn whole(path: &Path, file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes);
    let length = length.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length <= LARGEST_FILE, "{} is larger than {}MiB", path.display(), LARGEST_FILE >> 20);
    Ok(bytes)
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    whole(path, open(path)?)
}

pub(crate) fn document(path: &Path) -> Result<Document> {
    Ok(Document::new(path.to_string_lossy(), &read(path)?))
}

/// For a file that may be a log, which is too large to hold.
pub(crate) fn source(path: &Path) -> Result<Source<'static>> {
    let length = path.metadata().map_or(0, |it| it.len());
    ensure!(length <= LARGEST_LOG, "{} is larger than {}GiB", path.display(), LARGEST_LOG >> 30);
    Ok(Source::open(&path.to_string_lossy(), open(path)?)?)
}

pub(crate) fn document_of(path: &Path, source: Source) -> Result<Document> {
    Ok(Document::new(path.to_string_lossy(), &whole(path, source.into_text())?))
}
