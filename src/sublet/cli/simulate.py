"""`sublet simulate`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from sublet.cli import options, output
from sublet.model.errors import BadInput, SubletError
from sublet.model.lease import OnPreempt
from sublet.model.policy import Backfill, Policy, parse_backfill
from sublet.model.units import SECOND, counted, format_duration
from sublet.sim import report
from sublet.sim.replay import replay
from sublet.sim.swf import read_swf

_LONG_REPLAY_JOBS = 10_000
_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("traces", metavar="TRACE...", type=_FILE, nargs=-1, required=True)
@click.option("--cpus", type=options.COUNT, help="The host's size (the trace's MaxProcs).")
@click.option("--limit", type=options.COUNT, help="Replay only this many jobs, the first to arrive.")
@click.option("--backfill", type=options.Parsed("off|easy|n|conservative", parse_backfill), default="easy")
@click.option("--order", type=click.Choice(["arrival"]), expose_value=False, help="The order of the queue.")
@click.option(
    "--on-preempt", type=options.ON_PREEMPT, default="never", help="With freeze, jobs fill short gaps."
)
@click.option("--schedule", type=_FILE, help="Write when each job ran, as lines of JSON.")
@output.json_option
def simulate(
    traces: tuple[Path, ...],
    cpus: int | None,
    limit: int | None,
    backfill: Backfill,
    on_preempt: str,
    schedule: Path | None,
) -> None:
    """Replay SWF traces, gzipped or not, through the planner.

    \b
      sublet simulate KTH-SP2.swf.gz --backfill conservative --schedule out.jsonl
    """
    trace = read_swf(traces, cpus)
    trace.jobs = trace.jobs[:limit]
    if schedule is not None and schedule.exists() and any(map(schedule.samefile, traces)):
        raise BadInput(f"--schedule would overwrite the trace {schedule}. Name another file.")
    with _written_whole(schedule) if schedule else nullcontext() as write:
        with _progress(len(trace.jobs)) as progress:
            outcomes = replay(trace, Policy(backfill), OnPreempt(on_preempt), progress)
        if write:
            write(report.schedule_lines(outcomes))
    figures = report.figures(trace, outcomes)
    dropped = [f"{count:,} with {reason}" for reason, count in trace.dropped.items()]
    lines = [
        ("Jobs", f"{len(outcomes):,} on {counted(trace.cpus, 'CPU')}, backfilling {backfill}"),
        ("Dropped", ", ".join(dropped)),
        *(_in_words(figures) if outcomes else ()),
    ]
    output.result({**figures, "cpus": trace.cpus, "dropped": trace.dropped}, lambda: output.fields(lines))


def _in_words(figures: dict[str, float]) -> list[tuple[str, object]]:
    def time(name: str) -> str:
        return format_duration(int(figures[f"{name}_s"]) * SECOND)

    return [
        ("Wait", f"mean {time('mean_wait')}, longest {time('max_wait')}"),
        ("Turnaround", f"mean {time('mean_turnaround')}, longest {time('max_turnaround')}"),
        ("Bounded slowdown", f"mean {figures['mean_bounded_slowdown']}"),
        ("Utilisation", f"{figures['utilisation']:.1%}"),
        ("Pauses", f"{figures['pauses']:,}"),
    ]


@contextmanager
def _written_whole(path: Path) -> Iterator[Callable[[Iterator[str]], None]]:
    """Fails before a long replay, not after it, and leaves an older file as it was if anything fails."""
    is_special = path.exists() and not path.is_file()
    target = path if is_special else path.resolve()
    draft = target if is_special else target.with_name(f".{target.name}.draft")
    try:
        with draft.open("w") as file:
            yield file.writelines
        if not is_special:
            draft.replace(target)
    except OSError as error:
        raise SubletError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if not is_special and draft.exists():
            draft.unlink()


@contextmanager
def _progress(jobs: int) -> Iterator[Callable[[int], None]]:
    if jobs < _LONG_REPLAY_JOBS or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"Replaying {jobs:,} jobs", total=jobs)
        yield lambda arrived: bar.update(task, completed=arrived)
