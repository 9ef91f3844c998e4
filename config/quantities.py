"""Sizes and durations, read as people type them and written as people read them."""

import re
from decimal import Decimal

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i)?)?(?:b|bytes?)?", re.IGNORECASE)
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes. `MB` and `M` count in thousands, `MiB` and `Mi` in 1,024s. Raises ValueError."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size; write one such as 512MiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_duration(text: str) -> float:
    """Seconds, from `30s`, `1m30s`, `2 hours` or a bare number of seconds. Raises ValueError."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    parts = _DURATION_PART.findall(plain)
    if not parts or _DURATION_PART.sub("", plain) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write one such as 30s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f} {unit}" if size < 100 and unit != "B" else f"{size:.0f} {unit}"
