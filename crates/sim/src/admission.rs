//! Routes a job and checks it, as a server would for an administrator.

use apportion_engine::{Credential, Engine, Identity, Owner, Policy, Queue, Request, RouteError};
use apportion_notation::explain;
use itertools::Itertools;

use crate::scenario::{Arrival, Submitter};

pub(crate) struct Admitted {
    pub(crate) owner: Owner,
    pub(crate) request: Request,
    pub(crate) warning: Option<String>,
}

pub(crate) fn admit(
    engine: &mut Engine,
    arrival: &Arrival,
    is_log: bool,
) -> Result<Admitted, String> {
    let Submitter { owner: stated, groups } = &*arrival.submitter;
    let (policy, mut owner, mut warning) = (engine.policy(), stated.clone(), None);
    let identity = Identity { user: owner.user.clone(), groups: groups.clone() };
    let explain = |error: RouteError| explain::route_error(&error, &identity.user, policy);
    let asked = Some(&*stated.queue).filter(|queue| !queue.is_empty());
    let asked = if is_log { asked.and_then(|name| queue_named(policy, name)) } else { asked };
    match policy.route(asked, &owner.app, &identity, true) {
        Err(error @ RouteError::Unknown(..)) => {
            warning = Some(format!("a queue has the default settings, since {}", explain(error)));
        }
        routed => owner.queue = routed.map_err(explain)?,
    }
    for (credential, tag) in
        [(Credential::Class, &mut owner.class), (Credential::Qos, &mut owner.qos)]
    {
        let choose = |asked| policy.choose_tag(credential, asked, &identity, true);
        let chosen =
            choose(tag.as_deref()).or_else(|it| if is_log { choose(None) } else { Err(it) });
        *tag = chosen.map_err(explain)?;
    }
    let mut request = (*arrival.request).clone();
    policy.complete(&owner, &mut request);
    engine
        .check(&owner, &request, arrival.jobs.count.into())
        .map_err(|it| explain::refusal(&it))?;
    Ok(Admitted { owner, request, warning })
}

/// Other schedulers log an account by its last name alone, wherever it stands in the tree.
fn queue_named<'a>(policy: &'a Policy, name: &'a str) -> Option<&'a str> {
    if policy.has_queue(name) || policy.template_for(name).is_some() {
        return Some(name);
    }
    let paths = policy.queues.iter().flat_map(|queue| Queue::lineage(&queue.path));
    paths.filter(|path| path.rsplit('/').next() == Some(name)).all_equal_value().ok()
}
