//! Logs of each kind, as they are written and as people save them.

use std::io::Write;

use apportion_engine::{OrderBy, Policy};
use apportion_sim::{Log, Scenario, Source, read_nodes};
use flate2::Compression;
use flate2::write::GzEncoder;

/// A job's user, CPUs, and seconds of submission, start and end.
type Row = (String, f64, [u64; 3]);

fn stage(log: impl AsRef<[u8]>, columns: &str, nodes: Option<&str>) -> Result<Scenario, String> {
    let columns: Vec<_> = columns.split_terminator(',').map(str::to_owned).collect();
    let stage = || {
        let nodes =
            nodes.map(|it| read_nodes(Source::open("nodes", it.as_bytes())?)).transpose()?;
        Log::read(Source::open("log", log.as_ref())?, &columns)?.into_scenario(nodes)
    };
    stage().map_err(|error| error.to_string())
}

fn replay(scenario: &Scenario) -> (Vec<Row>, Vec<String>) {
    let fifo = Policy { order: OrderBy::FIFO, ..Policy::default() };
    let report = apportion_sim::run(scenario, &fifo, |_| {}).unwrap();
    let rows = report.jobs().map(|job| {
        let times = [job.record.submit, job.record.start, job.record.end];
        (job.user.to_owned(), job.cpus, times.map(|it| it.unwrap().millis() / 1000))
    });
    (rows.collect(), report.warnings.clone())
}

fn rows(expected: &[(&str, f64, [u64; 3])]) -> Vec<Row> {
    expected.iter().map(|&(user, cpus, times)| (user.to_owned(), cpus, times)).collect()
}

fn packed(text: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(text).unwrap();
    packer.finish().unwrap()
}

const SWF: &str = "; MaxProcs: 4
2 1010 -1 500  3 -1 -1  4 200 -1 1 2 1 -1 -1 -1 -1 -1
1 1000 -1 100  2 -1 -1 -1 100 -1 1 1 1 -1 -1 -1 -1 -1
3 1020 -1  50  1 -1 -1  1  60 -1 1 1 1 -1 -1 -1 -1 -1
4 1021 -1   0  1 -1 -1  1  60 -1 5 1 1 -1 -1 -1 -1 -1
5 1022 -1  50 -1 -1 -1 -1  60 -1 1 1 1 -1 -1 -1 -1 -1
6 1023 -1  50  9 -1 -1  9  60 -1 1 1 1 -1 -1 -1 -1 -1
7 1024 -1  10  1 -1 -1  1 900 -1 1 3 1 -1 -1 -1 -1 -1
7 1024 -1   5  1 -1 -1  1 900 -1 2 3 1 -1 -1 -1 -1 -1
";

#[test]
fn a_standard_log_is_sorted_sized_cut_off_and_backfilled() {
    let (schedule, warnings) = replay(&stage(SWF, "", None).unwrap());
    let expected = [
        ("user1", 2.0, [0, 0, 100]),
        ("user2", 4.0, [10, 100, 300]),
        ("user1", 1.0, [20, 20, 70]),
        ("user3", 1.0, [24, 300, 310]),
    ];
    assert_eq!(schedule, rows(&expected));
    assert_eq!(
        warnings[..3],
        [
            "skipped 1 of the log's jobs: it has no processors (the first is on line 6)",
            "skipped 1 of the log's jobs: it has no run time (the first is on line 5)",
            "cut 1 of the log's jobs off at their time limits",
        ]
    );
    assert!(
        warnings[3].starts_with("skipped 1 of the log's jobs") && warnings[3].contains("9 CPUs")
    );
    assert_eq!(replay(&stage(packed(SWF.as_bytes()), "", None).unwrap()).0, schedule);
}

#[test]
fn accounting_output_gives_jobs_and_not_steps_whatever_their_names() {
    let sacct = "JobID|JobName|User|Submit|Start|End|Elapsed|Timelimit|ReqCPUS|AllocCPUS|ReqMem|NNodes
1|a|\"b|bob|2030-01-01T00:00:00|2030-01-01T00:00:00|2030-01-02T00:00:10|1-00:00:10|UNLIMITED|0|8|3Gc|2
1.batch|batch||2030-01-01T00:00:00|2030-01-01T00:00:00|2030-01-02T00:00:10|1-00:00:10||4|4||1
2|x|jane|2030-01-01T00:01:00|2030-01-01T00:01:00|2030-01-01T00:03:00|02:00|00:05:00|1|2|8G|1
3|y|jane|2030-01-01T00:02:00|None|2030-01-01T00:03:00|00:00:00|00:05:00|1|0|1G|1
4|z|jane|2030-01-01T00:02:00|2030-01-01T00:03:00|Unknown|00:00:07|00:05:00|1|1|1G|1
";
    let (schedule, warnings) = replay(&stage(sacct, "", None).unwrap());
    assert_eq!(schedule, rows(&[("bob", 8.0, [0, 0, 86_410]), ("jane", 1.0, [60, 60, 180])]));
    assert!(warnings[0].contains("not ended") && warnings[1].contains("never started"));
    assert!(warnings[2].starts_with("the cluster is taken to be 9 CPUs"), "{warnings:?}");

    // Bob leaves CPUs on both nodes, but only 4GiB on each.
    let sinfo =
        "NODELIST|CPUS|MEMORY|GRES\na|6|16384|(null)\nb|6|16384|gpu:t4:1(S:0,1)\na|6|16384|(null)";
    assert_eq!(replay(&stage(sacct, "", Some(sinfo)).unwrap()).0[1].2, [60, 86_410, 86_530]);
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = "user,submit,runtime,cpus\nbob,0,90,2\njane,30,3600,3\n";
    let wide = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms: [(Vec<u8>, &str); 8] = [
        (clean.into(), ""),
        (wide, ""),
        (clean.replace(',', ";").replace('\n', "\r\n;;;\r\n").into(), ""),
        (clean.replace(',', "\t").replace('\n', "\r").into(), ""),
        (format!("Jobs, January\n\n{clean}{}", "user,submit,runtime,cpus\n").into(), ""),
        ("CPUs, Run Time ,User,Submitted\n2,1m30s,\"bob\",2030-01-01 08:00\n3,1:00:00,jane,2030-01-01T09:00:30+01:00".into(), ""),
        ("bob|x|0|90|2\njane|y|30|3600|3".into(), "user,,submit,runtime,cpus"),
        ("who,at,from,to,m\nbob,0,5,95,2000\njane,30,95,3695,3000".into(), "user,submit,start,end,millicpus"),
    ];
    for (text, columns) in forms {
        let scenario = stage(&text, columns, Some("count,cpus\n1,4"));
        let expected = rows(&[("bob", 2.0, [0, 0, 90]), ("jane", 3.0, [30, 90, 3690])]);
        assert_eq!(replay(&scenario.unwrap()).0, expected, "{}", String::from_utf8_lossy(&text));
    }
}

#[test]
fn a_job_that_no_node_holds_is_spread_over_as_few_as_will() {
    let log = "user,submit,runtime,cpus\nbob,0,10,7\nbob,0,10,4\njane,0,10,1";
    let (schedule, _) = replay(&stage(log, "", Some("name,count,cpus\nrack,3,4")).unwrap());
    let expected = [("bob", 8.0, [0, 0, 10]), ("bob", 4.0, [0, 0, 10]), ("jane", 1.0, [0, 10, 20])];
    assert_eq!(schedule, rows(&expected));
}

#[test]
fn a_job_is_spread_further_for_its_memory_or_for_want_of_large_nodes() {
    let nodes = "name,count,cpus,memory\nthin,4,32,16GiB\nfat,1,128,16GiB\nTotal,5,256,80GiB";
    let log = "user,submit,runtime,ncpus,memory,notes\nbob,0,10,160,\n#jane,0,10,4,64GiB,x";
    let (schedule, warnings) = replay(&stage(log, "", Some(nodes)).unwrap());
    assert_eq!(schedule, rows(&[("bob", 160.0, [0, 0, 10]), ("#jane", 4.0, [0, 10, 20])]));
    assert_eq!(warnings, ["ignored these columns: notes"]);
}

#[test]
fn bars_in_several_columns_are_placed_by_the_times_between_them_or_not_at_all() {
    let read = |header: &str, row: &str| {
        let scenario = stage(format!("{header}\n{row}"), "", Some("count,cpus\n1,4"))?;
        Ok::<_, String>(replay(&scenario).0)
    };
    let placed = read(
        "JobName|User|Submit|Constraints|NCPUS|Elapsed",
        "a|b|bob|2030-01-01T00:00:00|intel|amd|2|01:00",
    );
    assert_eq!(placed, Ok(rows(&[("bob", 2.0, [0, 0, 60])])));
    let lost = read(
        "JobName|User|Constraints|Submit|NCPUS|Elapsed",
        "a|bob|intel|amd|2030-01-01T00:00:00|2|01:00",
    );
    assert!(lost.unwrap_err().contains("makes its row ambiguous"));
}

#[test]
fn a_pool_that_is_inferred_holds_what_really_ran_together() {
    let sacct = "User|Submit|Start|Elapsed|AllocTRES
bob|0|0|00:10|cpu=2,gres/gpu:a100=2
jane|20|20|00:10|cpu=1
jane|20|20|00:10|cpu=1
jane|20|20|00:10|cpu=1";
    let (schedule, warnings) = replay(&stage(sacct, "", None).unwrap());
    assert!(schedule.iter().all(|(_, _, [submit, start, _])| submit == start), "{schedule:?}");
    assert!(warnings[0].contains("5 CPUs, 2 GPUs"), "{warnings:?}");
}

#[test]
fn each_fault_is_named_with_its_line() {
    let header = "user,submit,runtime,cpus";
    let long = format!("{header}\n{}", "x".repeat(2 << 20));
    let faults: [(Vec<u8>, &str); 12] = [
        ("user;submit;runtime;cpus\nbob;0;3.600;1".into(), "\"3.600\" is ambiguous"),
        (format!("{header}\nbob,47543.5,1,1").into(), "could be dates or seconds"),
        (
            format!("title\n{header}\nbob,01/02/2030,1,1").into(),
            "line 3: in `submit`, \"01/02/2030\" is not a time",
        ),
        (format!("{header}\nbob,0,1:30,1").into(), "line 2: in `runtime`, \"1:30\" is ambiguous"),
        (
            format!("{header}\nbob,0,1,1,5").into(),
            "line 2: it has 5 fields, but the header names 4",
        ),
        (format!("{header},CPUs\nbob,0,1,1,2").into(), "two columns are named \"cpus\""),
        (format!("{header}\nbob,0,1,1").into(), "does not show how large its cluster was"),
        (format!("{header}\na/b,0,1,1").into(), "has a character that is not allowed"),
        ("user,submit,cpus\nbob,0,1".into(), "no column is named `runtime`"),
        (format!("{SWF}8 1030 -1").into(), "line 10: it has 3 of the 18 fields"),
        (packed(SWF.as_bytes())[..60].into(), "log: "),
        (packed(long.as_bytes()), "a line is longer than 1MiB"),
    ];
    for (text, cause) in faults {
        let error = stage(text, "", None).unwrap_err();
        assert!(error.contains(cause), "{error} lacks {cause}");
    }
}

#[test]
fn no_damage_to_a_log_makes_the_replay_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let table =
        "user,submit,runtime,cpus,memory,nodes,start,time_limit\nbob,0,90,2,1G,1,0,1:00:00\n";
    let pieces = ["9", "e300", "9999999999", "-", ",", "\n", " ", "\"", ".", "é"];
    for text in [SWF, table].repeat(500) {
        let mut text = text.to_owned();
        text.insert_str(random.usize(..text.len()), random.choice(pieces).unwrap());
        if let Ok(scenario) = stage(&text, "", None) {
            let report = apportion_sim::run(&scenario, &scenario.policy, |_| {}).unwrap();
            assert_eq!(report.summary.waiting, 0, "{text}");
        }
    }
}
