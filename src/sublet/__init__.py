"""Sublet shares a pool of Linux machines over time."""

__version__ = "0.1.0"
