"""`sublet server run` and `sublet agent run`."""

import json
import os

import click

from sublet.cli import options, output
from sublet.model.errors import BadInput, SubletError
from sublet.net.addresses import parse_address, parse_loopback
from sublet.protocol.errors import error_view, status_of
from sublet.protocol.home import Home
from sublet.protocol.system import SYSTEM_HOME, SystemSettings, system_file

_TO_THE_SYSTEM_HOME = SystemSettings(f"unix:{SYSTEM_HOME.socket}")
_ADDRESS = options.Parsed("host:port", parse_address)
_force_option = click.option(
    "--force", is_flag=True, help="Apply new host settings even if leases then fail."
)


@click.command("run")
@click.option(
    "--detach", "pipe", type=int, hidden=True, help="Go on in the background, and answer on this pipe."
)
@click.option("--database", metavar="URL", envvar="SUBLET_DATABASE", help="PostgreSQL, in place of SQLite.")
@click.option(
    "--listen", type=_ADDRESS, help="Take agents and remote clients there, over TLS. Implies --shared."
)
@click.option("--advertise", type=_ADDRESS, help="Where others reach it, if that is not as it listens.")
@click.option("--http", type=options.Parsed("host:port", parse_loopback), help="Plain HTTP, on loopback.")
@click.option(
    "--shared", is_flag=True, default=None, help="Serve other accounts, and run leases as their owners."
)
@click.option("--agent/--no-agent", default=None, help="Whether this machine is one of the hosts (yes).")
@_force_option
@output.json_option
def run_server(pipe: int | None, force: bool, **given: object) -> None:
    """Run the server in the foreground.

    Each option has a key of the same name under [server] in sublet.toml. Root's shared server lives in
    /var/lib/sublet, unless SUBLET_HOME is set, and every account's commands then go to it.

    \b
      sublet server run --listen :7420
      sublet server run --listen :7420 --no-agent --database postgresql://sublet@db/sublet
    """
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

    is_settled = _may_take_the_machine() and _is_led_to_the_system_home()
    is_the_machines = is_settled or (_may_take_the_machine() and bool(given["shared"] or given["listen"]))
    home = SYSTEM_HOME if is_the_machines else Home.find()
    given |= {"shared": True} if is_the_machines else {}
    if pipe is not None:
        os.set_inheritable(pipe, False)
        shed_inheritance()
    try:
        serve(
            home,
            on_ready=_lead_accounts_here if is_the_machines and not is_settled else lambda: answer(READY),
            force=force,
            options={name: each for name, each in given.items() if each is not None},
        )
    except SubletError as error:
        answer(json.dumps([status_of(error), error_view(error)]))
        raise


def _may_take_the_machine() -> bool:
    return os.geteuid() == 0 and not os.environ.get("SUBLET_HOME")


def _is_led_to_the_system_home() -> bool:
    found = SystemSettings.read()
    return found is not None and found.server == _TO_THE_SYSTEM_HOME.server


def _lead_accounts_here() -> None:
    try:
        _TO_THE_SYSTEM_HOME.write()
    except OSError as error:
        output.note(
            f"Cannot write {system_file()}: {error.strerror}. "
            f"To reach the pool, people here must set SUBLET_SERVER={_TO_THE_SYSTEM_HOME.server}."
        )
    else:
        output.note(f"{system_file()} leads every account here to the pool.")


@click.group()
@output.json_option
def agent() -> None:
    """Run this machine as a host of a pool."""


def _servers(text: str) -> tuple[str, ...]:
    if "http://" in text:
        raise BadInput("Agents connect over TLS, so a server's address begins with https://.")
    return tuple(f"https://{parse_address(each)}" for each in text.split(","))


def _fingerprint(text: str) -> str:
    from sublet.protocol.tls import parse_fingerprint

    return parse_fingerprint(text)


@agent.command("run")
@click.option("--join", "servers", type=options.Parsed("urls", _servers), help="The pool's servers.")
@click.option("--token", help="The invitation's, which is good once.")
@click.option("--fingerprint", type=options.Parsed("sha256:…", _fingerprint), help="Of their certificate.")
@_force_option
@output.json_option
def run_agent(
    servers: tuple[str, ...] | None, token: str | None, fingerprint: str | None, force: bool
) -> None:
    """Run the agent in the foreground.

    The first time, use the command that `sublet host add` prints. After that it needs no options.

    \b
      sublet agent run
    """
    from sublet.host.log_lines import start_logging
    from sublet.host.machine import host_name
    from sublet.host.remote import process
    from sublet.host.remote.membership import join, read_membership
    from sublet.net.occupying import occupying
    from sublet.server.settings import read_settings

    if len({servers is None, token is None, fingerprint is None}) > 1:
        raise click.UsageError("Give all of --join, --token and --fingerprint, or none.")
    is_the_machines = _may_take_the_machine()
    home = SYSTEM_HOME if is_the_machines else Home.find()
    if home.store.exists():
        raise BadInput(f"{home.folder} is a server's home. Give the agent another in SUBLET_HOME.")
    settings = read_settings(home.settings)
    start_logging(settings.log)
    with occupying(home, is_shared=True):
        if servers and token and fingerprint:
            membership = join(home, servers, token.strip(), fingerprint, host_name())
            output.note(f"This machine has joined as host {membership.name}.")
            if is_the_machines:
                _lead_accounts_here()
        elif (found := read_membership(home)) and found.name:
            membership = found
        else:
            raise BadInput(
                f"{home.folder} has joined no pool. Use the command that `sublet host add` prints."
            )
        process.run_agent(
            home, membership, settings.for_host(membership.name), settings.catalogue, force=force
        )
