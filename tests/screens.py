"""A real terminal, as a person sees it."""

import fcntl
import os
import select
import termios

from tests.pools import until

PROMPT = "ready>"


class Screen:
    """A terminal in which a person has typed `sublet shell`."""

    def __init__(self, pool, *arguments, shell="/bin/sh"):
        (pool.folder / "profile").write_text(f"PS1='{PROMPT}'")
        self._keys, self._line = os.openpty()
        self._unread = b""
        self.resize(30, 100)
        self._usual = termios.tcgetattr(self._line)
        self.client = pool.spawn(
            "shell",
            *arguments,
            env={"SHELL": shell, "ENV": str(pool.folder / "profile")},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._line),
        )

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def until_shown(self, text):
        """What was shown before it."""

        def is_shown():
            if select.select([self._keys], [], [], 0)[0]:
                self._unread += os.read(self._keys, 1 << 16)
            return text.encode() in self._unread

        until(is_shown)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def ask(self, command):
        """The output of a command, typed at the prompt."""
        self.until_shown(PROMPT)
        self.type(f"{command}\r")
        self.until_shown(f"{command}\r\n")
        return self.until_shown("\r\n")

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._keys, (rows, columns))

    @property
    def is_as_usual(self):
        return termios.tcgetattr(self._line) == self._usual

    def close(self):
        os.close(self._keys)
        os.close(self._line)
