//! What is stored comes back.

use apportion_store::records::{Counts, Ending};
use apportion_store::{Error, Reader, Store};

use crate::samples::{self, act, add, attempt, cancellation, node, run, try_add};
use crate::site::Site;

on_each_database!(
    a_shared_environment_lasts_until_its_last_job_has_ended,
    a_cancelled_range_is_found_from_any_part_of_it,
    an_array_is_live_until_its_last_task_has_ended,
    attempts_are_numbered_across_rollbacks_and_restarts,
    submissions_are_listed_in_pages,
    many_jobs_are_read_as_each_would_be,
    nodes_acts_and_settings_are_kept_in_order,
);

fn a_shared_environment_lasts_until_its_last_job_has_ended(site: &Site) {
    let (location, mut store) = site.store();
    let [first, second] = [1, 2].map(|key| add(&mut store, key, 0));
    store.cancel(first, first..=first, &cancellation()).unwrap();
    assert!(matches!(store.secrets(first), Err(Error::Missing)));
    assert_eq!(store.secrets(second).unwrap(), samples::secrets(b"A=1\0"));
    run(&mut store, second, second, Ending::Exited(0));
    let third = add(&mut store, 3, 0);
    assert_eq!(store.secrets(third).unwrap().environment, b"A=1\0");
    run(&mut store, third, third, Ending::Exited(1));
    store.commit().unwrap();
    // This would break the table's key if any row were left.
    site.tamper(&location, "INSERT INTO environments SELECT * FROM environments");
    let empty = try_add(&mut store, 4, 0, b"").unwrap();
    assert_eq!(store.secrets(empty).unwrap().environment, b"");
}

fn a_cancelled_range_is_found_from_any_part_of_it(site: &Site) {
    let (_, mut store) = site.store();
    let array = add(&mut store, 1, 19);
    let cancelled = [3..=5, 8..=8, 12..=17];
    cancelled.iter().for_each(|jobs| store.cancel(array, jobs.clone(), &cancellation()).unwrap());
    for (first, last) in (2..=20).flat_map(|first| (first..=20).map(move |last| (first, last))) {
        let course = store.course(first..=last).unwrap();
        for job in first..=last {
            let expected = cancelled.iter().any(|jobs| jobs.contains(&job));
            let found = course.cancellation_of(job).is_some();
            assert_eq!(found, expected, "{job} in {first}..={last}");
        }
    }
}

fn an_array_is_live_until_its_last_task_has_ended(site: &Site) {
    let (location, mut store) = site.store();
    let array = add(&mut store, 1, 5);
    store.set_held(array, &[4].into()).unwrap();
    run(&mut store, array, array + 1, Ending::Exited(0));
    store.commit().unwrap();
    store.cancel(array, array + 2..=array + 4, &cancellation()).unwrap();
    store.rollback();
    run(&mut store, array, array + 2, Ending::Exited(1));
    store.commit().unwrap();
    drop(store);
    let mut store = Store::open(&location).unwrap();
    store.cancel(array, array + 3..=array + 4, &cancellation()).unwrap();
    run(&mut store, array, array + 5, Ending::Evicted);
    let number = store.start_attempt(array, array + 5, &attempt(None)).unwrap();
    let counts = Counts { running: 1, succeeded: 1, failed: 1, cancelled: 2 };
    assert_eq!(store.stored(array + 5).unwrap().counts, counts);
    assert!(store.secrets(array).is_ok() && store.held(array).unwrap().contains(4));
    store.update_attempt(array, array + 5, number, &attempt(Some(Ending::TimeLimit))).unwrap();
    assert!(store.secrets(array).is_err() && store.held(array).unwrap().is_empty());
}

fn many_jobs_are_read_as_each_would_be(site: &Site) {
    let (_, mut store) = site.store();
    let submissions = Vec::from_iter(
        (0..250).map(|key| add(&mut store, key, [0, 0, 3, 0, 140][key as usize % 5])),
    );
    let held = Vec::from_iter(submissions.iter().copied().step_by(3));
    held.iter().for_each(|&id| store.set_held(id, &[id as u32].into()).unwrap());
    let beyond = submissions[249] + 200;
    for (count, stride) in
        [(0, 1), (1, 1), (3, 1), (129, 1), (700, 7), (300, 2999), (300, beyond - 1)]
    {
        let ids = Vec::from_iter((1..=count).map(|it| it * stride % beyond));
        let (read, holds) =
            (store.submissions_of(&ids).unwrap(), store.held_among(ids.clone()).unwrap());
        for id in ids {
            assert_eq!(read.of(id), store.submission(id).unwrap().as_ref());
            assert_eq!(holds.get(&id).cloned(), held.contains(&id).then(|| [id as u32].into()));
        }
    }
}

fn attempts_are_numbered_across_rollbacks_and_restarts(site: &Site) {
    let (location, mut store) = site.store();
    let array = add(&mut store, 1, 3000);
    let evict = |store: &mut Store, job| run(store, array, job, Ending::Evicted);
    assert_eq!([1023, 1024, 1023].map(|job| evict(&mut store, job)), [1, 1, 2]);
    store.commit().unwrap();
    assert_eq!(evict(&mut store, 5), 1);
    store.rollback();
    assert!(!store.any_started(2..=1022).unwrap() && store.any_started(2..=1023).unwrap());
    drop(store);
    let mut store = Store::open(&location).unwrap();
    assert_eq!([5, 1023, 1024, 1025].map(|job| evict(&mut store, job)), [1, 3, 2, 1]);
    assert_eq!(store.course(1023..=1023).unwrap().attempts_of(1023).len(), 3);
}

fn submissions_are_listed_in_pages(site: &Site) {
    let (_, mut store) = site.store();
    assert_eq!([0, 3, 0, 0, 0].map(|tasks| add_any(&mut store, tasks)), [1, 2, 6, 7, 8]);
    run(&mut store, 6, 6, Ending::Exited(0));
    let ids = |from, ended| -> Vec<_> {
        store.submissions(from, ended, 3).unwrap().iter().map(|it| it.id).collect()
    };
    assert_eq!([ids(0, true), ids(4, true), ids(4, false)], [[1, 2, 6], [2, 6, 7], [2, 7, 8]]);
    assert!(ids(u64::MAX, true).is_empty() && store.submission(9).unwrap().is_none());
    assert_eq!(store.submitted_with(7, &6_u64.to_be_bytes()).unwrap(), Some(6));
    assert_eq!(store.submitted_with(u32::MAX, &6_u64.to_be_bytes()).unwrap(), None);
    let mut changed = store.stored(7).unwrap();
    changed.job.priority = 5;
    store.update(&changed).unwrap();
    assert_eq!(store.stored(7).unwrap(), changed);
}

/// With its id for a key.
fn add_any(store: &mut Store, tasks: u32) -> u64 {
    add(store, store.as_next(7, samples::job(tasks)).unwrap().id, tasks)
}

fn nodes_acts_and_settings_are_kept_in_order(site: &Site) {
    let (location, mut store) = site.store();
    for (name, cpus) in [("b", 1), ("a", 2), ("B", 3), ("b", 4)] {
        store.put_node(&node(name, cpus)).unwrap();
        store.add_act((cpus == 2).then_some(b"key"), &act(name)).unwrap();
        store.set_policy(name).unwrap();
    }
    store.set_paused(true).unwrap();
    store.commit().unwrap();
    let reader = Reader::open(&location).unwrap();
    assert_eq!(reader.nodes().unwrap(), [node("B", 3), node("a", 2), node("b", 4)]);
    assert_eq!(reader.acts(u64::MAX, 2).unwrap(), [(3, act("B")), (4, act("b"))]);
    assert_eq!(reader.act_with(b"key").unwrap(), Some(act("a")));
    assert!(reader.policy().unwrap() == "b" && reader.paused().unwrap());
}
