//! Who may do what, and what a policy adds to a job as it is submitted: a queue, tags and defaults.

use super::{ANY, Credential, Policy, Queue, Terms};
use crate::job::{Owner, Request};

/// Someone that a policy can name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// One user.
    User(String),
    /// The members of a Unix group.
    Group(String),
    /// Anyone.
    Everyone,
}

/// A user, as the driver has established them.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The user's name.
    pub user: String,
    /// The names of the user's Unix groups, the primary one first.
    pub groups: Vec<String>,
}

impl Identity {
    /// Whether any of these takes the user in.
    pub fn is_among(&self, principals: &[Principal]) -> bool {
        principals.iter().any(|principal| match principal {
            Principal::User(user) => *user == self.user,
            Principal::Group(group) => self.groups.contains(group),
            Principal::Everyone => true,
        })
    }
}

/// Sends some jobs to a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Whose jobs.
    pub who: Vec<Principal>,
    /// Only those of this app.
    pub app: Option<String>,
    /// A path, in which a step may be one of [`Rule::VARIABLES`]. With none, the jobs are refused.
    pub queue: Option<String>,
    /// It holds even for a job that names a queue.
    pub overrides: bool,
}

impl Rule {
    /// The user; their primary group; and each of their other groups in turn.
    pub const VARIABLES: [&str; 3] = ["%user", "%group", "%other_group"];

    /// The paths that it offers this user, best first.
    fn paths(&self, identity: &Identity) -> Vec<String> {
        let Some(pattern) = &self.queue else { return Vec::new() };
        let [user, group, other] = Self::VARIABLES;
        let others = identity.groups.iter().skip(1).map(Some).chain([None]);
        let path = |other_group: Option<&String>| {
            let step = |step| match step {
                _ if step == user => Some(identity.user.as_str()),
                _ if step == group => identity.groups.first().map(String::as_str),
                _ if step == other => other_group.map(String::as_str),
                _ => Some(step),
            };
            let is_one_step = |name: &&str| !name.contains('/') && *name != ANY;
            let steps = pattern.split('/').map(|it| step(it).filter(is_one_step));
            Some(steps.collect::<Option<Vec<_>>>()?.join("/"))
        };
        others.filter_map(path).collect()
    }
}

/// Why a job cannot be charged as it asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteError {
    /// The policy has no such queue, class or quality of service.
    Unknown(Credential, String),
    /// The user is not among its members.
    NotMember(Credential, String),
    /// This queue, which is the job's or above it, takes no new jobs.
    Stopped(String),
    /// The placement rule at this position refuses the job.
    Rejected(usize),
}

/// Who may use a queue, by its settings and those of the queues above it.
#[derive(Debug)]
pub struct Access<'a>(Vec<&'a Queue>);

impl<'a> Access<'a> {
    /// Its own, or else those of the nearest parent that has any.
    pub fn members(&self) -> Option<&'a [Principal]> {
        self.0.iter().find_map(|queue| queue.members.as_deref())
    }

    /// Whether a user is among its `admins`, or those of a queue above it.
    pub fn is_admin(&self, identity: &Identity) -> bool {
        self.0.iter().any(|queue| identity.is_among(&queue.admins))
    }

    /// Whether a user may submit to it.
    pub fn admits(&self, identity: &Identity) -> bool {
        self.members().is_none_or(|all| identity.is_among(all)) || self.is_admin(identity)
    }
}

impl Policy {
    /// Making this goes through the whole policy; using it does not.
    pub fn access<'a>(&'a self, path: &'a str) -> Access<'a> {
        Access(self.queues_over(path).collect())
    }

    /// Whether a queue is the root, is in the policy, or could be made from a template.
    pub fn knows_queue(&self, path: &str) -> bool {
        path.is_empty() || self.has_queue(path) || self.template_for(path).is_some()
    }

    /// The queue for a job that asks for `asked`. An `admin` may use any that exists or could.
    pub fn route(
        &self,
        asked: Option<&str>,
        app: &str,
        identity: &Identity,
        admin: bool,
    ) -> Result<String, RouteError> {
        let may_be_made = |path: &str| self.template_for(path).is_some();
        let rules = self.placement.iter().enumerate().filter(|(_, rule)| {
            identity.is_among(&rule.who) && rule.app.as_ref().is_none_or(|only| only == app)
        });
        let mut binding =
            rules.clone().filter(|(_, rule)| asked.is_none() || (rule.overrides && !admin));
        let placed = binding.find_map(|(position, rule)| match rule.queue {
            None => Some(Err(RouteError::Rejected(position))),
            Some(_) => {
                let mut paths = rule.paths(identity).into_iter();
                paths
                    .find(|path| self.knows_queue(path) && self.access(path).admits(identity))
                    .map(Ok)
            }
        });
        let path = match (placed, asked) {
            (Some(placed), _) => placed?,
            (None, None) => self.default_queue(identity).to_owned(),
            (None, Some(path)) if !self.knows_queue(path) => {
                return Err(RouteError::Unknown(Credential::Queue, path.to_owned()));
            }
            (None, Some(path)) => {
                // Were anyone free to make queues, each would be one more share.
                let theirs =
                    || rules.clone().any(|it| it.1.paths(identity).iter().any(|it| it == path));
                let allowed =
                    self.access(path).admits(identity) && (!may_be_made(path) || theirs());
                if !allowed && !admin {
                    return Err(RouteError::NotMember(Credential::Queue, path.to_owned()));
                }
                path.to_owned()
            }
        };
        let queue = self.queue_among_those_over(&path);
        let is_stopped = |path: &&str| queue(path).is_some_and(|queue| queue.stopped);
        let stopped = Queue::lineage(&path).find(is_stopped).map(str::to_owned);
        stopped.map_or(Ok(path), |stopped| Err(RouteError::Stopped(stopped)))
    }

    /// The first queue that names the user or one of their groups, else the root. Opening a queue
    /// to everyone does not send everyone there.
    fn default_queue(&self, identity: &Identity) -> &str {
        let names = |member: &Principal| {
            *member != Principal::Everyone && identity.is_among(std::slice::from_ref(member))
        };
        let first = self.queues.iter().find(|queue| queue.members.iter().flatten().any(names));
        first.map_or("", |queue| &queue.path)
    }

    /// The class or quality of service for a job that asks for `asked`.
    pub fn choose_tag(
        &self,
        credential: Credential,
        asked: Option<&str>,
        identity: &Identity,
        admin: bool,
    ) -> Result<Option<String>, RouteError> {
        let mut tags =
            self.tags.iter().filter(|((kind, name), _)| *kind == credential && name != ANY);
        let is_open =
            |members: &Option<Vec<_>>| members.as_ref().is_none_or(|it| identity.is_among(it));
        let Some(asked) = asked else {
            let default = tags.find(|(_, tag)| tag.default && is_open(&tag.members));
            return Ok(default.map(|((_, name), _)| name.clone()));
        };
        match tags.find(|((_, name), _)| name == asked) {
            None => Err(RouteError::Unknown(credential, asked.to_owned())),
            Some((_, tag)) if admin || is_open(&tag.members) => Ok(Some(asked.to_owned())),
            Some(_) => Err(RouteError::NotMember(credential, asked.to_owned())),
        }
    }

    /// Gives a request its queues' constraints, and a time limit if it has none and must have one.
    pub fn complete(&self, owner: &Owner, request: &mut Request) {
        self.queues_over(&owner.queue).for_each(|queue| request.constraint.and(&queue.constraint));
        if request.time_limit.is_none() {
            let terms: Vec<&Terms> = self.terms_for(owner).map(|(_, terms)| terms).collect();
            let default = terms.iter().find_map(|terms| terms.default_time);
            request.time_limit =
                terms.iter().filter_map(|terms| terms.max_time).chain(default).min();
        }
    }
}
