//! What administrators do.

use std::collections::BTreeMap;
use std::time::Duration;

use apportion_api::administration::{
    Administration, SetAside, UsageChange, UsageOrder, UserSetting,
};
use apportion_api::roster::{NodeAction, Trust};
use apportion_api::{CycleAction, PlanStep, Request, Response};
use apportion_front::{node, time};
use apportion_trust::Token;
use axum::Json;
use axum::extract::{Path, Query};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::quantity::{self, Quantity};
use super::{Done, Routes};
use crate::asker::{Answer, Asker, Body, Keyed, ask, fresh_key};
use crate::problem::Problem;

const USUAL_INVITATION_MS: u64 = 60 * 60 * 1000;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(cycle))
        .routes(routes!(change_usage))
        .routes(routes!(act_on_nodes))
        .routes(routes!(invite))
        .routes(routes!(add_set_aside, give_back))
        .routes(routes!(add_maintenance))
        .routes(routes!(remove_maintenance))
}

async fn administer(mut session: Asker, key: [u8; 16], act: Administration) -> Answer<Done> {
    Ok(Json(ask!(session, Request::Administer { key, act }, Response::Done(done) => Done { done })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CycleOrder {
    action: CycleAction,
}

/// Pause or resume cycles, or run one and say what it did or would do.
#[utoipa::path(post, path = "/v1/cycle", request_body = CycleOrder, responses((status = 200, body = Vec<PlanStep>)))]
async fn cycle(
    mut session: Asker,
    Body(CycleOrder { action }): Body<CycleOrder>,
) -> Answer<Vec<PlanStep>> {
    Ok(Json(ask!(session, Request::Cycle(action), Response::Plan(plan) => plan)))
}

/// At most one of `set`, `add` and `times`, and any settings.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UsageEdit {
    /// `bob`, `physics/bob`, `queue:Q`, `group:G`, `class:C`, `qos:Q`, or `*` for everyone.
    who: String,
    /// Past usage: a percentage such as `10%`, or a real priority such as `64`.
    set: Option<String>,
    /// The same, of either sign, to add to it.
    add: Option<String>,
    /// A factor for it; 0 forgets it.
    times: Option<f64>,
    /// The user's priority factor.
    factor: Option<f64>,
    /// Their guarantee in CPUs.
    floor: Option<f64>,
    /// Their maximum in CPUs.
    ceiling: Option<f64>,
    /// Put those of the three that are not given back to the policy's.
    #[serde(default)]
    reset_settings: bool,
    /// The settings last only this long.
    lease: Option<Quantity>,
}

/// Change someone's past usage, or a user's factor, floor or ceiling.
#[utoipa::path(post, path = "/v1/usage", request_body = UsageEdit, responses((status = 200, body = Done)))]
async fn change_usage(session: Asker, Keyed(key, it): Keyed<UsageEdit>) -> Answer<Done> {
    let changes = [
        it.set.map(UsageChange::Set),
        it.add.map(UsageChange::Add),
        it.times.map(UsageChange::Scale),
    ];
    let change = changes
        .into_iter()
        .flatten()
        .at_most_one()
        .map_err(|_| Problem::refused("give only one of set, add and times"))?;
    let settings = [
        (UserSetting::Factor, it.factor),
        (UserSetting::Floor, it.floor),
        (UserSetting::Ceiling, it.ceiling),
    ];
    let settings = settings
        .into_iter()
        .filter(|(_, value)| value.is_some() || it.reset_settings)
        .collect_vec();
    if change.is_none() && settings.is_empty() {
        return Err(Problem::refused("name something to change"));
    }
    let order = UsageOrder {
        who: it.who,
        change,
        settings,
        lease_ms: quantity::milliseconds("lease", it.lease)?,
    };
    administer(session, key, Administration::Usage(order)).await
}

/// `evict` drains, and also sends running jobs back to wait.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum NodeVerb {
    Drain,
    Evict,
    Resume,
    Remove,
    Revoke,
    Trust,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NodeOrder {
    action: NodeVerb,
    nodes: Vec<String>,
    /// The new level, for `trust`.
    trust: Option<Trust>,
    reason: Option<String>,
}

/// Drain, resume, remove, revoke or trust nodes: all of them, or none.
#[utoipa::path(post, path = "/v1/node-actions", request_body = NodeOrder, responses((status = 200, body = Done)))]
async fn act_on_nodes(session: Asker, Keyed(key, it): Keyed<NodeOrder>) -> Answer<Done> {
    let action = match (it.action, it.trust) {
        (NodeVerb::Trust, Some(level)) => NodeAction::Trust(level),
        (NodeVerb::Trust, None) | (_, Some(_)) => {
            return Err(Problem::refused("the field trust goes with the action trust"));
        }
        (NodeVerb::Drain, _) => NodeAction::Drain { evict: false },
        (NodeVerb::Evict, _) => NodeAction::Drain { evict: true },
        (NodeVerb::Resume, _) => NodeAction::Resume,
        (NodeVerb::Remove, _) => NodeAction::Remove,
        (NodeVerb::Revoke, _) => NodeAction::Revoke,
    };
    administer(session, key, Administration::Nodes { names: it.nodes, action, reason: it.reason })
        .await
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Invite {
    /// For a machine that people log in to, and that runs no jobs.
    login: bool,
    /// By default `jobs`, or for a login machine `users`.
    trust: Option<Trust>,
    /// How many machines may use it. By default one.
    count: Option<u32>,
    /// How long it can be used. By default an hour.
    lifetime: Option<Quantity>,
}

#[derive(Serialize, ToSchema)]
struct Invited {
    /// To run on the new machine. It has a secret in it.
    command: String,
}

/// Let machines join.
#[utoipa::path(post, path = "/v1/invitations", request_body = Invite, responses((status = 200, body = Invited)))]
async fn invite(mut session: Asker, Body(it): Body<Invite>) -> Answer<Invited> {
    let lifetime = Duration::from_millis(
        quantity::milliseconds("lifetime", it.lifetime)?.unwrap_or(USUAL_INVITATION_MS),
    );
    let (invitation, secret) =
        node::invitation(it.login, it.trust, it.count.unwrap_or(1), lifetime);
    let (authority, servers) = ask!(session, Request::Invite(invitation), Response::Invited { authority, servers } => (authority.into_vec(), servers));
    Ok(Json(Invited {
        command: node::joining_command(&Token { authority, secret }, &servers, it.login),
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSetAside {
    queue: String,
    node: String,
    /// Amounts by resource. With none, the whole node.
    #[serde(default)]
    part: BTreeMap<String, Quantity>,
}

/// Keep a node, or part of one, for a queue.
#[utoipa::path(post, path = "/v1/set-aside", request_body = NewSetAside, responses((status = 200, body = Done)))]
async fn add_set_aside(
    session: Asker,
    Keyed(key, NewSetAside { queue, node, part }): Keyed<NewSetAside>,
) -> Answer<Done> {
    let read = |(resource, it): (String, Quantity)| {
        it.amount(&resource, |text| apportion_notation::quantity::amount(&resource, text))
            .map(|amount| (resource, amount))
    };
    let part = part.into_iter().map(read).try_collect()?;
    administer(session, key, Administration::SetAside(SetAside { queue, node, part })).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct GiveBack {
    queue: String,
    /// By default all of the queue's.
    node: Option<String>,
}

/// Give back what was set aside.
#[utoipa::path(delete, path = "/v1/set-aside", params(GiveBack), responses((status = 200, body = Done)))]
async fn give_back(
    session: Asker,

    Query(GiveBack { queue, node }): Query<GiveBack>,
) -> Answer<Done> {
    administer(session, fresh_key(), Administration::GiveBack { queue, node }).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewMaintenance {
    /// When it begins, in seconds since 1970. By default now.
    start: Option<f64>,
    length: Quantity,
    reason: Option<String>,
    /// With none, all.
    #[serde(default)]
    nodes: Vec<String>,
}

/// Plan a time at which nothing should be running.
#[utoipa::path(post, path = "/v1/maintenance", request_body = NewMaintenance, responses((status = 200, body = Done)))]
async fn add_maintenance(session: Asker, Keyed(key, it): Keyed<NewMaintenance>) -> Answer<Done> {
    let (start_ms, length_ms) =
        ((it.start.unwrap_or_else(time::now) * 1000.0) as u64, it.length.milliseconds("length")?);
    administer(
        session,
        key,
        Administration::AddMaintenance { start_ms, length_ms, reason: it.reason, nodes: it.nodes },
    )
    .await
}

/// Call maintenance off, or end it early.
#[utoipa::path(delete, path = "/v1/maintenance/{id}", responses((status = 200, body = Done)))]
async fn remove_maintenance(session: Asker, Path(id): Path<u64>) -> Answer<Done> {
    administer(session, fresh_key(), Administration::RemoveMaintenance(id)).await
}
