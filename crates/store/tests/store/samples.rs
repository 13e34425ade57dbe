//! Records to store. Each kind is built in one place.

use apportion_store::records::{
    Act, Attempt, Cancellation, CancellationCause, Command, End, Ending, Invitation, Job, Node,
    Sample, Secrets, Trust,
};
use apportion_store::{Account, Reader, Result, Store};

/// With no tasks, one that is not an array.
pub(crate) fn job(tasks: u32) -> Job {
    let indexes = if tasks == 0 { vec![] } else { vec![(1, tasks, 1)] };
    Job { indexes, user: "bob".to_owned(), program: "train".to_owned(), ..Job::default() }
}

pub(crate) fn secrets(environment: &[u8]) -> Secrets {
    Secrets { environment: environment.to_vec(), script: Some(b"true".to_vec()) }
}

pub(crate) fn attempt(ending: Option<Ending>) -> Attempt {
    let end = |ending| End {
        at: 2,
        ending,
        exit_code: None,
        peak_memory: None,
        cpu_ms: None,
        opened_log: true,
    };
    let nodes = vec![("n1".to_owned(), vec![])];
    Attempt { started: 1, nodes, booked_memory: 1, end: ending.map(end), ..Attempt::default() }
}

pub(crate) fn cancellation() -> Cancellation {
    Cancellation { at: 0, cause: CancellationCause::By("bob".to_owned()) }
}

pub(crate) fn node(name: &str, cpus: u64) -> Node {
    let capacity = [("cpus".to_owned(), cpus)].into();
    Node { name: name.to_owned(), capacity, ..Node::default() }
}

pub(crate) fn act(text: &str) -> Act {
    Act { at: 0, user: "root".to_owned(), text: text.to_owned() }
}

pub(crate) fn invitation() -> Invitation {
    let digest = vec![1; 32].into();
    Invitation { digest, by: "root".to_owned(), expires: 9, uses_left: 1, trust: Trust::Jobs }
}

pub(crate) fn try_add(store: &mut Store, key: u64, tasks: u32, environment: &[u8]) -> Result<u64> {
    let (command, secrets) = (Command::default(), secrets(environment));
    Ok(store.add(7, &key.to_be_bytes(), job(tasks), &command, &secrets)?.id)
}

pub(crate) fn add(store: &mut Store, key: u64, tasks: u32) -> u64 {
    try_add(store, key, tasks, b"A=1\0").unwrap()
}

/// Starts and ends an attempt, and returns its number.
pub(crate) fn run(store: &mut Store, submission: u64, job: u64, ending: Ending) -> u32 {
    let number = store.start_attempt(submission, job, &attempt(None)).unwrap();
    store.update_attempt(submission, job, number, &attempt(Some(ending))).unwrap();
    number
}

/// Commits something to every table, and to some more than a page.
pub(crate) fn fill(store: &mut Store) {
    for key in 0..300 {
        let id = add(store, key, 0);
        run(store, id, id, Ending::Evicted);
        run(store, id, id, if key % 3 == 0 { Ending::Exited(0) } else { Ending::Evicted });
        if key % 3 == 1 {
            store.start_attempt(id, id, &attempt(None)).unwrap();
        }
    }
    let array = try_add(store, 300, 9, &[b'x'; 20_000]).unwrap();
    store.cancel(array, array + 2..=array + 4, &cancellation()).unwrap();
    store.set_held(array, &[5, 6].into()).unwrap();
    for name in ["b", "B", "a-1", "a_1", "é"] {
        store.put_node(&node(name, 4)).unwrap();
    }
    store.add_act(None, &act("first")).unwrap();
    store.add_act(Some(b"key"), &act("second")).unwrap();
    store.add_to_totals(20300301, &Account::default(), |it| it.started += 1).unwrap();
    store.put_sample(10, 20, &Sample::default(), 5).unwrap();
    store.set_policy("policy").unwrap();
    store.set_authority(b"private").unwrap();
    store.commit().unwrap();
}

/// All that [`fill`] stores, as a text to compare.
pub(crate) fn contents(reader: &Reader) -> Result<String> {
    let mut text = format!("{:?}", reader.submissions(0, true, u32::MAX)?);
    for live in reader.submissions(0, false, u32::MAX)? {
        text += &format!("{:?}", (reader.secrets(live.id)?, reader.held(live.id)?));
    }
    for submission in reader.submissions(0, true, u32::MAX)? {
        text += &format!("{:?}", reader.command(submission.id)?);
    }
    let jobs = (reader.course(0..=u64::MAX)?, reader.submitted_with(7, &300_u64.to_be_bytes())?);
    let rest = (reader.nodes()?, reader.acts(u64::MAX, 9)?, reader.policy()?, reader.authority()?);
    reader.totals(0..=u32::MAX, |day, account, it| text += &format!("{day}{account:?}{it:?}"))?;
    Ok(text + &format!("{jobs:?}{rest:?}{:?}", reader.samples(10, 0)?))
}
