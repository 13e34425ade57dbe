//! A submission as a Job of Kubernetes. It is made with the submitter's own credentials, so
//! Kubernetes says whose it is, and the scheduler needs no right to make anything.

use anyhow::{Context, Result, bail, ensure};
use apportion_api::{IndexRun, NewJob};
use apportion_engine::LabelTest;
use apportion_notation::label;
use itertools::Itertools;
use k8s_openapi::api::batch::v1::Job;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::{Map, Value, json};

use crate::calls::STOPPED;
use crate::labels::PREFIX;
use crate::{SCHEDULER, connect, requests, runtime};

const INDEX: &str = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
const LONGEST_NAME: usize = 40;
const MOST_REJECTIONS: u32 = 3;
/// "And" of "or" is multiplied out, since Kubernetes has "or" of "and".
const MOST_TERMS: usize = 256;

/// `tag` makes its name its own.
pub fn job_manifest(job: &NewJob, image: &str, tag: &str) -> Result<Value> {
    let unfit = [
        (!job.after.is_empty(), "--after"),
        (job.gpu_model.is_some(), "--gpu-model"),
        (job.priority != 0, "--priority"),
        (job.notify, "--notify"),
        (job.warning.is_some(), "--signal"),
        (job.output.is_some(), "--output"),
        (job.charge_to.is_some(), "--as"),
        (job.array.is_some() && job.nodes > 1, "--array with --nodes"),
    ];
    if let Some((_, option)) = unfit.iter().find(|it| it.0) {
        bail!("{option} cannot be used with --image");
    }
    let stem = job.name.as_deref().unwrap_or("job").to_lowercase();
    let stem = stem.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let stem = stem.flat_map(|it| it.chars().chain(['-'])).take(LONGEST_NAME).collect::<String>();
    let name = format!(
        "{}-{tag}",
        Some(stem.trim_end_matches('-')).filter(|it| !it.is_empty()).unwrap_or("job")
    );

    let fail = if job.array.is_some() { "FailIndex" } else { "FailJob" };
    let mut spec = json!({
        "suspend": job.hold,
        // Only a pod that its node turns down gets as far as this limit.
        "backoffLimit": MOST_REJECTIONS,
        // Making way is no failure, and the pod is made again.
        "podFailurePolicy": {"rules": [
            {"action": fail, "onPodConditions": [{"type": STOPPED}]},
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
            {"action": fail, "onExitCodes": {"operator": "NotIn", "values": [0]}},
        ]},
        "template": {
            "metadata": {"labels": labels(job, &name)},
            "spec": {
                "schedulerName": SCHEDULER,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": job.time_limit_ms.map(|it| it.div_ceil(1000)),
                "affinity": job.constraint.as_deref().map(affinity).transpose()?,
                "containers": [container(job, image)?],
            },
        },
    });
    let (count, at_once) = match &job.array {
        None => (job.nodes, job.nodes),
        Some(array) => {
            let [IndexRun { start: 0, count, step: 1 }] = array.indexes[..] else {
                bail!(
                    "with --image, an array's indexes run from 0 with no gap, as in --array 0-99"
                );
            };
            (spec["backoffLimit"], spec["backoffLimitPerIndex"]) =
                (Value::Null, MOST_REJECTIONS.into());
            (count, array.throttle.unwrap_or(count).min(count))
        }
    };
    ensure!(count > 0, "a job needs at least 1 node");
    (spec["completions"], spec["parallelism"]) = (count.into(), at_once.into());
    spec["completionMode"] = "Indexed".into();
    let manifest: Job = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
    Ok(serde_json::to_value(manifest)?)
}

fn labels(job: &NewJob, name: &str) -> Map<String, Value> {
    let (flag, is_group) = (|it: bool| it.then(|| "true".to_owned()), job.nodes > 1);
    let all = [
        ("queue", job.queue.as_ref().map(|it| it.replace('/', "."))),
        ("app", job.app.clone()),
        ("class", job.class.clone()),
        ("qos", job.qos.clone()),
        ("nice", flag(job.nice)),
        ("protect", flag(job.protect)),
        ("group", is_group.then(|| name.to_owned())),
        ("group-size", is_group.then(|| job.nodes.to_string())),
    ];
    all.into_iter()
        .filter_map(|(key, value)| Some((format!("{PREFIX}{key}"), value?.into())))
        .collect()
}

fn container(job: &NewJob, image: &str) -> Result<Value> {
    let text = |it: &[u8]| Some(std::str::from_utf8(it).ok()?.replace('$', "$$"));
    let command: Option<Vec<_>> = job.command.arguments.iter().map(|it| text(it)).collect();
    let command = command.context("with --image, the command must be UTF-8")?;
    let others = job.resources.iter().map(|(name, &it)| (requests::name_in_kubernetes(name), it));
    let gpus = (requests::NVIDIA_GPU.to_owned(), job.gpus);
    let limits = others.chain([gpus, ("memory".to_owned(), job.memory.unwrap_or(0))]);
    let limits = limits.filter(|it| it.1 > 0).map(|(name, it)| (name, it.to_string().into()));
    let index = if job.array.is_some() { "APPORTION_ARRAY_INDEX" } else { "APPORTION_NODE_RANK" };
    Ok(json!({
        "name": "job",
        "image": image,
        "command": Some(command).filter(|it| !it.is_empty()),
        "env": [{"name": index, "valueFrom": {"fieldRef": {"fieldPath": INDEX}}}],
        "resources": {"requests": {"cpu": format!("{}m", job.millicpus)}, "limits": Map::from_iter(limits)},
    }))
}

fn affinity(constraint: &str) -> Result<Value> {
    let clauses = label::constraint(constraint).map_err(anyhow::Error::msg)?.0;
    let test = |LabelTest { label, present }: &LabelTest| {
        let (key, value) = label.split_once('=').unwrap_or((label, ""));
        json!({"key": format!("{PREFIX}{key}"), "operator": if *present { "In" } else { "NotIn" }, "values": [value]})
    };
    let terms = clauses.iter().map(|it| it.iter().map(test)).multi_cartesian_product();
    let terms = terms.map(|it| json!({"matchExpressions": it})).take(MOST_TERMS + 1).collect_vec();
    ensure!(
        terms.len() <= MOST_TERMS,
        "with --image, a constraint may allow at most {MOST_TERMS} combinations"
    );
    let required = (!clauses.is_empty()).then(|| json!({"nodeSelectorTerms": terms}));
    Ok(json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}))
}

/// In `namespace`, or else in that of the kubeconfig. Returns its name.
pub fn create_job(manifest: Value, namespace: Option<&str>) -> Result<String> {
    runtime()?.block_on(async {
        let client = connect().await?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
        let (jobs, job) =
            (Api::<Job>::namespaced(client, &namespace), serde_json::from_value(manifest)?);
        match jobs.create(&PostParams::default(), &job).await {
            Ok(made) => Ok(made.name_any()),
            Err(kube::Error::Api(status)) => {
                bail!("Kubernetes refused the job: {}", status.message)
            }
            Err(error) => bail!("cannot reach Kubernetes: {error}"),
        }
    })
}
