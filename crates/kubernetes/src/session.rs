//! The I/O around one controller: watches in, and reports and calls out.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apportion_server::Entrance;
use futures_util::future::{Fuse, FusedFuture};
use futures_util::stream::{BoxStream, select_all};
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::calls;
use crate::controller::{Controller, Object};
use crate::lease::Candidate;
use crate::trimmed::Trimmed;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const PAUSE_WHILE_STARTING: Duration = Duration::from_millis(50);
/// Each report is a commit, so what changes within this long of one waits for the next.
const REPORT_PERIOD: Duration = Duration::from_millis(20);

enum Sighting {
    /// An object, and whether it has gone.
    Of(Box<Object>, bool),
    ListBegins,
    ListEnds,
}

pub(crate) async fn keep_serving(client: Client, entrance: Entrance, replica: String) -> ! {
    let (mut candidate, mut last_failure) =
        (Candidate::new(client.clone(), replica), String::new());
    loop {
        // Of replicas that share a store, only the one that has it may ask for the lease.
        while entrance.readiness().is_err() {
            sleep(PAUSE_WHILE_STARTING).await;
        }
        let failure = match candidate.win().await {
            Err(error) => error,
            Ok(won) => tokio::select! {
                biased;
                lost = candidate.hold(won) => lost,
                Err(error) = serve(&client, &entrance, &mut last_failure) => error,
            },
        };
        let failure =
            failure.chain().take(2).map(ToString::to_string).collect::<Vec<_>>().join(": ");
        if std::mem::replace(&mut last_failure, failure) != last_failure {
            tracing::warn!("Kubernetes: {last_failure}; trying again");
        }
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

fn watch<Kind>(client: &Client, wrap: fn(Kind) -> Object) -> BoxStream<'static, Result<Sighting>>
where
    Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let sighting = move |event: watcher::Result<Event<Trimmed<Kind>>>| {
        Ok(match event.with_context(|| format!("cannot watch {}", Kind::plural(&())))? {
            Event::Apply(it) | Event::InitApply(it) => Sighting::Of(Box::new(wrap(it.0)), false),
            Event::Delete(it) => Sighting::Of(Box::new(wrap(it.0)), true),
            Event::Init => Sighting::ListBegins,
            Event::InitDone => Sighting::ListEnds,
        })
    };
    watcher(Api::all(client.clone()), watcher::Config::default()).map(sighting).boxed()
}

/// Fails at any break, since what was missed can only be found by listing everything again.
async fn serve(client: &Client, entrance: &Entrance, last_failure: &mut String) -> Result<!> {
    let (link, books, mut orders) = entrance.link_pods().await?;
    let mut controller = Controller::new(books, Instant::now());
    let mut sightings = select_all([
        watch(client, |it: core::Node| Object::Node(it.into())),
        watch(client, |it: core::Pod| Object::Pod(it.into())),
        watch(client, Object::Claim),
        watch(client, Object::Volume),
        watch(client, Object::Budget),
    ]);
    let mut lists_left = sightings.len();
    while lists_left > 0 {
        match sightings.next().await.context("the watches have ended")?? {
            Sighting::Of(object, is_gone) => controller.see(*object, is_gone),
            Sighting::ListBegins => {}
            Sighting::ListEnds => lists_left -= 1,
        }
    }
    tracing::info!("scheduling Kubernetes");
    last_failure.clear();

    let (mut calls, mut report_at) = (JoinSet::new(), Instant::now());
    let mut report = std::pin::pin!(Fuse::terminated());
    loop {
        let now = Instant::now();
        controller.advance(now);
        if report.is_terminated() && report_at <= now && controller.has_news() {
            let reports = controller.take_reports();
            if !reports.is_empty() {
                report.set(link.clone().report(reports).fuse());
                report_at = now + REPORT_PERIOD;
            }
        }
        while let Some(call) = controller.next_call() {
            calls.spawn(calls::make(client.clone(), call));
        }
        let next_report = (report.is_terminated() && controller.has_news()).then_some(report_at);
        let wakeup = next_report.into_iter().chain(controller.next_wakeup()).min();
        tokio::select! {
            sighting = sightings.select_next_some() => match sighting? {
                Sighting::Of(object, is_gone) => controller.see(*object, is_gone),
                Sighting::ListBegins | Sighting::ListEnds => bail!("a watch has expired"),
            },
            order = orders.recv() => {
                let (ticket, order) = order.context("the scheduler has started afresh")?;
                controller.obey(ticket, order);
            }
            Some(joined) = calls.join_next() => {
                let (call, outcome) = joined?;
                controller.hear(call, outcome);
            }
            result = &mut report, if !report.is_terminated() => result?,
            () = sleep_until(wakeup.unwrap_or(now)), if wakeup.is_some() => {}
        }
    }
}
