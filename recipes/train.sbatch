#!/bin/bash
# sbatch [--nodes=N] [--gpus-per-node=N] recipes/train.sbatch accelerate_configs/ddp.yaml recipes/dpo.py [the recipe's flags]
# Trains on one node or several, saves before the time limit, and goes on once requeued. See docs/distributed.md.
#SBATCH --job-name=prefpad
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

refuse() {
    echo "prefpad: error: $1" >&2
    exit 1
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "This script runs as a Slurm job. Submit it with sbatch."
[[ $# -ge 2 && $1 != *.py && -f $1 ]] ||
    refuse "Give an accelerate config and then a recipe, as in: accelerate_configs/ddp.yaml recipes/dpo.py"
config=$1
shift

# Each GPU gets a rank. A node that has none gets one rank on its CPUs.
gpus=${SLURM_GPUS_ON_NODE:-0}
ranks=$((SLURM_JOB_NUM_NODES * (gpus > 0 ? gpus : 1)))
if ((gpus > 0)); then
    devices=$(seq -s , 0 $((gpus - 1)))
else
    devices=cpu
    echo "prefpad: SLURM_GPUS_ON_NODE counts no GPU, so the job trains on CPUs." >&2
fi
if ((ranks > 1)) && grep -Eq '^distributed_type: *.?NO' "$config"; then
    refuse "The accelerate config is for one process, and the job has $ranks. Use ddp.yaml, or ask for one GPU."
fi

# Slurm's signal would end the launcher, so the ranks are told through a file. The recipe answers in the same folder.
export PREFPAD_JOB_DIR=$PWD/slurm-$SLURM_JOB_ID.state
mkdir -p "$PREFPAD_JOB_DIR"
rm -f "$PREFPAD_JOB_DIR"/{stop,stopped}
trap 'touch "$PREFPAD_JOB_DIR/stop"' USR1
if ((${SLURM_RESTART_COUNT:-0} == 0)); then
    rm -f "$PREFPAD_JOB_DIR/checkpoint"
elif [[ -f $PREFPAD_JOB_DIR/checkpoint ]]; then
    set -- "$@" --resume_from_checkpoint "$(<"$PREFPAD_JOB_DIR/checkpoint")"
else
    echo "prefpad: The job was requeued before its first checkpoint, so it starts over." >&2
fi

# The single quotes leave SLURM_NODEID for each node to fill in.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec prefpad env --devices "$0" -- accelerate launch --machine_rank "$SLURM_NODEID" "$@"' "$devices" \
    --config_file "$config" --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$ranks" \
    --main_process_ip "${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}" \
    --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    --deepspeed_multinode_launcher standard "$@" &

# A shell runs a trap only while no command is in the foreground, and the signal cuts `wait` short.
while kill -0 $! 2>/dev/null; do wait $! || true; done
wait $!

if [[ -f $PREFPAD_JOB_DIR/stopped ]]; then
    scontrol requeue "$SLURM_JOB_ID" ||
        refuse "Slurm did not requeue the job. Submit it again with --resume_from_checkpoint true."
else
    rm -r "$PREFPAD_JOB_DIR"
fi
