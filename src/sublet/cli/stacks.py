"""Commands for stacks: apply, recover and signal."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sublet.cli import asking, attach, following, leasing, options, output, wording
from sublet.cli.guests import Guest
from sublet.client import Client
from sublet.model.errors import BadInput, WrongState, quoted, suggestion

if TYPE_CHECKING:
    from sublet.client.stack_file import StackFile
    from sublet.protocol.views import LeaseView, MoveView

_CONDUCT = (
    click.Option(["--on-failure"], type=click.Choice(["rollback", "keep"], case_sensitive=False)),
    click.Option(["--keep-going"], is_flag=True),
    click.Option(["--parallel"], type=options.COUNT),
)


@click.command()
@click.argument("file", type=click.Path(path_type=Path, allow_dash=True))
@click.option("--lease", type=options.LEASE, metavar="ID", help="Change this lease's steps to the file's.")
@click.option("--dry-run", is_flag=True, help="Check the file and print the plan, but change nothing.")
@click.option(
    "--wait", is_flag=True, help="Show each step until the stack is up, or its main step has ended."
)
@options.key_option
@output.json_option
def apply(file: Path, lease: int | None, dry_run: bool, wait: bool, key: str | None) -> int:
    """Take a lease from a stack file, or change a running one.

    \b
      sublet apply bench.yaml --wait
      sublet apply bench.yaml --lease 7 --dry-run
    """
    from sublet.client.stack_file import read_stack_file

    source = read_stack_file(file)
    client = options.connect()
    with source.located():
        request = _request(source)
        request["stack"] = _with_images(client, request["stack"], file.parent, dry_run=dry_run)
        if lease is not None:
            return _revise(client, lease, request["stack"]["steps"], dry_run=dry_run, wait=wait, key=key)
        if dry_run:
            _print_plan(client.check(request))
            return 0
        taken = client.submit(request, key)
    leasing.note_submitted(client, taken)
    if not output.wants_json:
        click.echo(taken["id"])
    if wait:
        taken = following.follow(
            client, taken, lambda each: each["state"] == "running" and not attach.has_main(each)
        )
    output.result(taken)
    return _verdict(taken)


def _request(source: StackFile) -> dict[str, Any]:
    """The keys at the top of a file are the long options of `book` and `run`. A guest's are a step's."""
    params = [
        each
        for each in (*leasing.book.params, *leasing.run.params, *_CONDUCT)
        if each.name not in Guest._fields
    ]
    known = {name[2:]: each for each in params for name in each.opts if name.startswith("--")}
    known = {name: each for name, each in known.items() if name not in ("json", "detach", "key")}
    given: dict[str, Any] = {}
    for name, written in source.document.items():
        if name != "steps" and name not in known:
            raise BadInput(
                f"There is no key {quoted(name)}. {suggestion(name, [*known, 'steps'])}", field=[name]
            )
        if name != "steps" and written is not None:
            given[str(known[name].name)] = _value(name, known[name], written)
    steps = source.document.get("steps")
    if not steps or not isinstance(steps, dict):
        raise BadInput("A stack needs `steps`, with each step under its name.", field=["steps"])
    shape = asking.take_shape(given)
    conduct = {str(each.name): given.pop(str(each.name)) for each in _CONDUCT if each.name in given}
    stack = options.caller_request(given.pop("chdir", None)) | conduct | {"steps": steps}
    return asking.with_kind(given) | {"shape": shape, "stack": stack}


def _with_images(client: Client, stack: dict[str, Any], beside: Path, *, dry_run: bool) -> dict[str, Any]:
    from sublet.cli import stack_images

    steps = stack_images.resolved(client, stack["steps"], beside, dry_run=dry_run)
    if stack_images.need_no_folder(steps):
        stack = {
            key: value for key, value in stack.items() if key not in ("folder", "is_here", "environment")
        }
    return stack | {"steps": steps}


def _value(name: str, param: click.Parameter, written: Any) -> Any:
    if name in ("label", "counter") and isinstance(written, dict):
        written = [f"{key}={value}" for key, value in written.items()]
    texts = written if param.multiple and isinstance(written, list) else [written]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{name} takes a single value.", field=[name])
    try:
        values = [param.type.convert(text, None, None) for text in texts]
    except click.BadParameter as error:
        raise BadInput(f"{name}: {error.message}", field=[name]) from None
    return values if param.multiple else values[0]


def _revise(client: Client, lease: int, steps: Any, *, dry_run: bool, wait: bool, key: str | None) -> int:
    revised = client.revise(lease, steps, dry_run=dry_run, key=key)
    if dry_run:
        _print_plan(revised["plan"])
        return 0
    changes = [f"{move['action']} {move['step']}" for move in revised["plan"] if move["action"] != "keep"]
    output.note(
        f"Lease {lease}: {', '.join(changes) or 'nothing to change'}. Its shape and term stay as they are."
    )
    after = revised["lease"]
    if wait:
        after = following.follow(client, after, lambda each: not each["stack"]["is_changing"])
    output.result(after, lambda: click.echo(lease))
    if after["stack"]["change_error"]:
        output.note(f"The change was rolled back. {after['stack']['change_error']}")
        return 1
    return _verdict(after)


def _print_plan(plan: list[MoveView]) -> None:
    def order(move: MoveView) -> str:
        return {"replace": "old goes first" if move["old_first"] else "new comes first"}.get(
            move["action"], ""
        )

    rows = [
        (move["action"], move["step"], "; ".join(filter(None, (move["why"], order(move))))) for move in plan
    ]
    output.result(plan, lambda: output.table(("ACTION", "STEP", "WHY"), rows))


def _verdict(lease: LeaseView) -> int:
    if lease["state"] not in ("stuck", "failed", "expired", "cancelled"):
        return 0
    way_out = f" Mend it, then use `sublet recover {lease['id']}`." if lease["state"] == "stuck" else ""
    output.note(f"Lease {lease['id']} is {lease['state']}. {lease['reason']}{way_out}")
    return 1


@click.command()
@click.argument("lease", metavar="[ID]", type=options.LEASE, required=False)
@click.option(
    "--all", "every", is_flag=True, help="Try every stuck lease, and list those that are still stuck."
)
@output.json_option
def recover(lease: int | None, every: bool) -> int:
    """Resume a stuck lease at its failed step, and see how it goes.

    \b
      sublet recover 7
      sublet recover --all
    """
    if every == (lease is not None):
        raise click.UsageError("Give either an ID or --all.")
    client = options.connect()
    if lease is not None:
        after = _settled(client, client.recover(lease))
        output.result(after, lambda: output.say(wording.standing(after)))
        return int(after["state"] == "stuck")
    tried = []
    for stuck in [each for each in client.leases() if each["state"] == "stuck"]:
        try:
            tried.append(client.recover(stuck["id"]))
        except WrongState:
            continue
    still = [each for each in (_settled(client, each) for each in tried) if each["state"] == "stuck"]
    output.note(f"Recovered {len(tried) - len(still)} of {len(tried)}.")
    output.result(still)
    for each in [] if output.wants_json else still:
        output.say(wording.standing(each))
    return int(bool(still))


def _settled(client: Client, lease: LeaseView) -> LeaseView:
    return following.follow(
        client, lease, lambda each: not each["stack"]["is_busy"] and each["state"] != "ending"
    )


@click.command()
@click.argument("values", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--fail", "error", metavar="WHY", help="Say that the step has failed.")
@click.option(
    "--lease", type=options.NUMBER, envvar="SUBLET_LEASE", help="By default, that of the calling step."
)
@click.option("--step", envvar="SUBLET_STEP", help="By default, the calling step.")
@click.option(
    "--attempt", type=options.COUNT, envvar="SUBLET_ATTEMPT", help="By default, that of the calling step."
)
@output.json_option
def signal(
    values: tuple[str, ...], error: str | None, lease: int | None, step: str | None, attempt: int | None
) -> None:
    """Say from inside a step that it is ready, and what it yields.

    It is for a step with `ready: {signal: true}`, and counts only for the attempt that sends it.

    \b
      sublet signal port=5432
    """
    if lease is None or step is None or attempt is None:
        raise BadInput("This is not inside a step. Give --lease, --step and --attempt, which `show` lists.")
    for pair in values:
        if "=" not in pair:
            raise BadInput(f"{quoted(pair)} is not a value. Write it as KEY=VALUE.")
    options.connect().signal(lease, step, attempt, dict(pair.split("=", 1) for pair in values), error)
    output.result({"lease": lease, "step": step, "attempt": attempt})
