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
    let known = asked.filter(|_| is_log).and_then(|name| queue_named(policy, name));
    if is_log && asked.is_some() && known.is_none() && !policy.queues.is_empty() {
        warning = Some(
            "some jobs name a queue that the policy lacks, and are placed as if they named none"
                .to_owned(),
        );
    }
    let asked = if is_log { known.as_deref() } else { asked };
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

/// Slurm logs an account by its last name alone, wherever it stands in the tree. YARN writes
/// `root.physics.hep`.
fn queue_named(policy: &Policy, name: &str) -> Option<String> {
    let from_yarn = name.strip_prefix("root.").unwrap_or(name).replace('.', "/");
    let mut paths = [name, &from_yarn].into_iter();
    let whole = paths.find(|it| policy.has_queue(it) || policy.template_for(it).is_some());
    let paths = policy.queues.iter().flat_map(|queue| Queue::lineage(&queue.path));
    let by_last_name =
        || paths.filter(|it| it.rsplit('/').next() == Some(name)).all_equal_value().ok();
    whole.or_else(by_last_name).map(str::to_owned)
}
