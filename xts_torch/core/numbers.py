"""Numbers in sentences, with the digits that tell them apart."""

import math
from itertools import combinations


def rounded(value: float, resolution: float) -> str:
    """Write a number so that its last digit is worth `resolution` or less."""
    if not (math.isfinite(value) and 0 < resolution < math.inf):
        return f"{value:g}"
    place = math.floor(math.log10(resolution) + 1e-9)
    value = round(value, -min(0, place)) + 0.0  # which turns -0.0 into 0.0
    if value and not -7 < place < 9:
        return f"{value:.{max(0, math.floor(math.log10(abs(value))) - place)}e}"
    return f"{value:,.{max(0, -place)}f}" if place > -7 else "0"


def told_apart(*values: float, digits: int = 2) -> list[str]:
    """Write numbers with so many `digits` of the largest, and more if two would look alike."""
    gaps = [abs(a - b) / 2 for a, b in combinations(values, 2) if a != b]
    resolution = min([max(map(abs, values)) / 10 ** (digits - 1), *gaps])
    return [rounded(value, resolution) for value in values]


def trimmed(number: str) -> str:
    """Leave out the zeros after a number's last decimal, as one does for an exact value."""
    return number.rstrip("0").rstrip(".") if "." in number and "e" not in number else number


def percent(share: float) -> str:
    """Write a share in whole percent. Only none is 0%, and only all is 100%."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{round(100 * share)}%"
