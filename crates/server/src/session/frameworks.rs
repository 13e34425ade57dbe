//! A framework's calls, which come only from a front end in this process.

use std::sync::Arc;

use apportion_api::Failure;

use super::Session;
use crate::framework::{Call, Notices, Stranger, StreamId, Subscription};

impl Session {
    /// The framework has this connection until [`Self::unsubscribe`], or until it subscribes again.
    pub async fn subscribe(
        &self,
        subscription: Subscription,
    ) -> Result<(StreamId, Notices), Failure> {
        self.check_not_read_only()?;
        let caller = Arc::clone(&self.caller);
        self.shared.scheduler.write(move |it| it.subscribe(&caller, subscription)).await
    }

    /// The connection has closed, so its failover timeout begins.
    pub async fn unsubscribe(&self, stream: StreamId) {
        let _ = self.shared.scheduler.read(move |it| it.lose_framework(&stream)).await;
    }

    /// What comes of it arrives as notices.
    pub async fn call_as_framework(
        &self,
        from: StreamId,
        call: Call,
    ) -> Result<Result<(), Stranger>, Failure> {
        self.check_not_read_only()?;
        let caller = Arc::clone(&self.caller);
        self.shared.scheduler.write(move |it| it.hear_framework(&caller, &from, call)).await
    }
}
