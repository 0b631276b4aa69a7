"""Reads workloads: SWF, LWF in XML or in columns, LWF annotations and Slurm's accounting."""

from sublet.sim.traces.reading import read_lwf_site, read_traces

__all__ = ["read_lwf_site", "read_traces"]
