//! How people write and read what the engine works with: quantities, names, policy files, and the
//! reasons for a wait or a refusal. Nothing here does I/O.

pub mod document;
pub mod explain;
pub mod label;
pub mod name;
pub mod policy;
pub mod quantity;
pub mod slurm;
pub mod usage;
