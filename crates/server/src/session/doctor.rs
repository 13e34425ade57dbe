//! What is wrong with a cluster, as far as its server can tell.

use std::time::Duration;

use apportion_api::node::{Answer, Question};
use apportion_api::roster::{AgentStatus, Diagnosis, NodeState, NodeStatus};
use apportion_api::{Failure, RELEASE};
use apportion_engine::Credential;
use apportion_notation::quantity::show_duration;
use apportion_trust::peer;
use itertools::Itertools;
use tokio::time::Instant;

use super::{Session, blocking};
use crate::convert::seconds;

/// More than a beat can be delayed by, and about where `make` on a shared disk goes wrong.
const LARGEST_CLOCK_OFFSET_S: f64 = 10.0;
const MOST_ACCOUNTS: usize = 2000;
const LONGEST_LOOKUP: Duration = Duration::from_secs(10);

fn span(seconds: f64) -> String {
    show_duration(Duration::try_from_secs_f64(seconds.abs().round()).unwrap_or_default())
}

impl Session {
    pub(super) async fn diagnose(&self) -> Result<Vec<Diagnosis>, Failure> {
        let look = self.survey(|it| {
            let users = it
                .engine
                .usages(it.clock.now())
                .into_keys()
                .filter(|it| it.credential == Credential::User);
            let half_life_s = it.settings.certificate_life.as_secs_f64() / 2.0;
            (
                it.node_rows(),
                users.map(|it| it.name).collect_vec(),
                (it.outage(), it.engine.is_paused()),
                seconds(it.clock.time_of_day_ms()),
                half_life_s,
            )
        });
        let (nodes, users, (outage, is_paused), now, half_life_s) = look.await?;
        let each = |fault: &dyn Fn(&str, &AgentStatus) -> Vec<String>| {
            nodes
                .iter()
                .filter_map(|node| Some(fault(&node.name, node.agent.as_ref()?)))
                .flatten()
                .collect_vec()
        };
        let clocks = each(&|node, agent| {
            let (offset, way) = (
                agent.clock_offset_s,
                if agent.clock_offset_s > 0.0 { "ahead of" } else { "behind" },
            );
            let fault = || {
                format!(
                    "the clock of {node} is {} {way} the server's; scheduling does not mind, but the times of files will; run NTP",
                    span(offset)
                )
            };
            Vec::from_iter((offset.abs() > LARGEST_CLOCK_OFFSET_S).then(fault))
        });
        let cgroups = each(&|node, agent| {
            agent.weaknesses.iter().map(|it| format!("{node}: {it}")).collect()
        });
        let certificates = each(&|node, agent| {
            let left = agent
                .certificate_expires
                .map(|at| (at - now).max(0.0))
                .filter(|&left| left < half_life_s);
            Vec::from_iter(left.map(|left| format!("the certificate of {node} ends in {}, and has not renewed itself; see its agent's log", span(left))))
        });
        let versions = each(&|node, agent| {
            Vec::from_iter((agent.release != RELEASE).then(|| {
                format!("{node} runs version {}, and the server {RELEASE}", agent.release)
            }))
        });
        let is_chosen = |state| matches!(state, NodeState::Draining | NodeState::Drained);
        let ailing = nodes.iter().filter(|node| !is_chosen(node.state));
        let ailing =
            ailing.filter_map(|node| Some(format!("{}: {}", node.name, node.reason.as_ref()?)));
        let none =
            nodes.is_empty().then(|| "there are none; `apportion node invite` adds one".to_owned());
        let ailing = ailing.chain(none).collect();
        let paused = is_paused.then(|| {
            "they are paused, so nothing starts until `apportion cycle resume`".to_owned()
        });
        let store = outage.into_iter().chain(self.check_store().await?).collect();
        let uids = self.compare_accounts(&nodes, users).await?;
        let checks = [
            ("store", store),
            ("nodes", ailing),
            ("cycles", Vec::from_iter(paused)),
            ("clocks", clocks),
            ("cgroups", cgroups),
            ("uids", uids),
            ("certificates", certificates),
            ("versions", versions),
        ];
        Ok(checks.map(|(check, faults)| Diagnosis { check: check.to_owned(), faults }).into())
    }

    /// It reads all of it, so it is for administrators.
    async fn check_store(&self) -> Result<Option<String>, Failure> {
        match self.viewer().await?.admin {
            true => Ok(self.query(|store| Ok(store.check()?)).await.err().map(|it| it.to_string())),
            false => Ok(None),
        }
    }

    /// For the caller, and for everyone who has used the cluster.
    async fn compare_accounts(
        &self,
        nodes: &[NodeStatus],
        users: Vec<String>,
    ) -> Result<Vec<String>, Failure> {
        let users = [self.caller.identity.user.clone()]
            .into_iter()
            .chain(users)
            .unique()
            .take(MOST_ACCOUNTS)
            .collect_vec();
        let known = blocking(|| {
            users.into_iter().filter_map(|it| Some((peer::uid_of(&it)?, it))).collect_vec()
        });
        let (uids, users): (Vec<u32>, Vec<String>) = known.await?.into_iter().unzip();
        let remote = nodes.iter().filter(|node| node.trust.is_some() && node.agent.is_some());
        let (remote, asked) = (remote.map(|node| node.name.clone()).collect_vec(), users.clone());
        let ask = self.shared.scheduler.read(move |it| {
            remote
                .into_iter()
                .map(|node| (it.ask(&node, Question::Accounts(asked.clone())), node))
                .collect_vec()
        });
        let (mut faults, deadline) = (Vec::new(), Instant::now() + LONGEST_LOOKUP);
        for (answer, node) in ask.await? {
            let Ok(Ok(Ok(Answer::Accounts(theirs)))) =
                tokio::time::timeout_at(deadline, answer).await
            else {
                faults.push(format!(
                    "{node} did not look its accounts up in time; is its directory service down?"
                ));
                continue;
            };
            let pairs = || users.iter().zip(&uids).zip(&theirs);
            faults.extend(pairs().filter_map(|((user, uid), theirs)| {
                let theirs = theirs.filter(|theirs| theirs != uid)?;
                Some(format!("{user} has uid {theirs} on {node} and {uid} on the server's machine, so is refused there"))
            }));
            let missing = pairs()
                .filter(|(_, theirs)| theirs.is_none())
                .map(|((user, _), _)| user)
                .join(", ");
            faults.extend((!missing.is_empty()).then(|| {
                format!("{node} has no account for {missing}, whose jobs run there by number")
            }));
        }
        Ok(faults)
    }
}
