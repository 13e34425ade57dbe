//! What a node offers, and how it runs jobs.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use apportion_agent::gpus::{Gpu, Library};
use apportion_agent::machine;
use apportion_engine::{MILLICPUS_PER_CPU, NodeSpec, names};
use apportion_notation::{label, quantity};
use clap::Args;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{absolute, program};
use crate::values::{self, Sizes};

// The options of a node, all of which are kept.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
pub(super) struct NodeOptions {
    #[command(flatten)]
    #[serde(flatten)]
    pub(super) offer: Offer,
    #[command(flatten)]
    #[serde(flatten)]
    pub(super) surroundings: Surroundings,
}

// What a node offers, where that is not what is detected.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "What to offer, instead of all that is detected")]
pub(crate) struct Offer {
    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) sizes: Sizes,
    /// The model of the GPUs, for jobs that insist on one
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// The device file of a GPU to offer, such as /dev/nvidia0; may be repeated
    #[arg(long = "gpu-device", value_name = "FILE", value_delimiter = ',', value_parser = absolute)]
    #[serde(rename = "gpu-device")]
    gpu_devices: Vec<PathBuf>,
    /// A label for constraints, such as ssd or rack=3; may be repeated
    #[arg(long = "label", value_name = "LABEL", value_delimiter = ',', value_parser = label::label)]
    #[serde(rename = "label")]
    labels: Vec<String>,
}

// What a node does around its jobs.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Around jobs")]
pub(crate) struct Surroundings {
    /// Where each job gets a scratch folder [default: $TMPDIR, else /tmp]
    #[arg(long, value_name = "FOLDER", value_parser = absolute)]
    scratch: Option<PathBuf>,
    /// A program to run before each job; if it fails, the job runs elsewhere
    #[arg(long, value_name = "PROGRAM", value_parser = program)]
    pub(super) before_job: Option<PathBuf>,
    /// A program to run after each job
    #[arg(long, value_name = "PROGRAM", value_parser = program)]
    pub(super) after_job: Option<PathBuf>,
    /// A program that fails while the node should take no jobs
    #[arg(long, value_name = "PROGRAM", value_parser = program)]
    pub(super) health_check: Option<PathBuf>,
    /// How often to run it [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = values::at_least::<100>)]
    pub(super) check_every: Option<Duration>,
    /// How long a job may leave a GPU unused before its owner is warned [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = values::at_least::<1000>)]
    pub(super) gpu_idle_after: Option<Duration>,
}

impl Surroundings {
    /// What an earlier start named may have gone since.
    pub(super) fn check(&self) -> Result<()> {
        for hook in [&self.before_job, &self.after_job, &self.health_check].into_iter().flatten() {
            program(&hook.to_string_lossy()).map_err(|it| anyhow!("{}: {it}", hook.display()))?;
        }
        self.scratch().map(drop)
    }

    pub(super) fn scratch(&self) -> Result<PathBuf> {
        let scratch = std::path::absolute(self.scratch.clone().unwrap_or_else(std::env::temp_dir))?;
        ensure!(
            scratch.is_dir(),
            "{}, where scratch folders go, is not a folder; name one with --scratch",
            scratch.display()
        );
        Ok(scratch)
    }
}

/// This machine, as a node.
#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) node: NodeSpec,
    pub(super) library: Library,
    pub(super) gpus: Vec<Gpu>,
}

impl Offer {
    pub(crate) fn of_cpus(millicpus: u64) -> Self {
        let mut offer = Self::default();
        offer.sizes.cpus = Some(millicpus);
        offer
    }

    /// The node has yet to be named.
    pub(crate) fn survey(&self) -> Result<Survey> {
        let mut capacity = self.sizes.amounts();
        let cpus = capacity
            .get(names::CPU)
            .map_or_else(|| Ok(machine::cpus()? * MILLICPUS_PER_CPU), |&it| anyhow::Ok(it))?;
        let memory = capacity.get(names::MEMORY).map_or_else(machine::memory, |&it| Ok(it))?;
        ensure!(cpus > 0 && memory > 0, "a node needs some CPUs and some memory");
        capacity.extend([(names::CPU.to_owned(), cpus), (names::MEMORY.to_owned(), memory)]);
        quantity::check_node(&capacity).map_err(|message| anyhow!(message))?;

        let mut library = Library::load();
        let gpus = self.choose_gpus(&library.gpus, capacity.get(names::GPU).copied())?;
        capacity.insert(names::GPU.to_owned(), gpus.len() as u64);
        ensure!(
            self.gpu_model.is_none() || !gpus.is_empty(),
            "--gpu-model names a model, but there are no GPUs; declare them with --gpus"
        );
        let models = gpus
            .iter()
            .filter(|gpu| gpu.fault.is_none())
            .map(|gpu| gpu.model.clone())
            .unique()
            .collect_vec();
        if self.gpu_model.is_none() && models.len() > 1 {
            let models = models.iter().flatten().join(", ");
            library.faults.push(format!("its GPUs differ ({models}), so none can be chosen by model; run an agent for each, with --gpu-device"));
        }
        let gpu_model = self.gpu_model.clone().or(models.into_iter().exactly_one().ok().flatten());
        let labels = self.labels.iter().cloned().collect();
        Ok(Survey {
            node: NodeSpec { name: String::new(), capacity, gpu_model, labels },
            library,
            gpus,
        })
    }

    fn choose_gpus(&self, detected: &[Gpu], count: Option<u64>) -> Result<Vec<Gpu>> {
        let (named, count) = (self.gpu_devices.len(), count.map(|count| count as usize));
        if named == 0 {
            // Any beyond those that were detected are taken on trust.
            let all = detected.iter().cloned().chain(std::iter::repeat(Gpu::default()));
            return Ok(all.take(count.unwrap_or(detected.len())).collect());
        }
        ensure!(
            count.is_none_or(|count| count == named),
            "--gpu-device names {named}, which is not what --gpus says"
        );
        ensure!(self.gpu_devices.iter().all_unique(), "--gpu-device names one file twice");
        let gpu = |file: &PathBuf| {
            apportion_agent::gpus::device_of(file)?;
            let known = detected.iter().find(|gpu| gpu.file.as_ref() == Some(file)).cloned();
            Ok(known.unwrap_or(Gpu { file: Some(file.clone()), ..Gpu::default() }))
        };
        self.gpu_devices.iter().map(gpu).collect()
    }
}
