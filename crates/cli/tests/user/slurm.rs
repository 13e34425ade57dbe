//! What Slurm's commands do beyond what a recording of Slurm can show: restarts, several nodes, and
//! `apportion submit`.

use std::process::Command;

use crate::site::{Ran, Site, UNTIL_GO, eventually, run};

fn slurm(site: &Site, script: &str) -> Ran {
    run(&mut with_slurm(site, script))
}

fn with_slurm(site: &Site, script: &str) -> Command {
    if !site.work.join("bin").exists() {
        site.run("slurm install bin").ok();
    }
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("PATH=$PWD/bin:$PATH; {script}")]);
    shell.current_dir(&site.work).env("APPORTION_DIR", &site.state);
    shell
}

fn sbatch(site: &Site, options: &str, script: &str) -> u64 {
    slurm(site, &format!("sbatch --parsable {options} --wrap '{script}'")).id()
}

#[test]
fn every_kind_of_dependency_lasts_through_a_restart() {
    let mut site = Site::up("--cpus 4", "");
    let fails = sbatch(&site, "-J same", &format!("{UNTIL_GO}; exit 1"));
    let array = sbatch(&site, "-a 1-2", &format!("{UNTIL_GO}; [ $SLURM_ARRAY_TASK_ID = 1 ]"));
    let held = sbatch(&site, "-H", "true");
    let cases = [
        (format!("-d afterok:{fails}"), "cancelled"),
        (format!("-d afterany:{fails}"), "succeeded"),
        (format!("-d afternotok:{fails}"), "succeeded"),
        (format!("-d afterok:{fails}?afternotok:{fails}"), "succeeded"),
        (format!("-d after:{held}"), "succeeded"),
        ("-d singleton -J same".to_owned(), "succeeded"),
    ];
    let jobs = cases.map(|(options, state)| (sbatch(&site, &options, "true"), state));
    let pairs = sbatch(&site, &format!("-a 1-2 -d aftercorr:{array}"), "true");
    let later = sbatch(&site, "--begin now+1hour", "true");
    site.crash_and_restart("up");
    site.await_server();
    site.run("run -- true").ok();
    for job in jobs.iter().map(|it| it.0).chain([pairs + 1, pairs + 2]) {
        assert_eq!(site.job(job)["state"], "pending");
    }
    site.write("go", "");
    site.run(&format!("release {held}")).ok();
    for (job, state) in jobs.into_iter().chain([(pairs + 1, "succeeded"), (pairs + 2, "cancelled")])
    {
        assert_eq!(site.ended(job)["state"], state, "job {job}");
    }
    assert_eq!(slurm(&site, &format!("squeue -hj {later} -o %r")).ok(), "BeginTime\n");
}

#[test]
fn a_job_that_is_requeued_runs_again_under_its_id() {
    let site = Site::up("--cpus 1", "");
    let script = format!("echo $SLURM_JOB_ID ${{SLURM_RESTART_COUNT:-0}} >> runs; {UNTIL_GO}");
    let job = sbatch(&site, "", &script);
    site.await_line("runs");
    site.run(&format!("requeue {job}")).ok();
    eventually("it ran again", || site.read("runs") == format!("{job} 0\n{job} 1\n"));
}

#[test]
fn submit_reads_directives_beneath_its_own_options() {
    let site = Site::up("--cpus 4 --memory 4GiB", "");
    let script = "#!/bin/sh\n#SBATCH -J named -c 2\n\n#SBATCH --mem=1G --time=5\necho $SLURM_JOB_NAME\n#SBATCH -c 4\n";
    site.write("job.sh", script);
    let id = site.run("submit --memory 2GiB job.sh").id();
    let job = site.ended(id);
    assert_eq!((&job["cpus"], &job["memory"]), (&2.into(), &(2_u64 << 30).into()));
    assert_eq!(job["time_limit_s"], 300);
    assert_eq!(site.read(format!("apportion-{id}.out")), "named\n");
    assert!(site.run("submit --hold -- ./job.sh").stderr.contains("#SBATCH lines are not read"));
    site.write("job.sh", "#!/bin/sh\n\n#SBATCH --time=soon\ntrue\n");
    site.run("submit job.sh").refused("job.sh, line 3");
}

#[test]
fn an_option_that_is_not_honoured_is_warned_of_or_refused() {
    let site = Site::up("--cpus 1", "");
    let warned = slurm(&site, "sbatch -H --tmp 10 --wrap true");
    assert!(warned.code == 0 && warned.stderr.contains("--tmp"), "{warned:?}");
    slurm(&site, "sbatch --reservation mine --wrap true").refused("--reservation");
    assert_eq!(site.jobs("").len(), 1);
    let step = |options| slurm(&site, &format!("salloc -Q --mem 100 srun {options} true"));
    assert_eq!(step("--mem 100M -A root").stderr, "");
    assert!(
        step("--mem 10").stderr.contains("--mem") && step("-p no").stderr.contains("--partition")
    );
    step("--mem 1G").refused("Memory required by task is not available");
}

#[test]
fn srun_has_tasks_on_each_node_that_all_get_its_input_and_signals() {
    let mut site = Site::server("");
    site.apply("reclaim.max_protected = '100% of cluster'");
    ["one", "two", "three"].into_iter().for_each(|node| site.join(node, "--cpus 2"));
    let line = "echo in | srun -n4 -x three -l sh -c 'echo $SLURMD_NODENAME $(cat)' | sort";
    assert_eq!(slurm(&site, line).ok(), "0: one in\n1: one in\n2: two in\n3: two in\n");
    assert_eq!(slurm(&site, "srun -w three printenv SLURMD_NODENAME").ok(), "three\n");

    let task = format!("trap \"echo heard; exit\" USR1; echo > ready$SLURM_PROCID; {UNTIL_GO}");
    let mut srun = with_slurm(&site, &format!("exec srun -N2 sh -c '{task}' > said"));
    let mut srun = srun.spawn().unwrap();
    ["ready0", "ready1"].into_iter().for_each(|it| drop(site.await_line(it)));
    crate::site::signal(srun.id(), nix::sys::signal::Signal::SIGUSR1);
    eventually("both tasks heard", || site.read("said") == "heard\nheard\n");
    srun.wait().unwrap();
}

#[test]
fn steps_take_turns_at_their_jobs_cpus() {
    let site = Site::up("--cpus 2", "");
    let task =
        "mkdir lock1 || mkdir lock2 || echo > crowded; sleep 0.3; rmdir lock2 || rmdir lock1";
    site.write("task", format!("{task}; echo >> ran"));
    slurm(&site, "sbatch -W -n2 --wrap 'for i in 1 2 3 4 5; do srun -n1 sh task & done; wait'")
        .ok();
    assert_eq!((site.read("ran").len(), site.read("crowded").len()), (5, 0));
}

#[test]
fn directives_are_read_whatever_ends_their_lines() {
    let site = Site::up("--cpus 1", "");
    for end in ["\n", "\r\n", "\r"] {
        site.write("job.sh", ["#!/bin/sh", "#SBATCH -o said", "echo $SLURM_JOB_ID", ""].join(end));
        let job = slurm(&site, "sbatch -W --parsable job.sh").ok();
        assert_eq!(site.read("said"), job);
    }
}

#[test]
fn a_signed_time_limit_changes_the_present_one() {
    let site = Site::up("--cpus 1", "");
    let job = sbatch(&site, "-H -t 60", "true");
    for (change, limit) in [("+30", "1:30:00\n"), ("-1:00:00", "30:00\n")] {
        let line = format!("scontrol update jobid={job} timelimit={change}; squeue -ho %l");
        assert_eq!(slurm(&site, &line).ok(), limit);
    }
    slurm(&site, &format!("scontrol update jobid={job} timelimit=-30")).refused("Invalid");
}

#[test]
fn tasks_per_node_is_a_maximum_beside_a_number_of_tasks() {
    let mut site = Site::server("");
    ["one", "two"].into_iter().for_each(|node| site.join(node, "--cpus 4"));
    for start in ["srun -N2 -n2 --ntasks-per-node=2", "salloc -N2 -n2 --ntasks-per-node=4 srun"] {
        let line = format!("{start} printenv SLURMD_NODENAME | sort");
        assert_eq!(slurm(&site, &line).ok(), "one\ntwo\n");
    }
    slurm(&site, "srun -N1 -n4 --ntasks-per-node=2 true").refused("no room for 4 tasks");
}

#[test]
fn whatever_is_wrong_with_a_directive_its_line_is_named() {
    let site = Site::up("--cpus 1", "[queue.lab]");
    for option in ["-w no", "-A no", "-p no", "-d afterok:999", "-t no", "-a no", "--no"] {
        site.write("job.sh", format!("#!/bin/sh\n#SBATCH {option}\ntrue\n"));
        slurm(&site, "sbatch job.sh").refused("job.sh, line 2: ");
    }
}

#[test]
fn waiting_tasks_are_listed_in_runs_however_many_there_are() {
    let site = Site::up("--cpus 1", "");
    let array = sbatch(&site, "-a 1-1000000", UNTIL_GO);
    let odd = sbatch(&site, "-H -a 1-3001:2,4000-9000", "true");
    site.await_state(array + 1, "running");
    site.run(&format!("hold {} {}", array + 1999, array + 2000)).ok();
    site.run(&format!("cancel {}", array + 5000)).ok();
    let singles: Vec<_> = (1..=3001).step_by(2).map(|it| it.to_string()).collect();
    let expected = [
        format!("{array}_[2-1998] Resources"),
        format!("{array}_[1999-2000] JobHeldUser"),
        format!("{array}_[2001-4999,5001-1000000] Resources"),
        format!("{odd}_[{},4000-9000] JobHeldUser", singles.join(",")),
        format!("{array}_1 None"),
    ];
    assert_eq!(slurm(&site, "squeue -ho '%i %r'").ok(), expected.join("\n") + "\n");
    assert_eq!(slurm(&site, &format!("squeue -hrj {odd} -o %K")).ok().lines().count(), 1501 + 5001);
    slurm(&site, "scancel --me").ok();
    assert_eq!(site.ended(array)["tasks"]["cancelled"], 1_000_000);
    assert_eq!(site.ended(odd)["tasks"]["cancelled"], 1501 + 5001);
}

#[test]
fn a_run_of_tasks_ends_where_their_reason_does_and_no_task_is_listed_twice() {
    let site = Site::up("--cpus 1", "");
    let first = sbatch(&site, "-H -a 0-5", "true");
    let throttled = sbatch(&site, "-H -a 1-900%2", "true");
    let follower = sbatch(&site, &format!("-H -a 0-5 -d aftercorr:{first}"), "true");
    site.run(&format!("release {} {}", first + 3, first + 4)).ok();
    site.run(&format!("wait {} {}", first + 3, first + 4)).ok();
    site.await_state(sbatch(&site, "", UNTIL_GO), "running");
    site.run(&format!("release {throttled} {follower}")).ok();
    let listed = |jobs: String| slurm(&site, &format!("squeue -hj {jobs} -o '%K %r'")).ok();
    assert_eq!(listed(throttled.to_string()), "1-2%2 Resources\n3-900%2 JobArrayTaskLimit\n");
    assert_eq!(listed(follower.to_string()), "0-1 Dependency\n2-3 Resources\n4-5 Dependency\n");
    for task in [first + 1, first + 2] {
        assert_eq!(listed(format!("{task},{first}")), "0-1,4-5 JobHeldUser\n");
    }
}

#[test]
fn scancel_takes_a_chain_from_its_end_however_many_jobs_are_between() {
    let site = Site::up("--cpus 1", "");
    let first = site.submit("--hold", "true");
    let between = site.submit("--hold --array 1-10000", "true");
    let last = site.submit(&format!("--array 1-1 --after {first}"), "true");
    slurm(&site, &format!("scancel {first} '{between}_[1-10000]' {last}_1")).ok();
    assert_eq!(site.reason(last + 1), site.reason(first));
}

#[test]
fn an_empty_filter_or_a_variable_does_not_widen_scancel() {
    let site = Site::up("--cpus 1", "");
    let (running, held) = (sbatch(&site, "", UNTIL_GO), sbatch(&site, "-H", "true"));
    site.await_state(running, "running");
    slurm(&site, "scancel --me --name \"$UNSET\"").refused("--name is empty");
    slurm(&site, "SCANCEL_STATE=PENDING scancel --me").ok();
    assert!(site.job(held)["state"] == "cancelled" && site.job(running)["reason"].is_null());
    assert_eq!(slurm(&site, "SBATCH_WAIT=0 sbatch -QH --wrap true").code, 0);
    site.write("go", "");
    assert_eq!(slurm(&site, "SBATCH_WAIT=1 sbatch -Q --wrap 'exit 3'").code, 3);
}

#[test]
fn a_job_gets_what_slurms_manual_says() {
    let site = Site::up("--cpus 4 --memory 8GiB --gpus 2", "");
    let whole = site.job(sbatch(&site, "-H --exclusive --mem-per-cpu 1G", "true"));
    assert!(whole["cpus"] == 4 && whole["memory"] == 4_u64 << 30 && whole["gpus"] == 2, "{whole}");
    let printed = |options, script| {
        slurm(&site, &format!("sbatch -QW -o out {options} --wrap '{script}' && cat out")).ok()
    };
    assert_eq!(printed("--export \"ALL,L='a,b',SLURM_X=1\"", "echo $L $SLURM_X"), "'a,b' 1\n");
    assert_eq!(printed("-n2", "srun -En1 printenv SLURM_NTASKS"), "2\n");
    slurm(&site, "sbatch --export \"A=it's,B=1\" --wrap true").refused("not closed");
    site.write("job.sh", "#!/bin/sh\n#SBATCH --mem-per-cpu=1G\n  #SBATCH --hold\n#PBS -l ncpus=2\necho $SLURM_MEM_PER_NODE$SLURM_MEM_PER_CPU");
    let ran = slurm(&site, "sbatch -QW -o out -e none --mem 2G job.sh && cat out");
    assert!(ran.stderr.contains("line 3: as in Slurm, an indented") && ran.stderr.contains("#PBS"));
    assert!(ran.ok() == "2048\n" && !site.work.join("none").exists());

    let later = sbatch(&site, &format!("--begin now+1hour -d afterok:{}", whole["id"]), "true");
    let line = format!(
        "scontrol update job={later} dependency= && SQUEUE_FORMAT2=name squeue -hj {later} -o %r"
    );
    assert_eq!(slurm(&site, &line).ok(), "BeginTime\n");
    assert_eq!(slurm(&site, "sacct -nXP -S now-1hour -s R -o state | uniq").ok(), "COMPLETED\n");
}

#[test]
fn a_listing_of_many_pages_has_each_job_once_and_in_order() {
    let site = Site::up("--cpus 1", "");
    let hold = |options| sbatch(&site, &format!("-H {options}"), "true");
    let (first, array, middle) = (hold("-J b"), hold("-J c -a 1-1300"), hold("-J a"));
    let (sparse, last) = (hold("-J b -a 1-1400:2"), hold("-J b"));
    let listed = |options: &str| slurm(&site, &format!("squeue -h {options}")).ok();
    let tasks = |array: u64, count| array + 1..=array + count;
    let ids = [first].into_iter().chain(tasks(array, 1300)).chain([middle]);
    let mut ids: Vec<_> = ids.chain(tasks(sparse, 700)).chain([last]).collect();
    let lines = |ids: &[u64]| ids.iter().map(|it| format!("{it}\n")).collect::<String>();
    assert_eq!(listed("-r -o %A"), lines(&ids));
    ids.reverse();
    assert_eq!(listed("-r -o %A -S -i"), lines(&ids));
    assert_eq!(listed("-o %F"), lines(&[first, array, middle, sparse, last]));
    assert_eq!(listed("-o %F -S j"), lines(&[middle, first, sparse, last, array]));
}

#[test]
fn the_default_partition_follows_the_nodes_labels() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1 --label fast --label rack=1");
    let told = |site: &Site| {
        let print = "printenv SLURM_JOB_PARTITION SLURM_JOB_USER";
        let by_batch =
            slurm(site, &format!("sbatch -QW -o told --wrap '{print}' && cat told")).ok();
        assert_eq!(slurm(site, &format!("salloc -Q {print}")).ok(), by_batch);
        by_batch
    };
    let user = slurm(&site, "id -un").ok();
    assert_eq!(told(&site), format!("fast\n{user}"));
    site.join("two", "--cpus 1");
    assert_eq!(told(&site), format!("all\n{user}"));
    site.join("three", "--cpus 2 --label wide");
    let either = "-Q -c 2 -p fast,wide";
    let print = "printenv SLURM_JOB_PARTITION";
    let both =
        format!("sbatch {either} -W -o told --wrap '{print}'; cat told; salloc {either} {print}");
    assert_eq!(slurm(&site, &both).ok(), "wide\nwide\n");
    let moved = "id=$(sbatch --parsable -H -o told --wrap 'printenv SLURM_JOB_PARTITION SLURM_JOB_ACCOUNT'); \
                 scontrol update jobid=$id partition=fast && scontrol release $id && echo $id";
    site.await_state(slurm(&site, moved).id(), "succeeded");
    assert_eq!(site.read("told"), "fast\nroot\n");
    site.run("node remove two three").ok();
    assert_eq!(told(&site), format!("fast\n{user}"));
}

#[test]
fn a_step_does_not_empty_its_jobs_log() {
    let site = Site::up("--cpus 1", "");
    let script = "echo first; until [ -s log ]; do sleep 0.1; done; srun -o log echo second";
    site.await_state(sbatch(&site, "-o log -e log", script), "succeeded");
    assert_eq!(site.read("log"), "first\nsecond\n");
}

#[test]
fn a_user_is_listed_only_under_accounts_that_their_jobs_can_reach() {
    let queues = "[queue.open]\n[queue.pen]\n[user.bob]\n[user.jane]\n";
    let rule = "[[placement]]\nwho = ['bob']\nqueue = 'pen'\noverride = true";
    let site = Site::up("--cpus 1", &format!("{queues}{rule}"));
    let listed = slurm(&site, "sacctmgr -nP show assoc format=account,user").ok();
    let of = |user| listed.lines().filter_map(|it| it.strip_suffix(user)).collect::<Vec<_>>();
    assert_eq!([of("|bob"), of("|jane")], [vec!["pen"], vec!["root", "open", "pen"]]);
}

#[test]
fn options_that_size_or_place_a_job_are_honoured_or_spoken_of() {
    let mut site = Site::server("");
    ["one", "two"].into_iter().for_each(|node| site.join(node, "--cpus 2 --memory 1GiB"));
    let printed = |options: &str, script: &str| {
        let ran =
            slurm(&site, &format!("sbatch -QW -o log {options} --wrap '{script}' && cat log"));
        (ran.stderr.clone(), ran.ok())
    };
    assert_eq!(printed("-O -N1 -n3", "srun echo hi"), (String::new(), "hi\n".repeat(3)));
    assert_eq!(printed("--mincpus 2", "printenv SLURM_CPUS_ON_NODE").1, "2\n");
    let (said, memory) = printed("--mem-per-gpu 1M", "echo ${SLURM_MEM_PER_NODE-none}");
    assert!(said.contains("the job has no GPUs") && memory == "none\n", "{said}{memory}");
    assert!(printed("-N2 -n1", "true").0.contains("setting nnodes to 1"));
    let each = "for it in 1 0; do srun -r$it -N1 -n1 printenv APPORTION_NODE_RANK; done";
    assert_eq!(printed("-N2", each).1, "1\n0\n");
    let alone = slurm(&site, "srun -r1 echo hi");
    assert!(alone.stderr.contains("is ignored") && alone.ok() == "hi\n");
    slurm(&site, "sbatch -x ghost --wrap true").refused("there is no node ghost");

    site.write("job.sh", "#!/bin/sh\n#SBATCH -A nonesuch\n");
    site.run("submit job.sh").refused("job.sh, line 2: there is no queue `nonesuch`");
    site.apply("[queue.lab]");
    assert_eq!(site.job(site.run("submit --queue lab job.sh").id())["queue"], "lab");

    let listed = slurm(&site, "sacct -nPX -j 1 -o ReqNodes,AveRSS,State");
    assert!(listed.stderr.contains("AveRSS is not supported") && listed.ok() == "1||COMPLETED\n");
}
