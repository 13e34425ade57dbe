//! A backup for a caller who is not at the server's files.

use std::fs::{self, File};
use std::sync::Arc;

use apportion_api::Failure;
use apportion_trust::peer;

use super::{Session, blocking};
use crate::scheduler::Scheduler;

/// In the state folder. A name that is always the same leaves at most one behind after a crash.
const DRAFTS: &str = "backup-in-progress";

impl Session {
    /// A file that has no name, and its length. Whoever has it can act as anyone, so being among
    /// the policy's administrators is not enough.
    pub async fn backup(&self) -> Result<(File, u64), Failure> {
        self.check_standing().await?;
        self.check_not_read_only()?;
        let (caller, shared) = (Arc::clone(&self.caller), Arc::clone(&self.shared));
        if !(caller.has_powers && peer::is_privileged(caller.credentials.uid)) {
            return Err(Failure::Forbidden(
                "only root, or the user that the server runs as, may take a backup".to_owned(),
            ));
        }
        let turn = Arc::clone(&shared.backups).lock_owned().await;
        let copy = move || {
            let (_turn, folder) = (turn, shared.folder.join(DRAFTS));
            let (path, _) = (folder.join("backup"), fs::remove_dir_all(&folder));
            fs::create_dir(&folder)?;
            let file =
                apportion_store::backup(&shared.store, &path).and_then(|()| Ok(File::open(&path)?));
            fs::remove_dir_all(&folder)?;
            file.and_then(|file| Ok((file.metadata()?.len(), file)))
        };
        let (length, file) = blocking(copy)
            .await?
            .map_err(|error| Failure::Unavailable(format!("cannot make a backup: {error}")))?;
        let audit =
            move |it: &mut Scheduler| Ok(it.log(&caller, None, "took a backup".to_owned())?);
        self.shared.scheduler.write(audit).await.map(|()| (file, length))
    }
}
