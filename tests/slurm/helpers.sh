# shellcheck shell=bash
# What every case may call.

submit() { sbatch --parsable "$@"; }

# Ends the case if the command has not succeeded by the deadline.
poll() {
    local deadline=$((SECONDS + ${POLL_S:?}))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "never: $*" >&2; exit 99; }
        sleep 0.1
    done
}

# prints TEXT COMMAND...: whether the command succeeds and prints just that.
prints() {
    local text
    text=$("${@:2}") && [[ $text == "$1" ]]
}

running() { poll prints RUNNING squeue -h -j "$1" -o %T; }
waits_for() { poll prints "$2" squeue -h -j "$1" -o %r; }
ended() { poll prints '' squeue -h -j "$1" -t pending,running,completing -o %i; }
# Slurm's database may learn of a short job's end before it learns of its partition and name.
accounted() { poll prints "$2|main" sacct -nXP -j "$1" -o state,partition; }

# Submits a job, waits for its end and leaves its id in $id.
finish() { id=$(submit "$@") && ended "$id"; }

# Submits a job that runs until it is cancelled or a file named go exists.
blocker() { submit "$@" --wrap 'until [ -e go ]; do sleep 0.1; done'; }

# held FORMAT OPTIONS...: how squeue shows a held job that has these options.
held() { id=$(submit -H "${@:2}" --wrap true) && squeue -h -j "$id" -o "$1"; }

# Prints each file's name and lines.
show() { grep -H '' "$@"; }
