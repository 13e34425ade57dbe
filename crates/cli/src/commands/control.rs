//! `cancel`, `hold`, `release` and `requeue`.

use anyhow::{Result, bail};
use apportion_api::{Action, State};

use crate::connection::Connection;
use crate::table::say;

/// Silent when it works. A job that is already as asked is no error, so that scripts can repeat it.
pub(crate) fn control(mut connection: Connection, action: Action, ids: &[u64]) -> Result<()> {
    let counts = connection.control(action, ids)?;
    let mut too_late = Vec::new();
    for (&id, _) in ids.iter().zip(counts).filter(|&(_, count)| count == 0) {
        let detail = connection.job(id)?;
        let waiting =
            detail.row.tasks.map_or(detail.row.state == State::Pending, |it| it.pending > 0);
        let state = detail.row.state;
        match action {
            Action::Cancel => say(&format!("job {id} had already ended: {state}")),
            Action::Requeue => too_late
                .push(format!("cannot requeue job {id}: its state is {state}, and not running")),
            Action::Release => say(&format!("job {id} was not held")),
            Action::Hold if waiting => say(&format!("job {id} was already held")),
            Action::Hold => too_late
                .push(format!("cannot hold job {id}: its state is {state}, and not pending")),
        }
    }
    if !too_late.is_empty() {
        bail!(too_late.join("\n"));
    }
    Ok(())
}
