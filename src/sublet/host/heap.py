"""Giving memory that has been freed back to the system."""

import asyncio
import ctypes
import time

LOOK_AGAIN_S = 2.0

_QUIET_CPU_S = 0.1


async def trim_when_quiet() -> None:
    """glibc keeps whatever is freed below something in use, so each burst of requests would leave more.

    Trimming holds up all else that allocates, so it waits for a lull. Other C libraries need none.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
    trimmed_s = looked_s = time.process_time()
    while True:
        await asyncio.sleep(LOOK_AGAIN_S)
        used_s = time.process_time()
        if used_s - looked_s < _QUIET_CPU_S < used_s - trimmed_s:
            trim(0)
            trimmed_s = used_s
        looked_s = used_s
