"""What `make bench` says when it cannot measure. The measuring itself takes too long for a test."""

import subprocess
import sys
from pathlib import Path


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_each_absent_trace_or_peer_is_named_with_how_to_get_it(tmp_path):
    (tmp_path / "KTH-SP2-1996.swf.gz").touch()

    ran = bench("kth", "ricc", "--traces", tmp_path, "--accasim", tmp_path / "venv")

    assert ran.returncode == 1
    kth, ricc = ran.stdout.splitlines()[-2:]
    assert "pip install accasim==1.1.3" in kth
    assert "has no RICC" in ricc
    assert "Parallel Workloads Archive" in ricc
