//! The variables that a job or a step starts with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use apportion_api::ALIASES;
use apportion_engine::MILLICPUS_PER_CPU;
use itertools::Itertools;
use nix::unistd::{User, geteuid};

use super::options::Options;
use super::plan::Plan;
use super::sizing::spread;
use super::{CLUSTER, cluster, values};

/// What is known only when the job starts.
const FACTS: &str = "SLURM_JOB_ID=id,SLURM_JOBID=id,SLURM_NODELIST=nodes,SLURM_JOB_NODELIST=nodes,SLURMD_NODENAME=node,\
    SLURM_ARRAY_JOB_ID=array,SLURM_ARRAY_TASK_ID=index,SLURM_JOB_ACCOUNT=queue,SLURM_RESTART_COUNT=restarts,\
    SLURM_JOB_USER=user,SLURM_JOB_PARTITION=partition";

#[derive(Clone, Debug, Default)]
pub(super) struct Environment(pub(super) BTreeMap<OsString, OsString>);

/// Such as `2(x3),1`.
pub(super) fn show_counts(counts: impl Iterator<Item = u64>) -> String {
    counts
        .dedup_with_count()
        .map(
            |(times, count)| {
                if times > 1 { format!("{count}(x{times})") } else { count.to_string() }
            },
        )
        .join(",")
}

/// Those of `--export`, between the commas that are outside quotes.
fn export_items(options: &Options) -> Result<Vec<&str>> {
    let mut quote = None;
    let is_between = |character| {
        match quote {
            None if "'\"".contains(character) => quote = Some(character),
            Some(open) if open == character => quote = None,
            _ => {}
        }
        character == ',' && quote.is_none()
    };
    let items = options.get("export").unwrap_or("ALL").split(is_between).collect_vec();
    let is_doubtful = quote.is_some() && items.last().is_some_and(|it| it.contains(','));
    anyhow::ensure!(!is_doubtful, "a quote in --export is not closed");
    Ok(items)
}

impl Environment {
    /// As much of this process's as `--export` says.
    pub(super) fn exported(options: &Options) -> Result<Self> {
        let items = export_items(options)?;
        let is_all = items.iter().any(|it| it.eq_ignore_ascii_case("all"));
        let wants_login = options.has("get-user-env") || (!is_all && options.command == "sbatch");
        let mut environment =
            if is_all && !wants_login { Self::default() } else { Self::of_login(wants_login)? };
        let is_ours = |name: &OsStr| {
            name.as_bytes().starts_with(b"SLURM") || name.as_bytes().starts_with(b"APPORTION_")
        };
        let is_exported =
            |name: &OsStr| is_all || is_ours(name) || items.iter().any(|it| name == *it);
        environment.0.extend(std::env::vars_os().filter(|it| is_exported(&it.0)));
        items
            .iter()
            .filter_map(|it| it.split_once('='))
            .for_each(|(name, value)| environment.set(name, value));
        Ok(environment)
    }

    /// A plain one, in which our commands can be found. With `runs_shell`, what a login makes of it.
    fn of_login(runs_shell: bool) -> Result<Self> {
        let (mut environment, path) =
            (Self::default(), std::env::var_os("PATH").unwrap_or_default());
        let ours = std::env::split_paths(&path).find(|it| it.join("srun").is_symlink());
        let with_ours = |path: &str| {
            ours.iter().map(|it| it.display().to_string()).chain([path.to_owned()]).join(":")
        };
        environment.set("PATH", apportion_front::values::USUAL_PATH);
        if let Ok(Some(user)) = User::from_uid(geteuid()) {
            environment.0.extend([
                ("HOME".into(), user.dir.into()),
                ("SHELL".into(), user.shell.clone().into()),
            ]);
            environment.set("USER LOGNAME", user.name);
            if runs_shell {
                let mut login = Command::new(&user.shell);
                login
                    .args(["-l", "-c", "printf '\\0'; env -0"])
                    .env_clear()
                    .envs(&environment.0)
                    .stdin(Stdio::null());
                let printed = login
                    .output()
                    .context("cannot run your login shell, to see what it exports")?
                    .stdout;
                let entries = printed
                    .split(|&it| it == 0)
                    .skip(1)
                    .filter_map(|it| it.splitn(2, |&it| it == b'=').collect_tuple());
                environment.0.extend(entries.map(|(name, value)| {
                    (OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into())
                }));
            }
        }
        environment.set("PATH", with_ours(&environment.0[OsStr::new("PATH")].to_string_lossy()));
        Ok(environment)
    }

    /// Slurm has several names for much, and `names` has spaces between them.
    pub(super) fn set(&mut self, names: &str, value: impl ToString) {
        self.0.extend(names.split(' ').map(|name| (name.into(), value.to_string().into())));
    }

    /// In place of those of any job that this process is in.
    pub(super) fn describe(
        &mut self,
        Plan { job, layout }: &Plan,
        options: &Options,
    ) -> Result<()> {
        if super::srun::inherited_job().is_some() {
            let stated = export_items(options)?.into_iter().filter_map(|it| it.split_once('='));
            let kept = stated.map(|it| it.0).chain(["SLURM_CONF"]).collect_vec();
            self.0.retain(|name, _| {
                !name.as_bytes().starts_with(b"SLURM") || kept.iter().any(|it| name == it)
            });
        }
        let (nodes, cpus) = (u64::from(job.nodes), job.millicpus.div_ceil(MILLICPUS_PER_CPU));
        let tasks =
            layout.tasks.unwrap_or(nodes * (cpus / layout.cpus_per_task.unwrap_or(1)).max(1));
        self.set(ALIASES, FACTS);
        self.set("SLURM_JOB_ACCOUNT", cluster::ROOT);
        self.set("SLURM_CLUSTER_NAME", CLUSTER);
        self.set("SLURM_JOB_NAME", job.name.as_deref().unwrap_or_default());
        self.set("SLURM_JOB_UID", geteuid());
        self.set("SLURM_SUBMIT_HOST", crate::commands::daemon::host_name()?);
        self.0.insert("SLURM_SUBMIT_DIR".into(), std::env::current_dir()?.into());
        self.set("SLURM_NNODES SLURM_JOB_NUM_NODES", nodes);
        self.set("SLURM_CPUS_ON_NODE", cpus);
        self.set("SLURM_JOB_CPUS_PER_NODE", show_counts((0..nodes).map(|_| cpus)));
        self.set("SLURM_TASKS_PER_NODE", show_counts(spread(tasks, nodes)));
        let per_cpu = job.notes.get("mem-per-cpu").and_then(|it| values::size(it));
        let numbers = [
            ("SLURM_NTASKS SLURM_NPROCS", layout.tasks),
            ("SLURM_NTASKS_PER_NODE", layout.tasks_per_node),
            ("SLURM_CPUS_PER_TASK", layout.cpus_per_task),
            ("SLURM_MEM_PER_CPU", per_cpu.map(|it| it / values::MEBIBYTE)),
            (
                "SLURM_MEM_PER_NODE",
                job.memory.filter(|_| per_cpu.is_none()).map(|it| it / values::MEBIBYTE),
            ),
            ("SLURM_OVERCOMMIT", options.peek("overcommit").map(|_| 1)),
            ("SLURM_GPUS_ON_NODE", Some(job.gpus).filter(|&it| it > 0)),
        ];
        numbers
            .into_iter()
            .for_each(|(names, value)| value.into_iter().for_each(|it| self.set(names, it)));
        for name in ["gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "open-mode"] {
            let variable = format!("SLURM_{}", name.to_uppercase().replace('-', "_"));
            if let Some(it) = options.peek(name) {
                self.set(&variable, it);
            }
        }
        if let Some(runs @ [first, ..]) = job.array.as_ref().map(|it| &it.indexes[..]) {
            self.set("SLURM_ARRAY_TASK_MIN", first.start);
            self.set(
                "SLURM_ARRAY_TASK_MAX",
                runs.iter().map(|it| it.start + (it.count - 1) * it.step).max().unwrap_or(0),
            );
            self.set("SLURM_ARRAY_TASK_STEP", if runs.len() == 1 { first.step } else { 1 });
            self.set(
                "SLURM_ARRAY_TASK_COUNT",
                runs.iter().map(|it| u64::from(it.count)).sum::<u64>(),
            );
        }
        Ok(())
    }

    /// As a [`apportion_api::Command`] has it.
    pub(super) fn bytes(&self) -> Vec<u8> {
        self.0
            .iter()
            .flat_map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes(), b"\0"])
            .collect_vec()
            .concat()
    }
}
