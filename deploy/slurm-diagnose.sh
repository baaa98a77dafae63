#!/usr/bin/env bash
# Records a running Slurm job on all its nodes at once, keeps the recording in FOLDER, and prints the whole report.
#
#   slurm-diagnose.sh JOB_ID FOLDER [DURATION]
set -euo pipefail

job=${1:?give the id of the job} folder=${2:?give a folder for the recording} duration=${3:-10s}
tracer attach --via srun --job "$job" --duration "$duration" -o "$folder/" >/dev/null
tracer analyze "$folder"
