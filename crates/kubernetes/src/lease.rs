//! Elects one of several replicas, by a Lease. No replica trusts another's clock.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout_at};

use crate::SCHEDULER;

/// Another takes over once it has seen no renewal for this long.
const LIFE: Duration = Duration::from_secs(15);
/// The holder stops if it has made none for this long.
const HOLDERS_PATIENCE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

pub(crate) struct Candidate {
    leases: Api<Lease>,
    name: String,
    /// The version that was last seen, and since when.
    seen: Option<(Option<String>, Instant)>,
}

impl Candidate {
    /// The namespace is fixed, so that replicas with different kubeconfigs still meet.
    pub(crate) fn new(client: Client, name: String) -> Self {
        Self { leases: Api::namespaced(client, SCHEDULER), name, seen: None }
    }

    /// Takes or renews the lease, or else gives its holder.
    async fn bid(&mut self) -> kube::Result<Option<String>> {
        let found = self.leases.get_opt(SCHEDULER).await?;
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = LeaseSpec {
            holder_identity: Some(self.name.clone()),
            lease_duration_seconds: Some(LIFE.as_secs() as i32),
            acquire_time: now.clone(),
            renew_time: now,
            ..LeaseSpec::default()
        };
        let Some(Lease { metadata, spec: former }) = found else {
            let metadata = ObjectMeta { name: Some(SCHEDULER.to_owned()), ..ObjectMeta::default() };
            let lease = Lease { metadata, spec: Some(spec) };
            return self.leases.create(&PostParams::default(), &lease).await.map(|_| None);
        };
        self.seen.take_if(|it| it.0 != metadata.resource_version);
        let since = self.seen.get_or_insert((metadata.resource_version.clone(), Instant::now())).1;
        let former = former.unwrap_or_default();
        match former.holder_identity.filter(|it| !it.is_empty()) {
            Some(holder) if holder == self.name => spec.acquire_time = former.acquire_time,
            Some(holder) if since.elapsed() < LIFE => return Ok(Some(holder)),
            _ => {}
        }
        let lease = Lease { metadata, spec: Some(spec) };
        self.leases.replace(SCHEDULER, &PostParams::default(), &lease).await.map(|_| None)
    }

    /// Returns when the bid that won was made.
    pub(crate) async fn win(&mut self) -> Result<Instant> {
        let mut last_holder = None;
        loop {
            let began = Instant::now();
            let bid =
                async { anyhow::Ok(timeout_at(began + HOLDERS_PATIENCE, self.bid()).await??) };
            let Some(holder) = bid.await.context("cannot take the lease apportion/apportion")?
            else {
                return Ok(began);
            };
            if last_holder.replace(holder.clone()).as_ref() != Some(&holder) {
                tracing::info!("standing by: {} schedules Kubernetes", holder.escape_debug());
            }
            sleep(PERIOD).await;
        }
    }

    /// Returns when it is no longer safe to act.
    pub(crate) async fn hold(&mut self, mut renewed: Instant) -> anyhow::Error {
        loop {
            sleep(PERIOD).await;
            let began = Instant::now();
            match timeout_at(renewed + HOLDERS_PATIENCE, self.bid()).await {
                Ok(Ok(None)) => renewed = began,
                Ok(Ok(Some(holder))) => {
                    return anyhow!("{} has taken the lease", holder.escape_debug());
                }
                Ok(Err(_)) if began + PERIOD < renewed + HOLDERS_PATIENCE => {}
                _ => return anyhow!("the lease could not be renewed"),
            }
        }
    }
}
