#!/bin/bash
#SBATCH --job-name="first try"
#SBATCH --time=1-02:30:00
#SBATCH -N 2 --ntasks-per-node=4
#SBATCH --mem=16G  # for each node
#SBATCH --gres=gpu:a100:2
#SBATCH --output=train-%j.out
#SBATCH --signal=B:TERM@120
#SBATCH --partition=short

echo "started"
