#!/usr/bin/env bash
# One round on HTCondor, with its timers at their shortest. It needs namespaces of its own.
# Usage: run_htcondor.sh SLOTS TASKS ROOT, where ROOT is a Debian system that has the package.
set -euo pipefail
slots=$1 tasks=$2 root=${3:-}

if [[ -n $root ]]; then
    mount -t proc proc "$root/proc"
    mount --rbind /dev "$root/dev"
    mount -t tmpfs tmpfs "$root/run"
    rm -rf "$root/bench"
    install -D "$0" "$root/bench/round"
    echo "127.0.0.1 localhost $(uname -n)" >"$root/etc/hosts"
    exec chroot "$root" /bench/round "$slots" "$tasks"
fi

cd /bench
install -d -o condor -g condor log spool execute /run/condor /run/lock/condor
install -d -o nobody work
cat >/etc/condor/config.d/99-bench <<SETTINGS
use role : Personal
LOG = /bench/log
SPOOL = /bench/spool
EXECUTE = /bench/execute
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
ENABLE_IPV6 = false
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
NUM_CPUS = $slots
MEMORY = $((slots * 1024))
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
RunBenchmarks = false
# It would otherwise change this machine's settings, and make cgroups at the top.
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
STARTD_DETECT_GPUS =
FILETRANSFER_PLUGINS =
SETTINGS
condor_master -f >master.out 2>&1 &
for _ in $(seq 120); do
    [[ -n $(condor_status -af Name 2>/dev/null) && -n $(condor_status -schedd -af Name 2>/dev/null) ]] && break
    sleep 0.5
done

# Its arguments are lines of a submit file.
submit() {
    printf '%s\n' should_transfer_files=NO request_memory=1 request_disk=1 log=log "$@" | condor_submit - >/dev/null
}

# Prints the work's name, and the expression worked out with `ns` since the given time.
report() {
    awk -v ns=$((${4:-$(date +%s%N)} - $2)) "BEGIN { print \"$1\", $3 }"
}

round() {
    cd work
    for _ in 1 2 3 4 5; do
        start=$(date +%s%N)
        submit executable=/bin/date arguments=+%s%N output=started queue
        condor_wait -wait 120 log >/dev/null
        report command "$start" "ns / 1e6" "$(<started)"
    done
    start=$(date +%s%N)
    submit executable=/bin/true "queue $1"
    condor_wait -wait 600 log >/dev/null
    report array "$start" "$1 * 1e9 / ns"
    start=$(date +%s%N)
    for _ in $(seq 50); do submit executable=/bin/true hold=true queue; done
    report submissions "$start" "50 * 1e9 / ns"
}

# It takes no jobs from root.
export -f submit report round
runuser -u nobody -- bash -ec "round $tasks"
