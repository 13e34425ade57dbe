//! A file's bytes as text: unpacked, decoded, bounded, and with its start known in advance.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use apportion_notation::name::printable;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// How much is read to tell what a file is.
const OPENING: u64 = 256 << 10;
const LONGEST_LINE: usize = 1 << 20;
/// In bytes of text.
pub const LARGEST_LOG: u64 = 8 << 30;
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// A log or a node list that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub(crate) String);

/// A file that is about to be read.
pub struct Source<'a> {
    pub(crate) place: Place,
    /// The first lines.
    pub(crate) opening: String,
    pub(crate) text: Box<dyn BufRead + 'a>,
}

/// A file's name, for errors.
#[derive(Clone, Debug)]
pub(crate) struct Place(String);

impl Place {
    pub(crate) fn fault(&self, cause: impl ToString) -> Unreadable {
        Unreadable(printable(&format!("{}: {}", self.0, cause.to_string())))
    }

    pub(crate) fn fault_at(&self, line: u64, cause: impl ToString) -> Unreadable {
        Unreadable(printable(&format!("{}, line {line}: {}", self.0, cause.to_string())))
    }
}

impl<'a> Source<'a> {
    /// `name` is what errors call it.
    pub fn open(name: &str, bytes: impl Read + 'a) -> Result<Self, Unreadable> {
        let place = Place(name.to_owned());
        let mut bytes = BufReader::new(bytes);
        let bytes: Box<dyn Read> = match bytes.fill_buf().map_err(|it| place.fault(it))? {
            start if start.starts_with(&GZIP) => Box::new(MultiGzDecoder::new(bytes)),
            _ => Box::new(bytes),
        };
        let mut decoder = DecodeReaderBytesBuilder::new();
        let text = decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes);
        let (mut text, mut start) =
            (Lines { text, total: 0, line: 0, after_return: false }, vec![]);
        text.by_ref().take(OPENING).read_to_end(&mut start).map_err(|it| place.fault(it))?;
        let opening = String::from_utf8_lossy(&start).into_owned();
        Ok(Self { place, opening, text: Box::new(BufReader::new(Cursor::new(start).chain(text))) })
    }

    /// Whether it reads like a scenario, and not like a log or a list.
    pub fn is_toml(&self) -> bool {
        let mut lines = self.opening.lines().map(str::trim);
        let is_in_key = |it: char| it.is_alphanumeric() || "_-.\" \t".contains(it);
        lines.find(|line| !line.is_empty() && !line.starts_with('#')).is_none_or(|line| {
            line.starts_with('[') || line.trim_start_matches(is_in_key).starts_with('=')
        }) && !self.opening.starts_with("sep=")
    }

    /// All of it, as UTF-8.
    pub fn into_text(self) -> impl Read + 'a {
        self.text
    }
}

/// Ends every line with a line feed alone, and bounds what a small packed file can turn into.
struct Lines<R> {
    text: R,
    total: u64,
    line: usize,
    after_return: bool,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (read, mut kept) = (self.text.read(buffer)?, 0);
            for position in 0..read {
                let byte = buffer[position];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    self.line = if buffer[kept] == b'\n' { 0 } else { self.line + 1 };
                    kept += 1;
                }
            }
            self.total += read as u64;
            if self.line > LONGEST_LINE {
                return Err(io::Error::other("a line is longer than 1MiB"));
            } else if self.total > LARGEST_LOG {
                return Err(io::Error::other("it is larger than 8GiB"));
            } else if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};

    use super::{LARGEST_LOG, Lines};

    #[test]
    fn text_without_end_is_refused_at_the_limit() {
        let text = io::repeat(b'\n').take(1 << 20);
        let mut lines = Lines { text, total: LARGEST_LOG - 1000, line: 0, after_return: false };
        assert!(io::copy(&mut lines, &mut io::sink()).unwrap_err().to_string().contains("8GiB"));
    }
}
