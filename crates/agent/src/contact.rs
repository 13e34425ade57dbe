//! Carries messages between the server and the keeper, and finds each again when it is lost.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::bail;
use apportion_api::frame::Link;
use apportion_api::keeper::{FromKeeper, Inventory, Notice, ToKeeper};
use apportion_api::node::{
    Answer, Arrival, BEAT_PERIOD, Beat, Condition, FromAgent, LONGEST_SILENCE, NodeInfo, Question,
    Refusal, ToAgent,
};
use apportion_api::{Hello, Role};
use apportion_trust::gateway::Route;
use apportion_trust::{Key, peer};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior};

use crate::checks::Watch;
use crate::files;
use crate::identity::Identity;
use crate::keeper_link::{KeeperLink, local_link};
use crate::machine::uptime_ms;
use crate::relay::{self, Hop, Relay};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const JOINED: &str = "in contact with the server";

fn beat() -> Beat {
    let clock_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    Beat { uptime_ms: uptime_ms(), clock_ms }
}

pub(crate) enum Server {
    Local(PathBuf),
    Remote(Box<Membership>),
}

pub(crate) struct Membership {
    identity: Identity,
    route: watch::Sender<Route>,
    /// The one that a certificate has been asked for, on this connection.
    next_key: Option<Key>,
}

impl Membership {
    pub(crate) fn new(identity: Identity, route: watch::Sender<Route>) -> Self {
        Self { identity, route, next_key: None }
    }

    /// Clients that are connected are left alone.
    fn replace(&mut self, identity: Identity, folder: &Path) -> io::Result<()> {
        let route = identity.route()?;
        identity.save(folder)?;
        self.identity = identity;
        self.route.send_if_modified(|it| {
            *it = route;
            false
        });
        Ok(())
    }
}

pub(crate) struct Contact {
    node: NodeInfo,
    keeper: KeeperLink,
    watch: Watch,
    server: Server,
    /// The last word on the connection, which is not repeated.
    said: String,
    /// Its keeper has been told to stop every job, and the agent goes when that does.
    is_closing: bool,
}

impl Contact {
    pub(crate) fn new(node: NodeInfo, keeper: KeeperLink, watch: Watch, server: Server) -> Self {
        Self { node, keeper, watch, server, said: String::new(), is_closing: false }
    }

    fn condition(&mut self) -> Condition {
        let mut condition = self.watch.condition.borrow_and_update().clone();
        if self.is_closing {
            condition.unhealthy = Some("it is being stopped".to_owned());
        }
        condition
    }

    fn say(&mut self, news: String) {
        // That the two halves of `up` have found each other is no news.
        let is_expected =
            self.said.is_empty() && matches!(self.server, Server::Local(_)) && news == JOINED;
        if news != self.said && !is_expected {
            tracing::info!("{}: {news}", self.node.name);
        }
        self.said = news;
    }

    pub(crate) async fn stay_connected(&mut self) -> anyhow::Result<()> {
        let (mut pause, mut held) = (FIRST_PAUSE, None);
        loop {
            // A keeper that has died must be replaced even with no server, to keep time limits and
            // the lease. Holding the link keeps an idle one from leaving.
            let link = held.insert(self.keeper.connect().await?.0);
            match self.dial().await {
                Ok(server) => {
                    let (fresh, inventory) = self.keeper.connect().await?;
                    *link = fresh;
                    match self.relay(server, link, &inventory).await {
                        Ok(Refusal::ForNow(reason)) => {
                            self.say(format!("not yet let in: {reason}"))
                        }
                        Ok(refusal) => {
                            for stop in
                                relay::abandon(&inventory).filter(|_| refusal == Refusal::Removed)
                            {
                                link.send(&stop).await?;
                            }
                            bail!("the server refused this node: {refusal}");
                        }
                        Err(_) if self.is_closing => return Ok(()),
                        Err(error) if error.kind() == ErrorKind::InvalidData => {
                            self.say(format!("not let in: {error}; the server's log says why"));
                        }
                        Err(error) => {
                            pause = if self.said == JOINED { FIRST_PAUSE * 10 } else { pause };
                            self.say(format!("lost contact ({error}); jobs go on"));
                        }
                    }
                    if let Server::Remote(membership) = &mut self.server {
                        membership.next_key = None;
                        membership.route.send_modify(|_| {});
                    }
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!(error),
                Err(error) => self.say(error.to_string()),
            }
            // At random, so that a cluster does not come back all in one instant.
            tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn dial(&mut self) -> io::Result<Link> {
        match &self.server {
            Server::Local(folder) => local_link(folder).map_err(|error| match error.kind() {
                kind @ ErrorKind::PermissionDenied => io::Error::new(
                    kind,
                    format!("cannot use the server in {}: {error}", folder.display()),
                ),
                _ => io::Error::other(format!("waiting for a server in {}", folder.display())),
            }),
            Server::Remote(membership) => {
                let Route { dialler, servers, .. } = membership.route.borrow().clone();
                let (link, found) = dialler.dial(&servers).await?;
                membership.route.send_if_modified(|route| {
                    route.servers.sort_by_key(|server| *server != found);
                    false
                });
                Ok(link)
            }
        }
    }

    /// Ends with an error when either side is lost. Both are then connected afresh, so that the
    /// server starts from a new inventory.
    async fn relay(
        &mut self,
        mut server: Link,
        keeper: &mut Link,
        inventory: &Inventory,
    ) -> io::Result<Refusal> {
        let mut relay = Relay::new(&self.node.name, self.node.accepts, inventory);
        let mut info = self.node.clone();
        if let Server::Remote(membership) = &self.server {
            info.certificate_expires_ms = Some(membership.identity.certificate.expires_ms);
        }
        let condition = self.condition();
        let arrival = Arrival {
            info,
            journal: inventory.journal,
            epoch: inventory.epoch,
            lease_ms: inventory.lease_ms,
            condition,
            beat: beat(),
        };
        server.queue(&Hello::from(Role::Agent(Box::new(arrival))))?;
        let (answers, mut answered) = mpsc::unbounded_channel();
        let mut beats = tokio::time::interval_at(Instant::now() + BEAT_PERIOD, BEAT_PERIOD);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Counted in beats, so that a pause of the agent's own is not taken for the server's.
        let mut silence = Duration::ZERO;
        loop {
            relay.take_inventory().iter().try_for_each(|it| server.queue(it))?;
            tokio::select! {
                message = keeper.receive(), if relay.is_welcome() => {
                    let message = message?;
                    if matches!(&message, FromKeeper::Notice(Notice::Ended(_, exit)) if exit.had_gpus) {
                        // The server must hear of anything left on them before it gives them away.
                        self.watch.look_at_gpus().await;
                        server.queue(&FromAgent::Condition(self.condition()))?;
                    }
                    if matches!(message, FromKeeper::Evacuating) {
                        self.is_closing = true;
                        server.queue(&FromAgent::Condition(self.condition()))?;
                    }
                    relay::pass_up(message).iter().try_for_each(|it| server.queue(it))?;
                }
                Some(answer) = answered.recv() => server.queue(&answer)?,
                Ok(()) = self.watch.condition.changed() => {
                    server.queue(&FromAgent::Condition(self.condition()))?;
                }
                _ = beats.tick() => {
                    silence += BEAT_PERIOD;
                    if silence > LONGEST_SILENCE {
                        return Err(ErrorKind::TimedOut.into());
                    }
                    server.queue(&FromAgent::Beat(beat()))?;
                }
                message = server.receive() => {
                    silence = Duration::ZERO;
                    match relay.hear_server(message?) {
                        Hop::Keeper(message) => {
                            if let ToKeeper::Echo(_, echo) = &message {
                                self.say(JOINED.to_owned());
                                self.ask_to_renew(echo.clock_ms).iter().try_for_each(|it| server.queue(it))?;
                            }
                            keeper.queue(&message)?;
                        }
                        Hop::Server(message) => server.queue(&message)?,
                        Hop::Agent(ToAgent::Refused(refusal)) => return Ok(refusal),
                        Hop::Agent(message) => self.attend(message, &answers)?,
                        Hop::Stale => return Ok(Refusal::ForNow("that server has been deposed".to_owned())),
                    }
                }
            }
        }
    }

    /// By the server's clock, since ours may be anything.
    fn ask_to_renew(&mut self, clock_ms: u64) -> Option<FromAgent> {
        let Server::Remote(membership) = &mut self.server else { return None };
        let is_due =
            clock_ms >= membership.identity.certificate.renew_ms && membership.next_key.is_none();
        is_due.then(|| {
            FromAgent::Renew(membership.next_key.insert(Key::generate()).public().to_vec().into())
        })
    }

    fn attend(
        &mut self,
        message: ToAgent,
        answers: &mpsc::UnboundedSender<FromAgent>,
    ) -> io::Result<()> {
        let (spare, answers) = (self.keeper.setup.spare.clone(), answers.clone());
        let (membership, identity) = match (message, &mut self.server) {
            (ToAgent::Ask { ticket, question }, _) => {
                let reply = move |result| drop(answers.send(FromAgent::Answer { ticket, result }));
                let refuse = reply.clone();
                if !files::on_own_thread(move || reply(answer(&spare, question))) {
                    refuse(Err("the node is busy, or one of its file systems hangs".to_owned()));
                }
                return Ok(());
            }
            (ToAgent::Remark(log, text), _) => {
                files::on_own_thread(move || drop(files::remark(&spare, &log, &text)));
                return Ok(());
            }
            (ToAgent::Certificate(certificate), Server::Remote(membership)) => {
                let Some(key) = membership.next_key.take() else { return Ok(()) };
                let identity = membership.identity.renewed(&key, certificate);
                (membership, identity)
            }
            (ToAgent::Servers(announced), Server::Remote(membership)) => {
                // The one in use may be a name or a forward that the servers know nothing of.
                let mut servers = membership.route.borrow().servers[..1].to_vec();
                servers.extend(
                    announced.into_iter().filter(|it| *it != servers[0]).collect::<Vec<_>>(),
                );
                if servers == membership.identity.servers {
                    return Ok(());
                }
                let mut identity = membership.identity.clone();
                identity.servers = servers;
                (membership, identity)
            }
            _ => return Ok(()),
        };
        if let Err(error) = membership.replace(identity, &self.keeper.folder) {
            tracing::warn!("cannot save this node's certificate and servers: {error}");
        }
        Ok(())
    }
}

/// It may block, and it changes the identity of its thread.
fn answer(spare: &Path, question: Question) -> Result<Answer, String> {
    match question {
        Question::Log(log, offset) => files::read(spare, &log, offset).map(Answer::Log),
        Question::Witness(needs) => Ok(Answer::Witness(files::has(&needs))),
        Question::Accounts(users) => {
            Ok(Answer::Accounts(users.iter().map(|it| peer::uid_of(it)).collect()))
        }
        Question::Step(_) | Question::Consumption(_) => Err("that is for the keeper".to_owned()),
    }
}
