//! Which submissions wait for which jobs.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::job::{JobId, JobRange};

/// Dependants are named by their first ids, which are never given out again, so one that has
/// since been cancelled is simply not found.
type Dependants = SmallVec<JobId, 2>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Dependencies {
    on_task: BTreeMap<JobId, Dependants>,
    /// By the first id of the array.
    on_array: BTreeMap<JobId, Dependants>,
}

impl Dependencies {
    pub(crate) fn add(&mut self, dependant: JobId, on: JobRange) {
        let map = if on.count == 1 { &mut self.on_task } else { &mut self.on_array };
        map.entry(on.first).or_default().push(dependant);
    }

    /// Removes and returns those that wait for one of `jobs`, each with the job that it names.
    pub(crate) fn take_on_tasks(&mut self, jobs: JobRange) -> Vec<(JobId, JobId)> {
        let entries = self.on_task.extract_if(jobs.first..=jobs.last(), |_, _| true);
        entries.flat_map(|(job, all)| all.into_iter().map(move |it| (it, job))).collect()
    }

    /// Removes and returns those that wait for the whole array that starts at `first`.
    pub(crate) fn take_on_array(&mut self, first: JobId) -> Dependants {
        self.on_array.remove(&first).unwrap_or_default()
    }

    /// The jobs that a submission waits for; of an array, the first. Looks at every dependency.
    pub(crate) fn awaited_by(&self, dependant: JobId) -> Vec<JobId> {
        let all = self.on_task.iter().chain(&self.on_array);
        all.filter(|(_, dependants)| dependants.contains(&dependant)).map(|(&job, _)| job).collect()
    }

    pub(crate) fn forget(&mut self, dependant: JobId) {
        for map in [&mut self.on_task, &mut self.on_array] {
            map.retain(|_, dependants| {
                dependants.retain(|it| *it != dependant);
                !dependants.is_empty()
            });
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.on_task.is_empty() && self.on_array.is_empty()
    }
}
