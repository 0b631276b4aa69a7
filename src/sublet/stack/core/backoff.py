"""How long to wait after a failure."""

import zlib

_FIRST_MS = 500
_MOST_MS = 120_000


def backoff_ms(failures: int, seed: str) -> int:
    """It doubles with each failure. Up to a quarter comes off, by the seed, so that retries spread out."""
    full_ms = min(_FIRST_MS << min(failures - 1, 16), _MOST_MS)
    return full_ms - zlib.crc32(f"{seed}/{failures}".encode(errors="replace")) % (full_ms // 4)
