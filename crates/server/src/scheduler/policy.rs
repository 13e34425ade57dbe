//! Reading a policy file, and putting it in force.

use apportion_api::Failure;
use apportion_engine::{Amounts, Limit, NodeSpec, Policy, Role};
use apportion_notation::document::{Diagnostic, Document};
use apportion_notation::explain;
use apportion_notation::name::printable;
use apportion_notation::policy::{self, Review};

use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert::revision_of;

impl Scheduler {
    pub(super) fn read_policy(
        &self,
        document: &Document,
        capacity: &Amounts,
    ) -> Result<Policy, Diagnostic> {
        let mut policy = policy::read(document, capacity, self.settings.orders)?;
        if self.settings.personal {
            policy.max_protected = Limit::default();
        }
        Ok(policy)
    }

    /// The file's policy, and what its author should know. `joining` is a node that is about to.
    pub(crate) fn review_policy(
        &mut self,
        caller: &Caller,
        document: &Document,
        joining: Option<NodeSpec>,
    ) -> Result<(Policy, Vec<String>), Failure> {
        caller.check_admin(self.engine.policy(), "apply a policy")?;
        let capacity =
            joining.as_ref().map_or_else(|| self.engine.capacity(), |node| node.capacity.clone());
        let policy =
            self.read_policy(document, &capacity).map_err(|it| Failure::Invalid(it.to_string()))?;
        self.engine.check_counted(&policy).map_err(|it| Failure::Invalid(it.to_string()))?;
        let others = self
            .engine
            .nodes()
            .filter(|it| joining.as_ref().is_none_or(|node| node.name != it.name));
        let nodes: Vec<_> = others.cloned().chain(joining.clone()).collect();
        let review = Review::new(&self.amended(&policy), &nodes)
            .map_err(|it| Failure::Invalid(it.to_string()))?;
        if let Some(name) = policy
            .counted
            .keys()
            .find(|&it| nodes.iter().any(|node| node.capacity.contains_key(it)))
        {
            return Err(Failure::Invalid(format!(
                "`{name}` is declared by a node, so the cluster cannot also count it"
            )));
        }
        let mut warnings = review.warnings;
        for share in self.engine.shares(self.clock.now()) {
            if share.role == Role::Queue
                && share.submissions > 0
                && !policy.knows_queue(&share.path)
            {
                warnings.push(format!(
                    "queue {} is gone from the policy; it takes no new jobs, and stays with weight 1 \
                     and no limits until its jobs have ended",
                    share.path
                ));
            }
        }
        for it in self.amendments.set_aside.iter().filter(|it| !policy.has_queue(&it.queue)) {
            warnings
                .push(format!("{} is not set aside while there is no queue {}", it.node, it.queue));
        }
        Ok((policy, warnings))
    }

    /// Keeps two administrators from undoing each other's edits unawares.
    pub(crate) fn check_revision(&self, caller: &Caller, revision: &str) -> Result<(), Fault> {
        caller.check_admin(self.engine.policy(), "apply a policy")?;
        let changed =
            || Failure::Conflict("the policy has been changed since you read it".to_owned()).into();
        (revision_of(&self.store.policy()?) == revision).ok_or_else(changed)
    }

    /// Puts a policy in force, whole or not at all, and returns what its author should know.
    pub(crate) fn apply_policy(
        &mut self,
        caller: &Caller,
        document: &Document,
        joining: Option<NodeSpec>,
    ) -> Result<Vec<String>, Fault> {
        let (policy, mut warnings) = self.review_policy(caller, document, joining)?;
        self.check_writable()?;
        if self.store.policy()? != document.text {
            self.store.set_policy(&document.text)?;
            self.log(caller, None, format!("applied the policy in {}", printable(&document.name)))?;
        }
        self.stated = policy;
        self.put_in_force();
        warnings.extend(self.engine.stranded().map(explain::stranded));
        self.save_usage(self.clock.now())?;
        Ok(warnings)
    }
}
