//! Reads the files that commands are given.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use apportion_notation::document::{Document, LARGEST_FILE};

/// The whole of a file, or of standard input for `-`. Stops reading once it is too large.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read =
        |source: &mut dyn Read| source.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes);
    let length = if path == "-" {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    let length = length.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length <= LARGEST_FILE, "{} is larger than {}MiB", path.display(), LARGEST_FILE >> 20);
    Ok(bytes)
}

pub(crate) fn document(path: &Path) -> Result<Document> {
    Ok(Document::new(path.to_string_lossy(), &read(path)?))
}
