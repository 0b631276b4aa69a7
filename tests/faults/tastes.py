"""What a seed is fond of. An even mix of everything would seldom have two guests, or two loans, meet."""

from collections import defaultdict

_THEMES = (
    (),
    ("queued", "at", "freeze", "requeue", "command", "change"),
    ("queued", "at", "guest", "save", "migrate", "administer"),
    ("queued", "by", "at", "guest", "save", "change"),
    ("queued", "at", "idle", "freeze", "requeue", "save", "enter", "change"),
    ("at", "now", "inside", "idle", "enter", "change"),
    ("stack", "freeze", "parts", "repair", "change"),
    ("by", "at", "parts", "change", "administer"),
)
_ORDINARY = ("queued", "at", "command", "freeze", "shared", "plain", "anywhere", "change")


class Tastes:
    def __init__(self, dice):
        self._dice = dice
        self._weights = defaultdict(lambda: dice.choice([0, 1, 1, 3]))
        self._weights |= dict.fromkeys(_ORDINARY, 3) | dict.fromkeys(dice.choice(_THEMES), 10)

    def among(self, *names):
        return self._dice.choices(names, [self._weights[each] for each in names])[0]

    def pick(self, **choices):
        return choices[self.among(*choices)]
