//! `slurm.conf`, what `sacctmgr dump` writes, and what `sshare` prints.

mod accounts;
mod configuration;
mod dump;
mod limits;
mod nodes;
mod partitions;
mod priority;
mod qualities;
mod shares;
mod units;

use self::configuration::Configuration;
pub(crate) use self::configuration::is_line as is_configuration_line;
use self::dump::Associations;
pub(crate) use self::dump::is_line as is_dump_line;
pub(crate) use self::shares::is_heading as is_shares_heading;
use crate::draft::{Draft, RECLAIM};
use crate::format::Format;
use crate::source::{Result, Source, of_format};

const DROPPED: &[(&str, &str)] = &[
    (
        "PreemptType PreemptMode Preempt PreemptExemptTime PreemptParameters GraceTime",
        "jobs are evicted only to give others their due, not by rank; `reclaim.after` turns \
         that on",
    ),
    (
        "Grp*Mins GrpWall MaxTRESMins* MaxCPUMins* MaxTRESRunMins*",
        "there are no budgets of time: past use does not keep an idle machine idle",
    ),
    (
        "*Nodes *NodesPer* *PerNode MaxMemPer* MinTRES* MinCPUs*",
        "limits count jobs and their resources in all, with no minimums and not by node or CPU",
    ),
    (
        "*PerUser *JobsPU *TRESPU *PerAccount *JobsPA *TRESPA",
        "only a queue has limits for each of its users, and nothing for each account",
    ),
    ("*Accrue* MinPrioThresh*", "every waiting job ages"),
    (
        "AllowQOS DenyQOS AllowAccounts DenyAccounts",
        "a class can be kept for users and groups, not for accounts or a QoS",
    ),
    ("PriorityTier", "partitions are not served in tiers; a class's `priority` is the nearest"),
    ("FairShareDampeningFactor", "it belongs to the classic factor, and Fair Tree is used"),
    (
        "UsageFactor UsageThreshold LimitFactor Flags",
        "a QoS has a priority and limits, and changes nothing else",
    ),
    ("OverSubscribe Shared Exclusive*", "jobs share nodes, and never CPUs"),
    ("SchedulerParameters", "backfill looks at every job, on every change"),
    (
        "JobSubmitPlugins PrioritySiteFactor*",
        "plugins are not run; whatever they enforce needs a key in the policy",
    ),
    ("MaxJobCount", "waiting jobs are limited by queue or user, not for the cluster"),
    ("DefMemPer* DefCpuPer*", "a job says what it needs"),
    ("OverTimeLimit", "a job ends at its time limit"),
    ("Grp*", "the whole cluster has no limits"),
];

const UNRELATED: &str = "Cluster* Control* Backup* Slurm* Auth* Crypto* Cred* Accounting* Acct* \
    JobAcct* JobComp* JobContainer* JobCheckpoint* JobRequeue Mpi* Proctrack* \
    ReturnToService Switch* \
    Task* State* Select* Kill* MinJobAge MaxArraySize MaxStepCount MaxTasksPerNode *Prolog* *Epilog* \
    *Timeout *Program Health* Topology* Route* Tree* GresTypes Debug* Propagate* PrivateData Mail* \
    Launch* TmpFS CpuFreq* InactiveLimit Waittime FastSchedule CacheGroups Srun* Communication* \
    FirstJobId UsePAM VSizeFactor Suspend* Resume* SchedulerPort PriorityCalcPeriod Plug* Log* \
    EnforcePartLimits Hidden Description Organization Comment *WCKey* CompleteWait";

pub(crate) fn read(sources: &[Source], draft: &mut Draft) -> Result<()> {
    let (mut configuration, mut associations) = (Configuration::default(), Associations::default());
    for source in of_format(sources, Format::SlurmConfiguration) {
        configuration.add(source, &mut draft.ledger)?;
    }
    for source in of_format(sources, Format::SlurmDump) {
        associations.add(source, &mut draft.ledger)?;
    }
    for source in of_format(sources, Format::SlurmShares) {
        shares::read(source, &mut associations, &mut draft.ledger)?;
    }
    let memory = priority::history(&configuration.settings, draft)?;
    draft.set(RECLAIM, "after", "never", "Slurm's fair share evicts nothing")?;
    let enforcement = configuration.settings.get("AccountingStorageEnforce");
    enforcement.inspect(|it| draft.ledger.implied(it));
    let is_enforced =
        !configuration.is_given || enforcement.is_some_and(|it| it.is("*limits* *safe* *all* 2"));
    partitions::write(&configuration, draft)?;
    let paths = accounts::write(&associations, is_enforced, draft)?;
    qualities::write(&associations, is_enforced, draft)?;
    priority::write(&configuration, draft)?;
    shares::write(&associations, &paths, memory, draft);
    draft.ledger.explain_rest(DROPPED, UNRELATED);
    Ok(())
}
