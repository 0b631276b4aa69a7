"""The leases that people ask for. Each seed has tastes of its own, so that some are all of one kind."""

from sublet.model.units import MIB, SECOND
from sublet.protocol.requests import LeaseRequest

IMAGE = "linux"
SECRETS = {"PASSWORD": "secret", "SUBLET_TOKEN": "token"}


class Requests:
    def __init__(self, dice, machines):
        self._dice, self._hosts = dice, [each.host for each in machines]
        self._tastes = {}

    def pick(self, what, choices):
        """Among choices whose weights this seed has drawn, the first of which is never left out."""
        if what not in self._tastes:
            self._tastes[what] = [2, *(self._dice.choice([0, 1, 1, 3]) for _ in choices[1:])]
        return self._dice.choices(choices, self._tastes[what])[0]

    def lease(self, name, bookings, others):
        """It may go inside one of its owner's `bookings`, or after one of the `others`."""
        dice = self._dice
        duration_ms = dice.choice([3, 10, 20, 20, 40, 60, 120]) * SECOND
        asked = {"name": name, "duration_ms": duration_ms, "grace_ms": dice.choice([None, None, 0, 2000])}
        asked |= self._term(duration_ms, bookings, others)
        is_fixed = asked.get("kind") in ("at", "now")
        work = self.pick(("work", is_fixed), ["command", "stack", "guest", "idle" if is_fixed else "command"])
        asked["shape"] = self._shape(is_small="within" in asked, is_single=work == "guest")
        asked |= self._work(work, duration_ms)
        if not is_fixed:
            pauses = ["save" if work == "guest" else "requeue", "freeze", "never"]
            asked["on_preempt"] = self.pick(("pause", work == "guest"), pauses)
            if work == "command" and asked["on_preempt"] == "requeue" and dice.random() < 0.2:
                asked["checkpoint"] = {"signal": "USR1", "wait_ms": SECOND}
        if work == "command" and "kind" not in asked and dice.random() < 0.15:
            asked["duration_ms"] = None
        return LeaseRequest(**asked)

    def _term(self, duration_ms, bookings, others):
        dice = self._dice
        at = {"kind": "at", "at": f"+{dice.choice([1, 5, 12, 20, 40, 90])}s"}
        by = {"kind": "by", "by": f"+{duration_ms + dice.choice([5, 60, 240]) * SECOND}ms"}
        rare = [
            {"least_ms": duration_ms // 3},
            {"priority": 5},
            {"after": [dice.choice(others)]} if others else {},
            by | {"not_before": "+4s"},
            at | {"every": "FREQ=HOURLY;COUNT=2"},
        ]
        within = {"within": dice.choice(bookings), "duration_ms": duration_ms // 4} if bookings else {}
        return self.pick("term", [{}, at, at, {"kind": "now"}, by, within, dice.choice(rare), {}])

    def _shape(self, *, is_small, is_single):
        dice, host = self._dice, self._dice.choice(self._hosts)
        cpus = 1 if is_small else dice.choice([1, 1, 2, 2, host.cells[-1].cpus, host.cpus])
        shape = {"cpus": cpus, "memory_bytes": dice.choice([128, 256, 256, 512, 1024]) * MIB}
        mixed = {"dedicated_cpus": 1} if cpus > 1 else {}
        shape |= self.pick(
            "cpus", [{}, {"dedicated": True}, mixed, {"dedicated": True, "threads": "isolate"}]
        )
        if is_small:
            return shape | {"memory_bytes": 128 * MIB}
        gpus = {"gpus": dice.randint(1, 2)} if host.gpus else {}
        counters = {"counters": {dice.choice(["licence", "scratch"]): dice.randint(1, 2)}}
        shape |= self.pick("extras", [{}, {}, gpus, counters])
        many = {"parts": dice.randint(1, len(self._hosts))}
        places = [{}, {"host": host.name}, many, {"parts": 2, "pack": True}]
        return shape | self.pick(("place", is_single), places[:2] if is_single else places)

    def _work(self, kind, duration_ms):
        if kind == "idle":
            return {"sublet": self._dice.random() < 0.6}
        if kind == "command":
            return {"command": self.command(duration_ms)}
        if kind == "guest":
            return {"stack": {"steps": {"vm": {"type": "vm", "image": IMAGE, "main": True}}}}
        conduct = self._dice.choice([{}, {}, {"on_failure": "keep"}, {"keep_going": True}, {"parallel": 1}])
        return {"stack": {"steps": self.steps(duration_ms), "environment": SECRETS, **conduct}}

    def command(self, duration_ms):
        dice = self._dice
        work = ["work", str(int(duration_ms * dice.choice([0.01, 0.5, 0.9, 2]))), dice.choice("00001")]
        return {"argv": dice.choice([work, work, ["serve"]]), "environment": SECRETS}

    def steps(self, duration_ms):
        dice, steps = self._dice, {}
        for number in range(dice.randint(1, 4)):
            step = dice.choice([self._script, self._script, self._service])()
            step["needs"] = [other for other in steps if dice.random() < 0.5]
            if not step["needs"] and step["type"] == "script" and dice.random() < 0.3:
                step["ahead"] = "15s"
            steps[f"s{number}"] = step | dice.choice([{}, {"retries": 1}, {"on": "all"}])
        if dice.random() < 0.7:
            run = self.command(duration_ms)["argv"]
            steps["main"] = {"type": "command", "run": run, "main": True, "needs": list(steps)}
        return steps

    def _script(self):
        hooks = self._dice.choice([[], ["down"], ["down"], ["down", "pause", "resume"]])
        timeout = self._dice.choice([{}, {"timeout": "8s"}])
        return {
            "type": "script",
            "up": f"make {self._dice.randrange(2)}",
            **dict.fromkeys(hooks, "do"),
            **timeout,
        }

    def _service(self):
        return {"type": "command", "run": self._dice.choice([["serve"]] * 4 + [["work", "7000", "1"]])}
