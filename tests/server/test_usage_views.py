"""What leases have held and are planned to hold, column by column."""

from sublet.model.load import Period
from sublet.model.units import HOUR
from sublet.server.control.views.usage import load_view
from tests.host.sysfs import laid_out, machine_files
from tests.server.lending_rig import LendingRig


def test_paused_cancelled_and_inner_work_hold_nothing_and_plans_count(tmp_path):
    rig = LendingRig(laid_out(tmp_path, machine_files(1, 4, 1)))
    rig.queue(4, 2 * HOUR, dedicated=True)
    booking = rig.book(2, after_ms=HOUR, dedicated=True)
    never, cut_short = rig.book(1, after_ms=4 * HOUR), rig.book(3, after_ms=3 * HOUR)
    rig.book(1, after_ms=5 * HOUR, duration_ms=9 * HOUR)
    rig.go_to(HOUR)
    rig.submit(1, HOUR // 2, within=booking, command={"argv": ["work"]})
    rig.cancel(never)
    rig.go_to(7 * HOUR // 2)
    rig.cancel(cut_short)

    def held(host):
        return load_view(list(rig.leases.values()), Period(0, 6 * HOUR, 6), host, lambda part: part.cpus, 4)

    assert held(None) == {"capacity": 4, "bookings": [0, 2, 0, 1.5, 0, 1], "queued": [4, 0, 4, 0, 0, 0]}
    assert held(rig.host()["name"]) == held(None)
    assert held("another") == {"capacity": 4, "bookings": [0] * 6, "queued": [0] * 6}
