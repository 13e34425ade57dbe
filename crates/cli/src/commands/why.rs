//! `why`, and the same answer for `submit --dry-run`.

use std::io::Write;

use anyhow::Result;
use apportion_front::why::{Answer, of_job};
use apportion_notation::name::printable;

use super::show::Show;
use crate::connection::Connection;
use crate::table::{Table, print_json};

pub(crate) fn why(mut connection: Connection, &Show { id, format }: &Show) -> Result<()> {
    let why = connection.why(id)?;
    if format.json { Ok(print_json(&why)?) } else { print(of_job(id, &why)) }
}

pub(crate) fn print(Answer { headline, sections }: Answer) -> Result<()> {
    writeln!(std::io::stdout(), "{}", printable(&headline))?;
    if sections.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(["", ""]);
    table.push([]);
    for (label, lines) in sections {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        labels.zip(lines).for_each(|(label, line)| table.push([label.to_owned(), line]));
    }
    Ok(table.print()?)
}
