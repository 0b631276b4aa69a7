"""`sublet server`."""

import click

from sublet.cli import options, output
from sublet.cli.serving import run_server
from sublet.client.addresses import NoServer
from sublet.protocol.errors import error_view


@click.group()
@output.json_option
def server() -> None:
    """Run, stop or ask after the server. Other commands start it by themselves."""


server.add_command(run_server)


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
