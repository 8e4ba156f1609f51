#!/usr/bin/env bash
# Run a script under Slurm:  sbatch launch/slurm.sbatch script.py [args]
# Load the cluster's MPI module and activate the venv first; sbatch passes the environment on.
# `srun --mpi=list` shows the choices for MPI_TYPE: usually pmix for Open MPI, pmi2 for MPICH.
#SBATCH --job-name=shardparam
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: sbatch $0 script.py [args]" >&2; exit 2; }
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}"
exec srun --mpi="${MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    "${PYTHON:-python}" "$@"
