//! The names of a job's files, from their patterns.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use apportion_store::records;

/// The path of a job's log. With no `task`, the pattern for a whole array. It is absolute, unless
/// the attempt was relocated.
pub(crate) fn log_path(
    submission: &records::Submission,
    command: &records::Command,
    task: Option<u64>,
    attempt: Option<&records::Attempt>,
) -> Vec<u8> {
    let pattern = command.output.as_ref().map_or(&b"apportion-%j.out"[..], |pattern| pattern);
    expand(pattern, submission, command, task, attempt)
}

/// The same, of any of its files.
pub(crate) fn expand(
    mut rest: &[u8],
    submission: &records::Submission,
    command: &records::Command,
    task: Option<u64>,
    attempt: Option<&records::Attempt>,
) -> Vec<u8> {
    let mut name = Vec::new();
    while let [byte, tail @ ..] = rest {
        let digits = tail.iter().take(2).take_while(|it| it.is_ascii_digit()).count();
        let width =
            tail[..digits].iter().fold(0, |width, digit| width * 10 + usize::from(digit - b'0'));
        let padded = |number: u64| format!("{number:0width$}");
        let replacement = match (byte, tail.get(digits), task) {
            (b'%', Some(b'%'), _) => Some("%".to_owned()),
            (b'%', Some(b'A'), _) => Some(padded(submission.id)),
            (b'%', Some(b'j'), Some(task)) => Some(padded(task)),
            (b'%', Some(b'a'), Some(task)) => Some(padded(submission.index(task).unwrap_or(0))),
            (b'%', Some(b'N'), _) => attempt.map(|it| it.nodes[0].0.clone()),
            _ => None,
        };
        name.extend(
            replacement.as_ref().map_or(std::slice::from_ref(byte), |text| text.as_bytes()),
        );
        rest = &tail[if replacement.is_some() { digits + 1 } else { 0 }..];
    }
    let directory =
        if attempt.is_some_and(|it| it.relocated) { &[] } else { &command.directory[..] };
    let directory = Path::new(OsStr::from_bytes(directory));
    directory.join(OsStr::from_bytes(&name)).into_os_string().into_vec()
}
