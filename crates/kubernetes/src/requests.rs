//! Resources, counted as Kubernetes counts them and named as the engine names them.

use std::collections::BTreeMap;

use apportion_engine::{Amounts, names};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub(crate) const NVIDIA_GPU: &str = "nvidia.com/gpu";
const PODS: &str = "pods";
/// More than any node has, and little enough that a cluster's worth can be added up.
const MOST: u64 = 1 << 48;

pub(crate) fn add(total: &mut Amounts, more: &Amounts) {
    combine(total, more, u64::saturating_add);
}

pub(crate) fn subtract(total: &mut Amounts, part: &Amounts) {
    combine(total, part, u64::saturating_sub);
}

pub(crate) fn raise(most: &mut Amounts, other: &Amounts) {
    combine(most, other, u64::max);
}

fn combine(left: &mut Amounts, right: &Amounts, by: fn(u64, u64) -> u64) {
    for (name, &amount) in right {
        match left.get_mut(name) {
            Some(known) => *known = by(*known, amount),
            None => drop(left.insert(name.clone(), amount)),
        }
    }
}

pub(crate) fn sum<'a>(all: impl IntoIterator<Item = &'a Amounts>) -> Amounts {
    let mut total = Amounts::new();
    all.into_iter().for_each(|it| add(&mut total, it));
    total
}

pub(crate) fn amount(amounts: &Amounts, name: &str) -> u64 {
    amounts.get(name).copied().unwrap_or(0)
}

pub(crate) fn covers(room: &Amounts, need: &Amounts) -> bool {
    need.iter().all(|(name, &it)| it <= amount(room, name))
}

/// In units of ten to the minus `decimals`, rounded up. The API server has checked its form.
fn quantity(text: &str, decimals: i32) -> Option<u64> {
    let end = text.find(|it: char| it.is_ascii_alphabetic()).unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|&it| it == suffix);
    let decimal =
        ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|&it| it == suffix);
    let (twos, tens) = match (binary, decimal) {
        (Some(step), _) => (10 * (step as u32 + 1), 0),
        (_, Some(step)) => (0, 3 * (step as i32 - 3)),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << twos)?;
    let tens = tens.saturating_add(decimals - fraction.len() as i32);
    let scale = 10_u128.saturating_pow(tens.unsigned_abs());
    (if tens < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? }).try_into().ok()
}

/// None is zero. A name in the engine has no slash, and a domain has no underscore.
pub(crate) fn amounts(stated: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    let read = |(name, Quantity(text)): (&String, &Quantity)| {
        let amount = quantity(text, if name == names::CPU { 3 } else { 0 }).unwrap_or(MOST);
        let name = if name == NVIDIA_GPU { names::GPU.to_owned() } else { name.replace('/', "_") };
        (amount > 0).then_some((name, amount.min(MOST)))
    };
    stated.into_iter().flatten().filter_map(read).collect()
}

/// The reverse of that naming.
pub(crate) fn name_in_kubernetes(resource: &str) -> String {
    resource.replacen('_', "/", 1)
}

fn requested(resources: Option<&ResourceRequirements>) -> Amounts {
    amounts(resources.and_then(|it| it.requests.as_ref()))
}

pub(crate) fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

/// The most that a pod needs at any point of its life.
pub(crate) fn of_pod(spec: &PodSpec, status: &PodStatus) -> Amounts {
    let statuses = [&status.container_statuses, &status.init_container_statuses];
    let statuses = statuses.into_iter().flatten().flatten().collect_vec();
    let mut conditions = status.conditions.iter().flatten();
    let is_infeasible = conditions
        .any(|it| it.type_ == "PodResizePending" && it.reason.as_deref() == Some("Infeasible"));
    // One that is being resized has the larger of its two sizes, unless it can never have the new one.
    let of = |container: &Container| {
        let keeps_size = is_infeasible && statuses.iter().any(|it| it.name == container.name);
        let mut most = requested(container.resources.as_ref().filter(|_| !keeps_size));
        for it in statuses.iter().filter(|it| it.name == container.name) {
            raise(&mut most, &requested(it.resources.as_ref()));
            raise(&mut most, &amounts(it.allocated_resources.as_ref()));
        }
        most
    };
    let (mut lasting, mut most) = (Amounts::new(), Amounts::new());
    for container in spec.init_containers.iter().flatten() {
        match is_sidecar(container) {
            true => add(&mut lasting, &of(container)),
            false => raise(&mut most, &sum([&lasting, &of(container)])),
        }
    }
    spec.containers.iter().for_each(|it| add(&mut lasting, &of(it)));
    raise(&mut most, &lasting);
    let whole = requested(spec.resources.as_ref());
    most.extend(whole.clone());
    add(&mut most, &amounts(spec.overhead.as_ref()));
    // The same holds of a pod that is resized as a whole, whose status counts its overhead.
    let mut has = requested(status.resources.as_ref());
    raise(&mut has, &amounts(status.allocated_resources.as_ref()));
    has.retain(|resource, _| whole.contains_key(resource));
    match is_infeasible {
        true => most.extend(has),
        false => raise(&mut most, &has),
    }
    most.insert(PODS.to_owned(), 1);
    most
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn quantities_are_exact_and_round_up() {
        for (text, decimals, expected) in [
            ("100m", 3, Some(100)),
            ("1.5", 3, Some(1500)),
            ("100u", 3, Some(1)),
            ("1.5Gi", 0, Some(3 << 29)),
            ("129e6", 0, Some(129_000_000)),
            ("1E3", 0, Some(1000)),
            ("2E", 0, Some(2_000_000_000_000_000_000)),
            ("128974848123m", 0, Some(128_974_849)),
            ("1e-400", 0, Some(1)),
            ("1e400", 0, None),
        ] {
            assert_eq!(quantity(text, decimals), expected, "{text}");
        }
    }

    #[test]
    fn a_pod_needs_its_largest_stage_and_its_overhead() {
        let container = |cpu: &str| json!({"name": cpu, "resources": {"requests": {"cpu": cpu}}});
        let mut sidecar = container("2");
        sidecar["restartPolicy"] = "Always".into();
        let cpus = |spec: Value, status: Value| {
            let spec = serde_json::from_value(spec).unwrap();
            of_pod(&spec, &serde_json::from_value(status).unwrap())["cpu"] / 1000
        };
        let two = [container("1"), container("3")];
        for (more, expected) in [
            (json!({}), 4),
            (json!({"initContainers": [container("5"), container("2")]}), 5),
            (json!({"initContainers": [container("5"), sidecar]}), 6),
            (json!({"initContainers": [sidecar, container("5")]}), 7),
            (json!({"overhead": {"cpu": "1"}, "resources": {"requests": {"cpu": "8"}}}), 9),
        ] {
            let mut spec = more;
            spec["containers"] = json!(two);
            assert_eq!(cpus(spec, json!({})), expected);
        }
        let shrinking =
            json!({"containerStatuses": [{"name": "1", "allocatedResources": {"cpu": "2"}}]});
        assert_eq!(cpus(json!({"containers": two}), shrinking), 5);
        let refused = json!({"containerStatuses": [{"name": "3", "allocatedResources": {"cpu": "2"}}],
                             "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]});
        assert_eq!(cpus(json!({"containers": two}), refused), 3);

        let whole = json!({"containers": two, "resources": {"requests": {"cpu": "8"}}});
        assert_eq!(cpus(whole.clone(), json!({"allocatedResources": {"cpu": "10"}})), 10);
        let refused = json!({"allocatedResources": {"cpu": "6"},
                             "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]});
        assert_eq!(cpus(whole, refused), 6);
    }
}
