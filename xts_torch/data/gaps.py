"""Where rows are missing in a column of times.

There is one rule. Each row has a slot on an even grid, and its stamp lies near that slot: off by
jitter, by a coarse clock's rounding, or by a holiday. A gap is a step after which the stamps stay
further off than those can explain. Time in which nothing is ever recorded, such as a night or a
weekend, does not count.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import TIME_UNITS, time_unit
from xts_torch.core.numbers import trimmed
from xts_torch.data.recording import Array
from xts_torch.data.times import UNEVEN, Clock

_AROUND = np.arange(5)  # stamps on either side, which tell a gap from one late stamp
# How far the stamps may move, in steps. Three lost rows always move them by over 1.33.
_LEAST_SLACK = 0.3
_MOST_SLACK = 1.25
_HOLIDAYS = 2.5
_COARSEST = 60  # seconds in a tick; stamps on the hour were not rounded to it
_MOST_FITTED = 200_000  # rows that show whether stamps were rounded


class Gaps(NamedTuple):
    """The steps `(R - 1,)` that no window may cross, and the sampling rate in Hz.

    Attributes:
        to_keep: The `max_gap` under which there is no gap. `to_drop` is one that keeps them.
    """

    steps: Array
    rate: float | None
    to_keep: str = ""
    to_drop: str = ""


def find_gaps(clock: Clock, within: Array, max_gap: Any) -> Gaps:
    """Find the gaps of a clock that is in order. `within` marks the steps within a series."""
    steps = np.diff(clock.ticks)
    if steps.min(where=within, initial=steps.max()) == steps.max(where=within, initial=0):
        gaps = np.zeros_like(within)
        step = float(steps[within.argmax()])
    else:
        gaps, step = _by_the_rule(clock, within)
    rate = clock.second / step if clock.is_timed else None
    if max_gap is not None:
        return Gaps(within & (steps > _in_ticks(max_gap, clock) * (1 + 1e-9)), rate)
    if not gaps.any():
        return Gaps(gaps, rate)
    longest = (steps.max(where=among, initial=0) for among in (within, within & ~gaps))
    return Gaps(gaps, rate, *(_as_max_gap(float(length), clock) for length in longest))


def _by_the_rule(clock: Clock, within: Array) -> tuple[Array, float]:
    """Return the gaps, and the usual step."""
    ticks = clock.ticks
    least = _LEAST_SLACK
    step = _median_step(np.diff(ticks)[within])
    if clock.is_timed:
        idle = np.maximum(*(_idle_time(clock, within, step, n_days) for n_days in (1, 7)))
        ticks = ticks - np.append(0, idle.cumsum())
        if idle.any() and round(step / clock.second / TIME_UNITS["days"], 1) == 1:
            least = _HOLIDAYS
    steps = np.diff(ticks)
    tick = _tick(steps[within])
    if tick > 0.7 * step:  # so a long step is either a lost row or the clock's rounding
        tick = step * _MOST_SLACK if is_rounded(clock, within) else 0
    gaps = np.zeros_like(within)
    for _ in range(3):  # the step and the gaps each settle the other
        uneven = np.flatnonzero(within & ((steps > UNEVEN * step) | (steps < step / UNEVEN)))
        later, earlier, is_surrounded = _shifts(ticks, within, uneven, step)
        # Lost rows only lengthen a step, so the short ones show how far stamps scatter.
        scatter = (1 - steps[uneven[earlier < _LEAST_SLACK]] / step).max(initial=0)
        slack = max(scatter, tick / step) + 0.1
        # Ten stamps hardly ever lie at the two ends of their jitter, as one or two may.
        slack = slack - 0.4 * max(0, scatter - 3 * tick / step) * is_surrounded
        slack = slack.clip(_LEAST_SLACK, _MOST_SLACK)
        gaps[:] = False
        gaps[uneven] = (later > np.maximum(slack, least)) | (earlier > slack)
        is_usual = within & ~gaps & (steps < 1.5 * step if least == _HOLIDAYS else True)
        before = step
        step = float(steps.mean(where=is_usual)) if is_usual.any() else step
        if abs(step - before) < 0.01 * step:
            break
    return gaps, step


def _median_step(steps: Array) -> float:
    return float(np.quantile(steps[steps > 0], 0.5, method="lower"))


def _tick(steps: Array) -> float:
    """Return the largest unit in which all steps are whole numbers."""
    if steps.dtype.kind != "f":
        return float(np.gcd.reduce(steps[:_MOST_FITTED]))
    unit = 10.0 ** (math.floor(math.log10(_median_step(steps))) - 3)
    return unit * float(np.gcd.reduce(np.rint(steps[:_MOST_FITTED] / unit).astype(np.int64)))


def _shifts(ticks: Array, within: Array, places: Array, step: float) -> tuple[Array, ...]:
    """Return by how many steps all stamps after each place lie later, and earlier, than before.

    The third array tells whether the series has five stamps on either side of the place.
    """
    edges = np.concatenate([[0], np.flatnonzero(~within) + 1, [len(ticks)]])
    series = np.searchsorted(edges, places, "right")[:, None]
    at = places[:, None]
    before, after = (
        (ticks[rows] - ticks[at]) / step - (rows - at)
        for rows in (
            np.maximum(at - _AROUND, edges[series - 1]),
            np.minimum(at + 1 + _AROUND, edges[series] - 1),
        )
    )
    room = np.minimum(at + 1 - edges[series - 1], edges[series] - 1 - at)[:, 0]
    return after.min(1) - before.max(1), before.min(1) - after.max(1), room >= len(_AROUND)


def is_rounded(clock: Clock, within: Array) -> bool:
    """Tell whether stamps a few ticks apart follow an even grid, so that a clock rounded them.

    Lost rows would come at random, and lead the stamps away from any grid.
    """
    ticks = clock.ticks[:_MOST_FITTED]
    within = within[: _MOST_FITTED - 1]
    steps = np.diff(ticks)
    if not (steps[within] > 0).any():
        return False
    tick = _tick(steps[within])
    counts = np.rint(steps / tick)
    if (clock.is_timed and tick > _COARSEST * clock.second) or np.median(counts[within]) > 3:
        return False
    rough = steps.mean(where=within & (counts <= 2 * np.median(counts[within]) + 1))
    long = np.flatnonzero(within & (counts > 2))
    is_near = within.copy()
    is_near[long] = _shifts(ticks, within, long, max(tick, rough))[0] <= _MOST_SLACK
    n_long, n_repeated = ((is_near & flags).sum() for flags in (counts > 1, counts == 0))
    if n_long < (1 if n_repeated else 3):
        return False
    firsts = np.append(0, np.flatnonzero(~is_near) + 1)

    def width(step: float) -> float:
        offsets = np.append(0, (counts - step) * is_near).cumsum()
        spans = np.maximum.reduceat(offsets, firsts) - np.minimum.reduceat(offsets, firsts)
        return float(spans.max())

    best = minimize_scalar(width, bounds=(1, 4), options={"xatol": 1e-8})
    # Jitter widens the band, and more than a little of it makes stamps repeat.
    jitter = 2 * best.x / 3 if n_repeated else min(2 * best.x / 3, 3 * (best.x - 1))
    return bool(best.fun <= 1.05 + jitter)


def _idle_time(clock: Clock, within: Array, step: float, n_days: int) -> Array:
    """Return how much of each step is a time of the day or week that never has a row."""
    day = round(TIME_UNITS["days"]) * clock.second
    period = n_days * day
    steps = np.diff(clock.ticks)
    idle = np.zeros_like(steps)
    long = np.flatnonzero(within & (steps > UNEVEN * step))
    if 2 * step > period or not len(long):
        return idle
    phases = np.unique(clock.ticks % period)
    lengths = np.diff(phases, append=phases[0] + period)
    is_pause = lengths > UNEVEN * step
    for start, length in zip(phases[is_pause], lengths[is_pause], strict=True):
        wait = (start - clock.ticks[long]) % period
        n_passed = (steps[long] - wait - 1) // period + 1
        # A pause has to recur, and a short one more often. But one weekend is enough.
        # 1 January 1970 was a Thursday.
        is_weekend = n_days == 7 and (start // day, (start + length) // day) == (1, 4)
        n_seen = ((n_passed == 1) & (steps[long] < period)).sum()
        if is_weekend or n_seen >= (2 if length > period / 6 else 4):
            idle[long] += n_passed * (length - round(step))
    return idle


def _in_ticks(max_gap: Any, clock: Clock) -> float:
    try:
        is_number = isinstance(max_gap, int | float) or str(max_gap).replace(".", "").isdecimal()
        length = float(max_gap) if is_number else pd.Timedelta(max_gap).total_seconds()
    except ValueError:
        length = 0
    if not length > 0 or not (is_number or clock.is_timed):
        problem = f"expected a positive number, or for dates a span such as '5min', got {max_gap!r}"
        raise DefinitionError(problem, ("max_gap",))
    return length * (clock.second if clock.is_timed else 1)


def _as_max_gap(length: float, clock: Clock) -> str:
    """Write a value for `max_gap` that is just long enough."""
    unit = time_unit(length / clock.second) if clock.is_timed else ""
    value = length / (clock.second * TIME_UNITS[unit] if unit else 1)
    written = trimmed(f"{math.ceil(value * 1000 - 1e-6) / 1000:.3f}")
    return f"'{written} {unit}'" if unit else written if value >= 0.1 else repr(value)
