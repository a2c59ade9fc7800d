"""Numbers as people type and read them."""

import re
from decimal import Decimal

_SCALES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_COUNT = re.compile(r"([+-]?\d[\d_]*(?:\.\d*)?(?:E[+-]?\d{1,2})?)\s*([KMBGT]?)")


def parse_count(value: object) -> int:
    """A whole number written as 2000, 2_000, 2e3 or 2k. Raises ValueError for anything else."""
    match = _COUNT.fullmatch(str(value).strip().upper())
    number = Decimal(match[1]) * _SCALES[match[2]] if match else None
    if number is None or number != int(number):
        raise ValueError(f"expected a whole number such as 2000, 2e3 or 2k, not {value!r}")
    return int(number)


def counted(count: int, noun: str) -> str:
    """1 step, or 2,000 steps."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def short_count(count: float) -> str:
    """98511616 as 98.5M."""
    for suffix in "TBMK":
        if count >= _SCALES[suffix] * 0.9995:
            return f"{count / _SCALES[suffix]:.3g}{suffix.replace('K', 'k')}"
    return f"{count:.0f}"


def short_bytes(count: float) -> str:
    """394046464 as 394 MB."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g} {unit}"
    return f"{count:.0f} B"


def short_duration(seconds: float) -> str:
    """5400 as 1.5 h."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds:.0f} s"
