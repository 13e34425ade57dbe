//! Searches, events, totals and forgetting.

use apportion_store::records::{Cancellation, Command, Ending, Event, Happening, Job, Token};
use apportion_store::{Account, Search, Stage, Store};

use crate::samples::{act, add, cancellation, job, run, secrets};
use crate::site::Site;

on_each_database!(
    a_search_crosses_stretches_and_hides_others_programs,
    events_follow_any_number_or_report_a_gap,
    totals_are_written_with_their_batch_or_not_at_all,
    forgetting_leaves_nothing_and_reuses_no_id,
    a_token_is_kept_until_it_is_removed,
);

fn found(store: &Store, search: &Search) -> Vec<u64> {
    let (mut ids, mut from) = (Vec::new(), Some(if search.newest_first { u64::MAX } else { 0 }));
    while let Some(start) = from {
        let add = |found: apportion_store::records::Submission| {
            ids.push(found.id);
            Ok(())
        };
        from = store.search(search, start, 2, add).unwrap();
    }
    ids
}

fn a_search_crosses_stretches_and_hides_others_programs(site: &Site) {
    let (_, mut store) = site.store();
    let [a, b, c, d] =
        [(1, 0), (2, 50_000), (3, 0), (4, 30_000)].map(|(key, tasks)| add(&mut store, key, tasks));
    let named = Job { name: Some("Été_1!".to_owned()), queue: "lab/wet".to_owned(), ..job(0) };
    let e = store.add(8, b"named", named, &Command::default(), &secrets(b"")).unwrap().id;
    run(&mut store, c, c, Ending::Exited(1));
    let plain = Search::default;
    for (mut search, mut expected) in [
        (plain(), vec![a, b, c, d, e]),
        (Search { stages: vec![Stage::Pending], user: Some("bob"), ..plain() }, vec![a, b, d, e]),
        (Search { stages: vec![Stage::Failed, Stage::Running], ..plain() }, vec![c]),
        (Search { words: vec!["TRAIN"], only_programs_of: Some(7), ..plain() }, vec![a, b, c, d]),
        (Search { words: vec!["train"], only_programs_of: Some(8), ..plain() }, vec![]),
        (Search { words: vec!["éTÉ_1!", "bob"], queue: Some("lab"), ..plain() }, vec![e]),
        (Search { queue: Some("la"), ..plain() }, vec![]),
    ] {
        assert_eq!(found(&store, &search), expected, "{search:?}");
        search.newest_first = true;
        expected.reverse();
        assert_eq!(found(&store, &search), expected, "{search:?}");
    }
}

fn events_follow_any_number_or_report_a_gap(site: &Site) {
    let (_, mut store) = site.store();
    let events: Vec<_> =
        (1..=450).map(|at| Event(at, Happening::Act(String::new(), String::new()))).collect();
    [&events[..3], &events[3..]].into_iter().for_each(|it| store.add_events(it).unwrap());
    for seen in [0, 1, 3, 203, 449, 450] {
        assert_eq!(store.events_after(seen as u64).unwrap().unwrap(), events[seen..]);
    }
    assert_eq!([451, u64::MAX].map(|it| store.events_after(it).unwrap()), [None, None]);
    assert!(store.has_clutter(100, 9).unwrap());
    store.clear_away(100, 9).unwrap();
    assert!(!store.has_clutter(100, 9).unwrap());
    assert_eq!(
        [202, 203].map(|it| store.events_after(it).unwrap().map(|it| it.len())),
        [None, Some(247)]
    );
}

fn totals_are_written_with_their_batch_or_not_at_all(site: &Site) {
    let (_, mut store) = site.store();
    for (started, is_kept) in [(1, true), (10, false), (100, true)] {
        (0..2).for_each(|_| {
            store.add_to_totals(5, &Account::default(), |it| it.started += started).unwrap()
        });
        if is_kept { assert!(store.commit().unwrap()) } else { store.rollback() }
    }
    let mut read = Vec::new();
    store.totals(0..=9, |day, _, totals| read.push((day, totals.started))).unwrap();
    assert_eq!(read, [(5, 202)]);
}

fn forgetting_leaves_nothing_and_reuses_no_id(site: &Site) {
    let (_, mut store) = site.store();
    let [single, waiting, array] =
        [(1, 0), (2, 0), (3, 5000)].map(|(key, tasks)| add(&mut store, key, tasks));
    run(&mut store, single, single, Ending::Exited(0));
    run(&mut store, waiting, waiting, Ending::Evicted);
    run(&mut store, array, array + 5000, Ending::Exited(0));
    store
        .cancel(array, array + 1..=array + 4999, &Cancellation { at: 1, ..cancellation() })
        .unwrap();
    ["old", "new"].into_iter().for_each(|it| store.add_act(None, &act(it)).unwrap());
    assert_eq!(store.count_ended().unwrap(), 5001);
    // The array ended first, and stays while any of it is among the latest.
    assert_eq!([0, 1, 2, 5001].map(|it| store.end_of_latest(it).unwrap()), [u64::MAX, 2, 1, 1]);
    store.forget(&store.ended_before(u64::MAX, 0, 9).unwrap()).unwrap();
    while store.has_clutter(9, 1).unwrap() {
        store.clear_away(9, 1).unwrap();
    }
    let course = store.course(0..=u64::MAX).unwrap();
    assert_eq!(
        (Vec::from_iter(course.attempts.into_keys()), course.cancellations),
        (vec![waiting], vec![])
    );
    assert_eq!(store.acts(u64::MAX, 9).unwrap(), [(2, act("new"))]);
    assert_eq!(found(&store, &Search::default()), [waiting]);
    assert_eq!(store.as_next(0, job(0)).unwrap().id, array + 5001);
}

fn a_token_is_kept_until_it_is_removed(site: &Site) {
    let (_, mut store) = site.store();
    let [first, second] = ["a", "b"].map(|id| Token { id: id.to_owned(), ..Token::default() });
    [&first, &second, &second].into_iter().for_each(|it| store.add_token(it).unwrap());
    store.remove_token("a").unwrap();
    assert_eq!(store.tokens().unwrap(), [second]);
}
