#!/usr/bin/env bash
# Records a running Slurm job on all its nodes at once, with no agent, and prints the verdict.
#
#   slurm-diagnose.sh JOB_ID FOLDER [DURATION]
#
# FOLDER must be on a file system that the nodes share. Each node needs tracer, and sudo for it.
set -euo pipefail

job=${1:?give the id of the job} folder=${2:?give a folder that the nodes share} duration=${3:-10s}
nodes=$(squeue --noheader --jobs "$job" --format %D)
mkdir -p "$folder"
srun --overlap --jobid "$job" --nodes "$nodes" --ntasks "$nodes" --ntasks-per-node 1 \
    sudo tracer attach --job "$job" --start-at $(($(date +%s) + 10)) --duration "$duration" -o "$folder/"
tracer analyze "$folder"
