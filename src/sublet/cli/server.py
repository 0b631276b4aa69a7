"""`sublet server`."""

import json
import os

import click

from sublet.cli import options, output
from sublet.client.transport import NoServer
from sublet.model.errors import SubletError
from sublet.protocol.errors import error_view, status_of
from sublet.protocol.home import Home


@click.group()
@output.json_option
def server() -> None:
    """Run, stop or ask after the server. Other commands start it by themselves."""


@server.command("run")
@click.option(
    "--detach", "pipe", type=int, hidden=True, help="Go on in the background, and answer on this pipe."
)
@click.option("--force", is_flag=True, help="Apply new host settings even if leases then fail.")
@output.json_option
def run_server(pipe: int | None, force: bool) -> None:
    """Run the server in the foreground."""
    if pipe is not None and os.fork():
        os._exit(0)
    from sublet.client.launcher import READY
    from sublet.server.process import serve, shed_inheritance

    def answer(text: str) -> None:
        """The client that started this server may be gone by now."""
        nonlocal pipe
        if pipe is not None:
            try:
                os.write(pipe, text.encode())
            except BrokenPipeError:
                return
            finally:
                os.close(pipe)
                pipe = None

    home = Home.find()
    if pipe is not None:
        os.set_inheritable(pipe, False)
        shed_inheritance()
    try:
        serve(home, on_ready=lambda: answer(READY), force=force)
    except SubletError as error:
        answer(json.dumps([status_of(error), error_view(error)]))
        raise


@server.command()
@output.json_option
def status() -> int:
    """Say whether a server runs, and exit with 1 if none does."""
    try:
        found = options.connect().server()
    except NoServer as absent:
        output.result({"pid": None, **error_view(absent)}, lambda: output.say(absent.message))  # noqa: F821
        return 1
    running = f"Sublet {found['version']} has run as process {found['pid']} since {found['started']}"
    output.result(found, lambda: output.say(f"{running}, in {found['home']}."))
    return 0


@server.command()
@output.json_option
def stop() -> None:
    """Stop the server. Workloads go on, but nothing starts, pauses or ends until it is back."""
    try:
        stopped = options.connect().stop_server()
    except NoServer:
        output.result({"pid": None}, lambda: output.say("No server was running."))
    else:
        output.result(stopped, lambda: output.say("The server has stopped. Its workloads keep running."))
