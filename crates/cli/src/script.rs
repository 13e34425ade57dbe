//! What is meant by a file that is submitted without `--`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::fs::{Access, access};

use crate::files;

const LONGEST_HEAD: u64 = 64 << 10;

/// The text to store for the script that `word` names. `None` if it is to be run where it is, in
/// which case `word` becomes a path that finds it.
///
/// Shell scripts are copied, as people expect of a batch system. Others look for modules and data
/// beside themselves, so a copy would break them.
pub(crate) fn capture(word: &mut OsString) -> Result<Option<Vec<u8>>> {
    let path = Path::new(&word);
    if !path.is_file() && is_on_path(path) {
        return Ok(None);
    }
    let is_executable = path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if is_executable && !is_for_a_shell(path) {
        *word = Path::new(".").join(path).into();
        return Ok(None);
    }
    let script = with_unix_line_ends(&files::read(path)?);
    let shown = path.display();
    ensure!(!script.is_empty(), "{shown} is empty");
    if !script.starts_with(b"#!")
        && (script.contains(&0) || path.extension().is_some_and(|it| it != "sh"))
    {
        bail!("{shown} does not start with a #! line; add one, or write `-- INTERPRETER {shown}`");
    }
    Ok(Some(script))
}

pub(crate) fn is_on_path(name: &Path) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).any(|folder| folder.join(name).is_file())
}

/// The start of a script that is run where it is, which is where its directives are.
pub(crate) fn head(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(LONGEST_HEAD).read_to_end(&mut start));
    start
}

/// False for a binary, and for a script whose first line names some other interpreter.
fn is_for_a_shell(path: &Path) -> bool {
    let start = head(path);
    let text = String::from_utf8_lossy(&start);
    match text.lines().next().unwrap_or_default().strip_prefix("#!") {
        Some(interpreter) => interpreter.split_whitespace().any(|word| word.ends_with("sh")),
        None => !text.starts_with("\x7fELF"),
    }
}

/// As an editor on Windows saves it, a script's first line would name no interpreter.
pub(crate) fn with_unix_line_ends(bytes: &[u8]) -> Vec<u8> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if !bytes.contains(&b'\n') {
        return bytes.iter().map(|&byte| if byte == b'\r' { b'\n' } else { byte }).collect();
    }
    let lines = || bytes.split_inclusive(|&byte| byte == b'\n');
    if !lines().next().is_some_and(|line| line.ends_with(b"\r\n")) {
        return bytes.to_vec();
    }
    let pieces = lines()
        .flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |line| [line, b"\n"]));
    pieces.flatten().copied().collect()
}
