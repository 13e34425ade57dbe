//! Frameworks and their tasks.

use crate::records::{Framework, FrameworkTask};
use crate::row::{Value, values};
use crate::{Reader, Result, Store};

impl Reader {
    /// Every one that has not been removed.
    pub fn frameworks(&self) -> Result<Vec<Framework>> {
        self.all("SELECT id, record FROM frameworks ORDER BY id", &[], |row| row.record(1))
    }

    /// Their tasks, each with its job.
    pub fn framework_tasks(&self) -> Result<Vec<(u64, FrameworkTask)>> {
        let sql = "SELECT job, record FROM framework_tasks ORDER BY job";
        self.all(sql, &[], |row| Ok((row.number(0)?, row.record(1)?)))
    }
}

impl Store {
    /// Adds a framework, or replaces the one with its id.
    pub fn put_framework(&mut self, framework: &Framework) -> Result<()> {
        let sql =
            "INSERT INTO frameworks VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET record = ?2";
        self.write(sql, values![framework.id.as_str(), Value::record(framework)])
    }

    /// Its tasks are removed apart.
    pub fn remove_framework(&mut self, id: &str) -> Result<()> {
        self.write("DELETE FROM frameworks WHERE id = ?1", values![id])
    }

    /// Records that a job is a framework's task.
    pub fn add_framework_task(&mut self, job: u64, task: &FrameworkTask) -> Result<()> {
        self.write("INSERT INTO framework_tasks VALUES (?1, ?2)", values![job, Value::record(task)])
    }

    /// The job stays.
    pub fn remove_framework_task(&mut self, job: u64) -> Result<()> {
        self.write("DELETE FROM framework_tasks WHERE job = ?1", values![job])
    }
}
