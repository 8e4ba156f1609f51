#!/usr/bin/env bash
# Run a script under Slurm:  sbatch launch/slurm.sbatch script.py [args]
# Load the cluster's MPI module and activate the venv first; sbatch passes the environment on.
# Two minutes before the time limit the ranks get SIGUSR1. If they then end well, as with sp.StopSignal, the job is
# queued again, and the script can resume.
#SBATCH --job-name=shardparam
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: sbatch $0 script.py [args]" >&2; exit 2; }
python=${PYTHON:-python}
if [ -z "${OMP_NUM_THREADS:-}" ]; then  # SHARDPARAM_CHOSEN tells this count from one that you have set
    export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1} SHARDPARAM_CHOSEN=OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
fi

if [ -z "${MPI_TYPE:-}" ]; then  # `srun --mpi=list` shows the choices
    vendor=$(MPI4PY_RC_INITIALIZE=0 "$python" -c 'from mpi4py import MPI; print(MPI.get_vendor()[0])')
    if [ "$vendor" = "Open MPI" ]; then MPI_TYPE=pmix; else MPI_TYPE=pmi2; fi
fi

# torchrun's variables, as `shardparam run` sets them. Rank 0 runs on the node of this script.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$("$python" -c 'from shardparam.cli.rendezvous import *; print(free_port())')}
as_rank='IFS=, read -ra here <<<"$SLURM_GTIDS"
place="RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${#here[@]}"
export $place SHARDPARAM_CHOSEN="${SHARDPARAM_CHOSEN:-} $place MASTER_ADDR=$MASTER_ADDR MASTER_PORT=$MASTER_PORT"
exec "$@"'

srun --mpi="$MPI_TYPE" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    bash -c "$as_rank" rank "$python" "$@" &
step=$! is_out_of_time=
trap 'is_out_of_time=1; kill -USR1 "$step"' USR1
until wait "$step"; do  # the signal ends a wait too
    kill -0 "$step" 2>/dev/null || { wait "$step"; break; }
done
if [ -n "$is_out_of_time" ]; then scontrol requeue "$SLURM_JOB_ID"; fi
