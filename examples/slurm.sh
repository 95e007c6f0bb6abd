#!/bin/bash
# Runs clawfleet as a Slurm job. The script's arguments are those of `clawfleet run`:
#
#   sbatch examples/slurm.sh --episodes fullval --model-config my-model.json --output outputs/run
#
# Options before the script's name override these. With --nodes=2 or more, the job makes a cluster of its nodes.
#SBATCH --nodes=1 --ntasks-per-node=1 --cpus-per-task=64 --mem=240G --gpus-per-node=1
#SBATCH --time=4:00:00 --no-kill --requeue --open-mode=append
set -euo pipefail

# CUDA_VISIBLE_DEVICES is left as Slurm sets it on each node. Calls to this machine must not go to a proxy.
export no_proxy="localhost,127.0.0.1,::1${no_proxy:+,$no_proxy}${NO_PROXY:+,$NO_PROXY}"
export NO_PROXY=$no_proxy

# With --resume, a job that is requeued or submitted again goes on where the last one stopped.
others=$((${SLURM_JOB_NUM_NODES:?submit this script with sbatch} - 1))
if ((others == 0)); then
    exec clawfleet run "$@" --resume
fi

start_limit=${CLAWFLEET_START_SECONDS:-600}
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN
logs=$(mktemp -d)
touch "$logs/head" "$logs/others"
head='' nodes='' run=''

stop_all() {
    trap '' TERM INT
    for process in $run $nodes $head; do # the run first, so that it records how it ended
        kill "$process" 2>/dev/null || true
        wait "$process" 2>/dev/null || true
    done
    rm -rf "$logs"
}
trap stop_all EXIT
trap 'exit 130' TERM INT

alive() { kill -0 "$1" 2>/dev/null; }
count_up() { grep -c ' is up ' "$logs/$1" || true; }
fail() {
    echo "error: $1" >&2
    exit 1
}

# The head takes a free port, since other jobs may share its machine. Its errors go to the job's output.
clawfleet node --port 0 >>"$logs/head" &
head=$!
deadline=$((SECONDS + start_limit))
until (($(count_up head))); do
    alive "$head" || fail "the head node ended as it started"
    ((SECONDS < deadline)) || fail "the head node was not up after $start_limit s"
    sleep 0.2
done
address=$(sed -n 's/.* is up .* --address //p' "$logs/head")

# Some versions of srun do not inherit --cpus-per-task. A node that is lost ends neither the others nor the run.
srun --exclude="$SLURMD_NODENAME" --nodes="$others" --ntasks="$others" --ntasks-per-node=1 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    clawfleet node --address "$address" >>"$logs/others" &
nodes=$!

# A node that joins late gets only the episodes that have not started, so the run waits for them all.
deadline=$((SECONDS + start_limit))
while (($(count_up others) < others)) && alive "$nodes" && ((SECONDS < deadline)); do
    alive "$head" || fail "the head node has ended"
    sleep 0.2
done
cat "$logs/head" "$logs/others"
if (($(count_up others) < others)); then
    echo "warning: only $(count_up others) of the $others other nodes are up; the run starts without the rest" >&2
fi

clawfleet run "$@" --resume --address "$address" &
run=$!
while alive "$run"; do
    alive "$head" || fail "the head node has ended; submit the job again to resume the run"
    sleep 0.2
done
wait "$run"
