//! The back end for Kubernetes, against its real control plane and under the rights that are shipped.

mod cluster;
mod failures;
mod groups;
mod jobs;
mod kubelet;
mod placement;
mod pods;
#[path = "../../../store/tests/postgres/mod.rs"]
mod postgres;
mod sharing;
#[path = "../site/mod.rs"]
mod site;

const NAMESPACE: &str = "/metadata/namespace";
const AT_ONCE: &str = "reclaim = { after = '0s', grace = '1s' }\n";
