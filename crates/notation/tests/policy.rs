//! The policy file: what it means, and what is said when it is wrong.

use std::time::Duration;

use apportion_engine::{Amounts, Fading, Policy};
use apportion_notation::document::Document;
use apportion_notation::policy;

const GIB: u64 = 1 << 30;

fn amounts<const N: usize>(entries: [(&str, u64); N]) -> Amounts {
    entries.map(|(resource, amount)| (resource.to_owned(), amount)).into()
}

fn cluster() -> Amounts {
    amounts([("cpu", 100_000), ("memory", 1000 * GIB), ("gpu", 10), ("gpu:a100", 4)])
}

fn read(text: impl AsRef<[u8]>) -> Result<Policy, String> {
    policy::read(&Document::new("test.toml", text.as_ref()), &cluster(), &[])
        .map_err(|it| it.to_string())
}

fn documented_example() -> &'static str {
    include_str!("../../../docs/policy.md")
        .split("```toml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap()
}

#[test]
fn the_documented_example_starts_with_the_defaults() {
    let (defaults, _) = documented_example().split_once("[queue.physics]").unwrap();
    assert_eq!(read(defaults), Ok(Policy::default()));
    let limits = read(documented_example()).unwrap().limits(&cluster());
    // Of ten GPUs its maximum is seven, and a guarantee is never more than the maximum.
    assert_eq!(limits.queues["physics"].guarantee, amounts([("cpu", 25_000), ("gpu", 7)]));
    assert_eq!(
        limits.queues["physics"].max,
        amounts([("cpu", 70_000), ("memory", 700 * GIB), ("gpu", 7)])
    );
    assert_eq!(limits.queues["physics/hep"].max, amounts([("cpu", 35_000), ("memory", 512 * GIB)]));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = documented_example();
    let utf16 = [0xff, 0xfe].into_iter().chain(clean.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
        utf16.collect(),
        [&b"# caf\xe9\n"[..], clean.as_bytes()].concat(),
        clean.replace("% of cluster", " % OF the Cluster").replace("24h", "1 Day").into_bytes(),
    ] {
        assert_eq!(read(saved), read(clean));
    }
}

#[test]
fn words_switch_things_off() {
    let policy =
        read("history.half_life = 'Off'\nreclaim = { after = 'never', grace = 0 }").unwrap();
    assert_eq!(
        (policy.fading, policy.reclaim.after, policy.reclaim.grace),
        (Fading::Off, None, Duration::ZERO)
    );
}

#[test]
fn a_bare_percentage_is_accepted_where_it_has_one_meaning() {
    let text = "queue.a = { max = { gpu = '29%' } }\nqueue.'a/b'.max = { cpu = '29%' }\nqueue.'c/d'.max = '10%'";
    let limits = read(text).unwrap().limits(&cluster());
    assert_eq!(limits.queues["a"].max, amounts([("gpu", 2)]));
    assert_eq!(limits.queues["a/b"].max, amounts([("cpu", 29_000)]));
    assert_eq!(limits.queues["c/d"].max["memory"], 100 * GIB);
}

#[test]
fn guarantees_nest() {
    let text = "queue.a = { guarantee = '40%', members = ['*'] }\nqueue.'a/b'.guarantee = '50% of parent'\n\
                queue.'a/c'.guarantee = { cpu = 60 }\nqueue.'d/e' = { guarantee = { gpu = 3 }, members = ['*'] }";
    let limits = read(text).unwrap().limits(&cluster());
    let cpus = |path: &str| limits.queues[path].guarantee["cpu"];
    assert_eq!([cpus("a"), cpus("a/b"), cpus("a/c")], [40_000, 10_000, 30_000]);
    assert_eq!(limits.queues["d"].guarantee, amounts([("gpu", 3)]));
    assert_eq!(limits.oversubscribed.len(), 1);
}

#[test]
fn each_fault_is_named_at_its_place() {
    for (text, cause) in [
        ("Measure = 'cpu'", "did you mean `measure`?"),
        ("measure = 'dominent'", "did you mean \"dominant\"?"),
        ("[queues.a]", "did you mean `queue`?"),
        ("reclaim.max-protected = '1%'", "did you mean `max_protected`?"),
        ("queue.a.maximum = '1%'", "did you mean `max`?"),
        ("queue.a.max = { cpus = 4 }", "did you mean `cpu`?"),
        ("queue.a.max = { mem = '1G' }", "did you mean `memory`?"),
        ("measure = 'ｃｐｕ'", "only ASCII"),
        ("reclaim.max_lost_work = 1", "is not a budget"),
        ("queue.a.max = 50", "does not say 50 of what"),
        ("queue.a.max = '150%'", "more than 100%"),
        ("queue.a.max = '5% of all'", "write \"5% of parent\""),
        ("queue.a.max = { memory = 512 }", "needs a unit"),
        ("queue.a.max = { gpu = 0.5 }", "not a whole number"),
        ("queue.a.weight = -1", "negative"),
        ("queue.a.weight = nan", "not a number"),
        ("queue.a.weight = 1e300", "a weight must be"),
        ("queue.a.weight = true", "of type boolean"),
        ("queue.a.guarantee = { gpu = 1 }", "needs `members`"),
        ("queue.a.members = 'bob'", "write members = [...]"),
        ("queue.a.members = ['bob, jane']", "its own quotes"),
        ("[queue.a.b]", "write [queue.\"a/b\"]"),
        ("[queue.'a//b']", "is empty"),
        ("[queue.a]\n[queue.a]", "duplicate"),
        ("queue.'a/b' = { guarantee = '5% of parent', members = ['*'] }", "has no such guarantee"),
        ("queue.a.max = '50%'\nqueue.'a/b'.max = { gpu = '40%' }", "\"40% of parent\" is 2 GPUs"),
        ("reclaim.after = 120", "needs a unit"),
        ("backfill.reservations = 99999999999999999999999999999999999999999", "far too large"),
        (
            "queue.a = { guarantee = { cpu = 9 }, max = { cpu = 8 } }",
            "`guarantee` is more than `max`",
        ),
        ("user.bob = { soft_max_running = 9, max_running = 8 }", "is more than `max_running`"),
        ("user.bob = { soft_max = '9%', max = '8%' }", "`soft_max` is more than `max`"),
        ("qos.a = { default_time = '2h', max_time = '1h' }", "is more than `max_time`"),
        ("queue.a.surplus = false", "needs a `guarantee`"),
        ("queue.a.each_user.factor = 2", "needs a `guarantee`"),
        ("queue.a.each_user.max = '10%'", "write \"10% of cluster\""),
        ("queue.a.each_user.min_percent = 101", "more than 100%"),
        ("queue.a.max = '2w'", "only a queue's guarantee"),
        ("queue.a.set_aside = ['n1']", "needs `members`"),
        ("queue.a.set_aside = [{ cpu = 1 }]", "one of `node` and `label`"),
        ("queue.'a/*'.set_aside = ['n1']", "made on demand"),
        ("queue.a.constraint = '(a)'", "may not contain '('"),
        ("history = { half_life = '1h', windows = { length = '1h', count = 2 } }", "remove one"),
        ("history.windows = { length = 0, count = 2 }", "more than 0"),
        ("history.windows = { length = '1h', count = 2, decay = 2 }", "from 0.0 to 1.0"),
        ("measure = { cpu = 0 }", "nothing has a price"),
        ("measure = { cpu = 1, largest_of = ['gpu'] }", "`gpu` has no price"),
        ("measure = 'cpu'\nunmeasured = ['gpu']", "only the dominant measure"),
        ("resources.cpu = 4", "is built in"),
        ("user.bob.factor = 0", "from 1 to"),
        ("user.bob.target = 25", "is not a target"),
        ("user.'@staff'.max_running = 1", "write [group.staff]"),
        ("priority.size = { weight = 2 }", "adds up nothing"),
        ("priority.service.queue_time = -1", "may not lower"),
        ("placement = [{ queue = 'home/%user' }]", "add [queue.\"home/*\"]"),
        ("placement = [{ queue = '%usr' }]", "nor one of %user"),
        ("placement = [{ who = ['bob'] }]", "either `queue` or reject"),
        ("order = 'random'", "cannot be \"random\""),
    ] {
        let error = read(text).unwrap_err();
        assert!(
            error.contains(cause) && error.contains("test.toml:") && error.contains('^'),
            "{text}\n{error}"
        );
    }
}

#[test]
fn no_part_of_a_file_makes_the_reader_panic() {
    let whole = format!("# é\n{}", documented_example());
    let refused = (0..whole.len()).filter(|&length| read(&whole.as_bytes()[..length]).is_err());
    assert!(refused.count() > whole.len() / 2);
    assert!(read(format!("a = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn every_documented_policy_is_valid() {
    let pages = [
        include_str!("../../../docs/policy.md"),
        include_str!("../../../docs/limits.md"),
        include_str!("../../../docs/orders.md"),
    ];
    let examples = pages.iter().flat_map(|page| page.split("```toml").skip(1));
    let policies = examples.map(|example| read(example.split("```").next().unwrap()).unwrap());
    assert_eq!(policies.count(), 7);
}

#[test]
fn a_budget_is_a_percentage_or_unlimited() {
    let budget =
        |text: &str| read(format!("reclaim.max_lost_work = '{text}'")).unwrap().max_lost_work;
    assert_eq!([budget("1.5%"), budget("Unlimited")], [Some(0.015), None]);
}
