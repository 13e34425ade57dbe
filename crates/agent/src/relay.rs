//! What an agent does with each message. It has no I/O, so that a simulation can drive it.

use apportion_api::keeper::{
    Exit, FromKeeper, Holding, Inventory, Notice, Obstacle, Order, Status, StopCause, ToKeeper,
};
use apportion_api::node::{Accepts, Answer, FromAgent, Question, ToAgent};

/// Where a message goes next.
#[derive(Debug)]
pub enum Hop {
    /// To the keeper.
    Keeper(ToKeeper),
    /// To the server.
    Server(FromAgent),
    /// It is for the agent itself.
    Agent(ToAgent),
    /// Nowhere, since it is from a server that has been deposed. The agent hangs up.
    Stale,
}

/// One connection between a server and a keeper.
#[derive(Debug)]
pub struct Relay {
    epoch: u64,
    accepts: Accepts,
    node: String,
    /// Until it has been sent.
    inventory: Option<Vec<Holding>>,
    is_welcome: bool,
}

impl Relay {
    /// For a keeper that has just given this inventory.
    pub fn new(node: &str, accepts: Accepts, inventory: &Inventory) -> Self {
        let (epoch, inventory) = (inventory.epoch, Some(inventory.attempts.clone()));
        Self { epoch, accepts, node: node.to_owned(), inventory, is_welcome: false }
    }

    /// Whether the server has answered. Until it has, it is told nothing more.
    pub fn is_welcome(&self) -> bool {
        self.is_welcome
    }

    /// What the server must be told before any notice, once it is time to.
    pub fn take_inventory(&mut self) -> Option<FromAgent> {
        self.inventory.take_if(|_| self.is_welcome).map(FromAgent::Inventory)
    }

    /// Takes a message from the server.
    pub fn hear_server(&mut self, message: ToAgent) -> Hop {
        match message {
            ToAgent::Echo { epoch, .. } | ToAgent::Order { epoch, .. } if epoch < self.epoch => {
                Hop::Stale
            }
            ToAgent::Echo { epoch, echo } => {
                (self.epoch, self.is_welcome) = (epoch, true);
                Hop::Keeper(ToKeeper::Echo(epoch, echo))
            }
            ToAgent::Order { order: Order::Launch(launch), .. }
                if !self.accepts.includes(launch.credentials.uid) =>
            {
                let message =
                    format!("{} does not run jobs of uid {}", self.node, launch.credentials.uid);
                let exit = Exit::without_running(Status::NotLaunched(Obstacle::Job, message));
                Hop::Server(FromAgent::Notice(Notice::Ended(launch.attempt, exit)))
            }
            ToAgent::Order { order, .. } => Hop::Keeper(ToKeeper::Order(order)),
            ToAgent::Ask { ticket, question: Question::Step(request) } => {
                Hop::Keeper(ToKeeper::Step(ticket, request))
            }
            ToAgent::Ask { ticket, question: Question::Consumption(attempt) } => {
                Hop::Keeper(ToKeeper::Measure(ticket, attempt))
            }
            message => Hop::Agent(message),
        }
    }
}

/// What the server is told of a keeper's message.
pub fn pass_up(message: FromKeeper) -> Option<FromAgent> {
    match message {
        FromKeeper::Notice(notice) => Some(FromAgent::Notice(notice)),
        FromKeeper::Step(ticket, result) => {
            Some(FromAgent::Answer { ticket, result: result.map(Answer::Step) })
        }
        FromKeeper::Consumption(ticket, it) => {
            Some(FromAgent::Answer { ticket, result: Ok(Answer::Consumption(it)) })
        }
        FromKeeper::Inventory(_) | FromKeeper::Evacuating => None,
    }
}

/// What a node that has been removed tells its keeper, since its jobs now run elsewhere.
pub fn abandon(inventory: &Inventory) -> impl Iterator<Item = ToKeeper> {
    let stop =
        |&Holding { attempt, .. }| Order::Stop { attempt, cause: StopCause::Evicted, grace_ms: 0 };
    inventory.attempts.iter().map(stop).map(ToKeeper::Order)
}
