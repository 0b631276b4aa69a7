"""Batch scripts that were written for Slurm."""
