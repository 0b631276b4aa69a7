"""Guests among bookings, drains and faults. The fleet itself checks that none runs twice or goes back."""

import random
from contextlib import suppress

import pytest

from sublet.model.errors import SubletError
from sublet.model.units import GIB, HOUR, MIB, MINUTE, SECOND
from sublet.protocol.requests import CancelRequest, ExtendRequest, PauseRequest
from sublet.server.control.events import Administer, Change, Resume, Undrain


@pytest.mark.parametrize("seed", range(20))
def test_no_guest_is_lost_or_booted_twice_and_all_settles(make_guests, seed):
    choose, leases = random.Random(seed), []
    fleet = make_guests(host={"save_disk_bytes": 3 * GIB}, pool={"lost_after": "1h"})

    def submit():
        term = choose.choice([{}, {}, {"kind": "at", "at": "+30s"}, {"kind": "by", "by": "+20m"}])
        memory_bytes, duration_ms = choose.choice([256 * MIB, 512 * MIB, GIB]), choose.randint(1, 8) * MINUTE
        leases.append(
            fleet.vm(choose.randint(1, 4), memory_bytes=memory_bytes, duration_ms=duration_ms, **term)
        )

    def book():
        fleet.book_all_of(host, choose.randint(10, 60) * SECOND, duration_ms=choose.randint(5, 60) * SECOND)

    def change():
        edits = [CancelRequest(), ExtendRequest(by_ms=MINUTE), PauseRequest(for_ms=MINUTE), Resume()]
        fleet.call(Change(choose.choice(leases or [1]), choose.choice(edits)))

    def act_up():
        fleet[host].cannot = {choose.choice(["restore", "receive", None])}

    acts = [
        *[submit] * 3,
        *[book] * 3,
        *[change] * 2,
        *[lambda: fleet.migrate(choose.choice(leases[-4:] or [1]))] * 3,
        act_up,
        lambda: fleet[host].restart(),
        lambda: fleet.cut(host) if fleet[host].is_connected else None,
        *[lambda: None if fleet[host].is_connected else fleet.connect(host)] * 3,
        lambda: fleet.drain(host),
        *[lambda: fleet.call(Administer(Undrain(host)))] * 2,
        fleet.fail_over,
    ]
    for _ in range(100):
        host = choose.choice(list(fleet.agents))
        with suppress(SubletError):
            choose.choice(acts)()
        fleet.go(choose.choice([1, SECOND, 2 * SECOND, 5 * SECOND, 15 * SECOND]))
        for agent in fleet.agents.values():
            assert sum(share.part.memory_bytes for each in agent.holding for share in each.shares) <= GIB

    for host, agent in fleet.agents.items():
        agent.cannot = set()
        fleet.connect(*([] if agent.is_connected else [host]))
        fleet.call(Administer(Undrain(host)))
    fleet.go(3 * HOUR)

    assert not fleet.controller.pool.leases
    assert not any(agent.journal or agent.guests or agent.saves for agent in fleet.agents.values())
    for lease in leases:
        assert fleet.boots[lease] <= 1
        if fleet.state(lease) == "failed" and fleet.boots[lease]:
            assert "could not be restored" in fleet.view(lease)["reason"]
