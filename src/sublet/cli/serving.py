"""`sublet server run` and `sublet agent run`."""

import json
import os

import click

from sublet.cli import output
from sublet.model.errors import SubletError
from sublet.protocol.errors import error_view, status_of
from sublet.protocol.home import Home


@click.command("run")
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
