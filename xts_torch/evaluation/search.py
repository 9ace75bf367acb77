"""Search for the smallest regions that carry a class."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from xts_torch.core.regions import Region
from xts_torch.evaluation.swaps import Events, Swaps, at_events, event_widths

Span = tuple[int, int]

ENOUGH = 0.9  # the transfer that a region must keep
_N_PAIRS = 32
_SMALL = 0.5  # of a channel
_MATTERS = 0.25  # of the effect of the best channel, step or bin


@dataclass(frozen=True)
class Candidate:
    """A region, with its `size` as a share of its channels; 0 if the user chose it.

    Attributes:
        both_ways: For a moving event, whether the other classes have one too, which must go.
    """

    region: Region
    size: float = 0
    both_ways: bool = False


def candidates(swaps: Swaps) -> list[Candidate]:
    """Return the small regions that carry the class, the best first."""
    _, n_channels, n_steps = swaps.series.x.shape
    channels = _channels(swaps)

    def stretch(span: Span) -> Region:
        return dataclasses.replace(channels, steps=span)

    def band(span: Span) -> Region:
        return dataclasses.replace(
            channels, frequencies=(span[0] / n_steps, (span[1] - 1) / n_steps)
        )

    found = [_smallest(swaps, stretch, n_steps)]
    if found[0].size > 1 / 8:
        found += _event(swaps, channels, found[0].size)
    small = [one for one in found if one.size <= _SMALL]
    if swaps.series.valid is None:
        frequencies = _smallest(swaps, band, n_steps // 2 + 1)
        if frequencies.size <= _SMALL or (
            frequencies.region.bins(n_steps)[0] > 0 and not channels.channels
        ):
            small.append(frequencies)
    if not small and len(channels.channels or range(n_channels)) <= n_channels / 2:
        return [Candidate(channels, 1)]
    return sorted(small, key=lambda one: one.size)


def _channels(swaps: Swaps) -> Region:
    """Return the channels that matter, and as many more as the class needs."""
    if (n_channels := swaps.series.x.shape[1]) == 1:
        return Region()
    into, source = swaps.pairs(_N_PAIRS)
    before, after = (swaps.answers(rows, swaps.series.x[rows])[1].mean() for rows in (into, source))
    effects = torch.zeros(n_channels, device="cpu")
    for channel in range(n_channels):
        swap = Region([channel]).swap
        alone, without = (
            swaps.transfer(swap, into, source)[1],
            swaps.transfer(swap, source, into)[1],
        )
        effects[channel] = alone - without + float(after - before)
    order = effects.argsort(descending=True, stable=True).tolist()
    count = max(1, int((effects > _MATTERS * effects.max()).sum()))
    while count < n_channels:
        region = Region(sorted(order[:count]))
        if swaps.transfer(region.swap, *swaps.pairs(2 * _N_PAIRS))[0] >= ENOUGH:
            return region
        count += 1 + count // 4
    return Region()


def _smallest(swaps: Swaps, region: Callable[[Span], Region], n: int) -> Candidate:
    """Cut a span of `n` steps or bins down while it transfers, and then restore what matters."""
    start, stop = 0, n
    while stop - start > 1:
        pairs = swaps.pairs(_N_PAIRS)
        for cut in sorted({max(1, (stop - start) // part) for part in (2, 5, 10)}, reverse=True):
            spans = (start + cut, stop), (start, stop - cut)
            (share, _), span = max((swaps.transfer(region(s).swap, *pairs), s) for s in spans)
            if share >= ENOUGH:
                start, stop = span
                break
        else:
            break
    if stop - start <= _SMALL * n:
        start, stop = _grown(swaps, region, (start, stop), n)
    return Candidate(region((start, stop)), (stop - start) / n)


def _grown(swaps: Swaps, region: Callable[[Span], Region], span: Span, n: int) -> Span:
    """Add the neighbours that also speak for the class. A model could learn them in its place."""
    into, source = swaps.pairs(_N_PAIRS // 2)
    before = float(swaps.answers(into, swaps.series.x[into])[1].mean())

    def effect(start: int, stop: int) -> float:
        """Return the rise in log-odds for each step or bin."""
        return (swaps.transfer(region((start, stop)).swap, into, source)[1] - before) / (
            stop - start
        )

    ends, least = list(span), _MATTERS * effect(*span)
    for side, limit in ((0, 0), (1, n)):
        size = span[1] - span[0]
        while size and ends[side] != limit:
            further = min(n, max(0, ends[side] + (size if side else -size)))
            near, far = ends[side], (ends[side] + further + side) // 2
            # Its outer half must matter too, or the span would overshoot.
            parts = [sorted((near, further)), sorted((far, further))]
            if all(a == b or effect(a, b) > least for a, b in parts):
                ends[side] = further
                size = max(size, (ends[1] - ends[0]) // 3)
            else:
                size //= 2
    return ends[0], ends[1]


def _event(swaps: Swaps, channels: Region, fixed_size: float) -> list[Candidate]:
    """Return the narrowest moving event that transfers, if it is much smaller than a stretch."""
    (into, source), n_steps = swaps.pairs(_N_PAIRS), swaps.series.x.shape[-1]
    for both_ways in (False, True):
        events, best = locate(swaps, into, source, channels, both_ways), None
        for width in event_widths(n_steps):
            for one in events:
                one.narrow(width)
            if swaps.transfer(at_events(events, into, source), into, source)[0] >= ENOUGH:
                best = width, [at_events([one], into, source) for one in events]
            elif width < (best[0] if best else n_steps) / 3:
                break
        if best is None or best[0] > n_steps * fixed_size / 2.5:
            continue
        # It is no event of this class if other windows do as well, or if the receivers' own does.
        elsewhere = best[1][1] if both_ways else best[1][0]
        if swaps.transfer(elsewhere, into, source if both_ways else source.roll(1))[0] > 0.75:
            return []
        return [
            Candidate(dataclasses.replace(channels, width=best[0]), best[0] / n_steps, both_ways)
        ]
    return []


def locate(
    swaps: Swaps, into: torch.Tensor, source: torch.Tensor, channels: Region, both_ways: bool
) -> list[Events]:
    """Begin to look for an event in each source and, `both_ways`, in each receiver."""
    events = [Events(swaps, source, channels, 1)]
    return [*events, Events(swaps, into, channels, -1)] if both_ways else events
