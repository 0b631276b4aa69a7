"""Two pools side by side, in spells of work with a rest after each.

A process that is killed often cannot show a leak. So one pool's server is killed while one of its agents
lives throughout, and the other's server lives while its agent is killed.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from tests.soak import gauges
from tests.soak.site import Site

POOLS = {
    "a": {"mortal": ("server", "killed"), "spared": ("spared",)},
    "b": {"mortal": ("killed",), "spared": ("server",)},
}


@dataclass
class Findings:
    sites: list[Site]
    rests: list[dict[str, gauges.Holdings]] = field(default_factory=list)
    """The first is before any work."""
    faults: list[str] = field(default_factory=list)

    @property
    def leftovers(self):
        first, *later = self.rests
        found = (
            f"{name} {each}"
            for rest in later
            for name, held in rest.items()
            for each in (gauges.leftovers(first[name], held) if name in first else ["still runs"])
        )
        return list(dict.fromkeys(found))

    @property
    def growth(self):
        """From the rest before the middle of the run to the last."""
        warm, last = self.rests[(len(self.rests) - 1) // 2], self.rests[-1]
        return [
            f"{name} {each}" for name in warm.keys() & last for each in gauges.growth(warm[name], last[name])
        ]


def soak(
    seed, *, spells, spell_s, stories_per_s, kills_per_s, rest_s=0, pools=POOLS, database=None, on_rest=None
):
    """The rates are for each pool. `database` gives the URL of an empty one, in place of SQLite."""
    with ExitStack() as resources, ThreadPoolExecutor(len(pools)) as threads:
        sites = [
            resources.enter_context(closing(Site(name, seed, database and database()))) for name in pools
        ]
        findings = Findings(sites)

        def in_each(act):
            try:
                list(threads.map(act, sites))
            except BaseException:
                for site in sites:
                    site.is_called_off.set()
                raise

        def rest():
            for site in sites:
                site.settle()
            time.sleep(rest_s)
            held = {f"{site.name}: {name}": each for site in sites for name, each in site.holdings().items()}
            findings.rests.append(held)
            if on_rest:
                on_rest(findings)

        in_each(lambda site: site.open(**pools[site.name]))
        rest()
        for _ in range(spells):
            in_each(lambda site: site.work(spell_s, stories_per_s, kills_per_s))
            rest()
        findings.faults = [fault for site in sites for fault in site.finish()]
    return findings
