"""One attempt on several hosts: their results as one, and doing without a host that is lost."""

import signal
from collections.abc import Collection, Iterator
from dataclasses import replace

from sublet.model.lease import Cause, Ending, Lease
from sublet.model.stack import Action, Arrival, Operation, Result, Stack
from sublet.planner.explain import listed
from sublet.protocol.orders import Attempt
from sublet.protocol.reports import Phase
from sublet.server.control.life.endings import may_start_again
from sublet.server.control.life.schedule import gone_ms
from sublet.server.control.memory.pool import Pool
from sublet.stack.core.engine import Engine
from sublet.stack.core.reading import operations


def operations_for(pool: Pool, lease: Lease, host: str) -> Iterator[Operation]:
    """The first failure of what runs on every host ends it on them all."""
    for operation in _operations(lease.stack):
        hosts = _performers(lease, operation)
        if host not in hosts:
            continue
        if lease.save and operation.id.step == lease.guest:
            # A guest that ran would write to its disk, and so spoil the save on which the lease still relies.
            if operation.id.action is Action.WATCH:
                continue
            operation = replace(operation, arrival=Arrival(str(Attempt(lease.id, lease.save.attempt))))
        if (
            len(hosts) > 1
            and _is_contagious(operation)
            and _first_failure(_results(pool, lease, operation).values())
        ):
            kill_with = signal.SIGTERM.value if operation.id.action is Action.WATCH else None
            steering = replace(operation.steering, is_called_off=True, kill_with=kill_with)
            operation = replace(operation, steering=steering)
        yield as_its_owner(pool, lease, operation)


def as_its_owner(pool: Pool, lease: Lease, operation: Operation) -> Operation:
    account = lease.request.owner
    if account == pool.rules.own_account:
        return operation
    return replace(operation, caller=replace(operation.caller, account=account))


def settle(pool: Pool, lease: Lease, engine: Engine) -> bool:
    """Tell the engine of each operation that is over on all its hosts. Returns whether any was."""
    given_up = forsaken(pool, replace(lease, stack=engine.head))
    if not (given_up or lease.id in pool.progress):
        return False
    results = [_result(pool, lease, each, given_up) for each in _operations(engine.stack)]
    for result in filter(None, results):
        engine.settle(result, pool.now)
    return any(results)


def lost_holders(pool: Pool, lease: Lease) -> list[str]:
    return [host for host in lease.holders if pool.is_lost(host)]


def forsaken(pool: Pool, lease: Lease) -> list[str]:
    """A lost host may still be running its part, so it is waited for until the term is over.

    A guest that is being restored runs only once it is told to.
    """
    is_over = lease.stack.is_forced or (lease.plan is not None and gone_ms(lease) <= pool.now)
    return lost_holders(pool, lease) if is_over or lease.save or not lease.has_claims else []


def with_releases(pool: Pool, lease: Lease) -> Lease:
    """Its claims go once every host has confirmed the release, or has been given up."""
    if lease.is_released or not lease.sent:
        return lease
    heard, given_up = pool.progress.get(lease.id, {}), forsaken(pool, lease)
    if given_up and (lease.ending is None or lease.ending.cause is Cause.TIME):
        cause = f"Its host {listed(given_up, 3)} was lost, and had not come back by its end."
        lease = replace(lease, ending=Ending(Cause.LOST, pool.now, pool.now, detail=cause))
    if all(
        host in given_up or (host in heard and heard[host].phase is Phase.RELEASED) for host in lease.holders
    ):
        return replace(lease if may_start_again(lease) else pool.without_claims(lease), is_released=True)
    return lease


def _operations(stack: Stack) -> list[Operation]:
    return [operation for step in stack.steps for operation in operations(stack, step)]


def _performers(lease: Lease, operation: Operation) -> tuple[str, ...]:
    return lease.holders if operation.spec.on_all_parts else (lease.cells[0].host,)


def _is_contagious(operation: Operation) -> bool:
    return operation.builds or operation.id.action is Action.WATCH


def _results(pool: Pool, lease: Lease, operation: Operation) -> dict[str, Result]:
    heard = pool.progress.get(lease.id, {})
    return {
        host: result
        for host in _performers(lease, operation)
        for result in (heard[host].results if host in heard else ())
        if result.id == operation.id
    }


def _first_failure(results: Collection[Result]) -> Result | None:
    failures = (each for each in results if each.error is not None or each.was_called_off)
    return min(
        failures, key=lambda each: (each.was_called_off, each.exit.at_ms if each.exit else 0), default=None
    )


def _result(pool: Pool, lease: Lease, operation: Operation, given_up: Collection[str]) -> Result | None:
    """The first failure, or else the first part's values with the last exit."""
    results = _results(pool, lease, operation)
    missing = [host for host in _performers(lease, operation) if host not in results]
    if failure := _first_failure(results.values()):
        if not all(_is_contagious(operation) and pool.is_lost(host) for host in missing):
            return None if set(missing) - set(given_up) else _unanswered(operation, failure)
        return replace(failure, had_begun=bool(missing) or any(each.had_begun for each in results.values()))
    if missing:
        return None if set(missing) - set(given_up) else _unanswered(operation, None)
    exits = (each.exit for each in results.values() if each.exit)
    return replace(next(iter(results.values())), exit=max(exits, key=lambda each: each.at_ms, default=None))


def _unanswered(operation: Operation, failure: Result | None) -> Result | None:
    """A teardown waits for its host to come back, as what it undoes would otherwise be left there."""
    action = operation.id.action
    if action is Action.DOWN and action in operation.spec.wiring.hooks:
        skipped = Result(operation.id, error="Its host was lost.", was_called_off=True)
        return (failure or skipped) if operation.steering.is_forced else None
    return (
        None if action is Action.WATCH else failure or Result(operation.id, was_called_off=operation.builds)
    )
