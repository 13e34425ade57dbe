//! The way to the back end for Kubernetes, which a build may lack.

#[cfg(feature = "kubernetes")]
pub(crate) use apportion_kubernetes::{create_job, job_manifest, serve};

#[cfg(not(feature = "kubernetes"))]
pub(crate) use self::absent::{create_job, job_manifest, serve};

#[cfg(not(feature = "kubernetes"))]
mod absent {
    use anyhow::{Result, bail};
    use apportion_api::NewJob;
    use apportion_server::Entrance;
    use serde_json::Value;

    fn refuse<T>() -> Result<T> {
        bail!("this build leaves Kubernetes out; make one with `--features kubernetes`")
    }

    pub(crate) fn serve(_: Entrance, _: String) -> Result<()> {
        refuse()
    }

    pub(crate) fn job_manifest(_: &NewJob, _: &str, _: &str) -> Result<Value> {
        refuse()
    }

    pub(crate) fn create_job(_: Value, _: Option<&str>) -> Result<String> {
        refuse()
    }
}
