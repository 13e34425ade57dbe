//! The binary as its users meet it, with real processes. None of this needs root.

mod administration;
mod answers;
mod api;
mod bad_input;
mod bounds;
#[path = "../site/confinement.rs"]
mod confinement;
mod crashes;
mod daily;
mod founding;
mod gpus;
mod import;
mod jobs;
mod joining;
mod manual;
mod nodes;
mod replay;
mod reports;
mod restore;
mod sharing;
#[path = "../site/mod.rs"]
mod site;
mod slurm;
mod steps;
mod stored;
mod tokens;
mod top;

#[test]
fn jobs_are_confined_by_whatever_means_this_machine_has() {
    confinement::check_all(&site::Site::up(confinement::OPTIONS, confinement::POLICY));
}
