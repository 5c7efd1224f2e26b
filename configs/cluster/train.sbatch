#!/usr/bin/env bash
#SBATCH --job-name=fulmen-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#
# Trains with one rank on each GPU. Five minutes before the time is up, Slurm sends SIGTERM, and
# Fulmen saves a checkpoint. Submit the same line again to go on from there.
# usage: sbatch configs/cluster/train.sbatch RECIPE OUT [FLAGS...]
set -euo pipefail

srun --mpi=pmix fulmen train "$1" --out "$2" "${@:3}"
