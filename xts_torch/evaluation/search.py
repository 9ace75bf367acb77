"""Search for the smallest regions that carry a class."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.regions import Region
from xts_torch.predict.prepared import BatchModel, PreparedModel

Swap = Callable[[Tensor, Tensor], Tensor]  # (x, other) -> x with a part from other
Span = tuple[int, int]

ENOUGH = 0.9  # the transfer that a region must keep
_AS_WELL = 0.75  # the transfer at which something else does about as well
_N_PAIRS = 32
_SHRINK = 0.7  # from one width of a moving event to the next
_SMALL, _LONGEST_EVENT = 0.5, 0.2  # of a channel
_MATTERS = 0.25  # of the effect of the best channel, step or bin
_STANDS_OUT = 4  # times the power of the other series
_SHARP = 0.75  # of a band's power, in three bins; any tone has over 0.85 there


@dataclass(frozen=True)
class Swaps:
    """Series with their predicted `classes` `(N,)`, and the class that is looked at.

    Attributes:
        boundary: Where a real output divides into its two classes.
    """

    model: PreparedModel
    series: Batch
    classes: Tensor
    boundary: Tensor
    target: int
    rng: np.random.Generator

    def __getitem__(self, rows: Tensor) -> "Swaps":
        return dataclasses.replace(self, series=self.series[rows], classes=self.classes[rows])

    @property
    def members(self) -> Tensor:
        """The rows of the class."""
        return (self.classes == self.target).nonzero()[:, 0]

    @property
    def others(self) -> Tensor:
        return (self.classes != self.target).nonzero()[:, 0]

    def drawn(self, rows: Tensor, n: int) -> Tensor:
        """Draw `n` of the rows. None comes again before all have come."""
        turns = [self.rng.permutation(len(rows)) for _ in range(-(-n // len(rows)))]
        return rows[torch.from_numpy(np.concatenate(turns)[:n]).to(rows.device)]

    def pairs(self, n: int) -> tuple[Tensor, Tensor]:
        """Draw series of other classes to receive a region, and series of the class to give it."""
        return self.drawn(self.others, n), self.drawn(self.members, n)

    def filled(self, rows: Tensor) -> Tensor:
        """Return those series, repeated in place of any padding."""
        part = self.series[rows]
        return part.continued(part.x, part.x.shape[-1])

    def answers(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes, and the target's log-odds, with `x` in place of those rows."""
        model = BatchModel(self.model, self.series[rows])
        outputs = model.in_passes(x, self.model.widened(self.model.rows))
        odds = self.model.log_odds(outputs, rows.new_full((len(x),), self.target))
        if not self.model.kind.has_classes:
            odds = odds if self.target else -odds
        return self.model.kind.classes(outputs, self.boundary), odds

    def moved(self, swap: Swap, into: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the answers for the series `into`, after each takes a part from its `source`."""
        return self.answers(into, swap(self.series.x[into], self.filled(source)))

    def transfer(self, swap: Swap, into: Tensor, source: Tensor) -> tuple[float, float]:
        """Return the share that then have the class, and their mean log-odds."""
        classes, odds = self.moved(swap, into, source)
        return float((classes == self.target).float().mean()), float(odds.mean())


def event_widths(n_steps: int, least: int = 1) -> list[int]:
    """Return the widths through which the search for an event narrows, down to `least`."""
    widths = [n_steps]
    while widths[-1] > least:
        widths.append(max(least, int(_SHRINK * widths[-1])))
    return widths[1:]


class Events:
    """A window in each of some series, which narrows round what speaks most for a class.

    That is judged with the window set into the median of the opposite series, and so without a
    look at the series that it will be moved into.

    Args:
        sign: 1 for series of the class, and -1 for the others.
    """

    def __init__(self, swaps: Swaps, rows: Tensor, channels: Region, sign: int) -> None:
        self.swaps, self.rows, self.sign = swaps, rows.unique(), sign
        self.x = swaps.filled(self.rows)
        opposite = swaps.filled(swaps.others if sign > 0 else swaps.members)
        self._median = opposite.sort(0).values[len(opposite) // 2]
        self._channels = channels.channel_mask(self.x.shape[1], self.x.device)[:, None]
        self.starts, self.width = torch.zeros_like(self.rows), self.x.shape[-1]

    def narrow(self, width: int) -> None:
        """Keep the best of the first, the middle and the last `width` steps of each window."""
        spare = self.width - width
        starts = torch.stack([self.starts + shift for shift in sorted({0, spare // 2, spare})])
        series = self.x.where(self._marks(starts, width), self._median)
        odds = self.swaps.answers(self.rows, series.flatten(0, 1))[1].view(len(starts), -1)
        self.starts, self.width = starts.gather(0, (self.sign * odds).argmax(0)[None])[0], width

    def marks(self, rows: Tensor) -> Tensor:
        """Mark the windows of any rows, as `(N, C, T)`. A row that it does not hold has none."""
        places = torch.searchsorted(self.rows, rows).clamp(max=len(self.rows) - 1)
        is_held: Tensor = self.rows[places] == rows
        return self._marks(self.starts[places], self.width) & is_held.view(-1, 1, 1)

    def _marks(self, starts: Tensor, width: int) -> Tensor:
        offsets = torch.arange(self.x.shape[-1], device=starts.device) - starts[..., None, None]
        marked: Tensor = (offsets >= 0) & (offsets < width) & self._channels
        return marked


def at_events(events: list[Events], into: Tensor, source: Tensor) -> Swap:
    """Return the swap that moves each source's event in, and the receiver's own out."""
    marked = torch.stack([one.marks(rows) for one in events for rows in (into, source)]).any(0)
    return lambda x, other: other.where(marked, x)


@dataclass(frozen=True)
class Candidate:
    """A region, with its `size` as a share of its channels; 0 if the user chose it.

    Attributes:
        signs: Who has a moving event: 1 stands for the class, and -1 for the other classes.
        is_absent: Whether the class is marked by lacking what the others have there.
        is_steady: Whether it is a band whose waves last the whole series.
        tone: The one frequency that a band is about, if the rest of it is that tone's leakage.
    """

    region: Region
    size: float = 0
    signs: tuple[int, ...] = ()
    is_absent: bool = False
    is_steady: bool = False
    tone: Region | None = None

    @classmethod
    def given(cls, region: Region) -> "Candidate":
        return cls(region, 0, (1,) if region.width else ())


def candidates(swaps: Swaps) -> list[Candidate]:
    """Return the small regions that carry the class, the best first."""
    channels, n_channels = _channels(swaps), swaps.series.x.shape[1]
    found = _places(swaps, channels)
    if swaps.series.valid is None:
        found += _band(swaps, channels, found[0] if found else None)
    if not found and len(channels.channels or range(n_channels)) <= n_channels / 2:
        return [Candidate(channels, 1)]
    return sorted(found, key=partial(_rank, swaps)) if len(found) > 1 else found


def _rank(swaps: Swaps, one: Candidate) -> tuple[bool, bool, bool, bool]:
    """Return what decides between regions that all carry the class. False comes first.

    A steady tone is best, even if the model reads only a stretch of it. Next is a region outside
    which the model reads nothing. A band that is not steady comes last, since a stretch or an event
    has slow waves of its own.
    """
    band = one.region.frequencies
    is_tone = one.is_steady and band is not None and band[0] > 0
    return not is_tone, _reads_more(swaps, one.region), not one.is_steady, band is not None


def _places(swaps: Swaps, channels: Region) -> list[Candidate]:
    """Return the stretch and the moving event that transfer, if they are small; smallest first."""
    n_steps = swaps.series.x.shape[-1]

    def stretch(span: Span) -> Region:
        return dataclasses.replace(channels, steps=span)

    start, stop = _grown(swaps, stretch, _cut(swaps, stretch, (0, n_steps)), (0, n_steps))
    found = [Candidate(stretch((start, stop)), (stop - start) / n_steps)]
    if found[0].size > 1 / 8:
        found = _event(swaps, channels, found[0].size) + found
    return [one for one in found if one.size <= _SMALL]


def _band(swaps: Swaps, channels: Region, place: Candidate | None) -> list[Candidate]:
    """Return the narrowest band that transfers. A wide one counts only if it is fast noise."""
    n_steps = swaps.series.x.shape[-1]
    n_bins = n_steps // 2 + 1

    def band(span: Span) -> Region:
        frequencies = span[0] / n_steps, (span[1] - 1) / n_steps
        return dataclasses.replace(channels, frequencies=frequencies)

    # The slowest waves hold a series' shape, and could make up for half of a wide band.
    fast = max(1, n_bins // 10), n_bins
    is_fast = swaps.transfer(band(fast).swap, *swaps.pairs(_N_PAIRS))[0] >= ENOUGH
    limits = fast if is_fast else (0, n_bins)
    span = _cut(swaps, band, limits)
    # A few unusual series can keep a band wide, though a line in it carries all the others.
    line = _cut(swaps, band, span, _AS_WELL, parts=(2,))
    is_line = line[1] - line[0] <= min(2, (span[1] - span[0]) // 4)
    own, other = _power(swaps, channels)
    span = line if is_line else _grown(swaps, band, span, limits)
    peak = _peak(span, own, other)
    start, stop = span if peak is None else _with_leakage(span, peak, own, other)
    region, size = band((start, stop)), (stop - start) / n_bins
    if size > _SMALL and not (is_fast and _is_noise(swaps, region)):
        return []
    in_class, in_others = (power[:, start:stop].sum(1) for power in (own, other))
    is_absent = start > 0 and bool(_STANDS_OUT * in_class.median() < in_others.quantile(0.1))
    is_steady = place is None or _is_steady(swaps, region, place)
    tone = None if peak is None else band((peak, peak + 1))
    return [Candidate(region, size, is_absent=is_absent, is_steady=is_steady, tone=tone)]


def _power(swaps: Swaps, channels: Region) -> tuple[Tensor, Tensor]:
    """Return the spectra `(N, bins)` of those channels: in the class, and in the other series."""
    x = swaps.series.x[:, list(channels.channels or range(swaps.series.x.shape[1]))]
    power = torch.fft.rfft(x).abs().square().sum(1)
    return power[swaps.members], power[swaps.others]


def _peak(span: Span, own: Tensor, other: Tensor) -> int | None:
    """Return the bin of the class's tone, if such a tone holds most of a band's excess power."""
    in_class, in_others = (power[:, slice(*span)].median(0).values for power in (own, other))
    excess = (in_class - in_others).clamp(min=0)
    k = int(excess.argmax())
    is_sharp = excess[max(0, k - 1) : k + 2].sum() > _SHARP * excess.sum()
    is_tone = span[0] > 0 and is_sharp and in_class[k] > _STANDS_OUT * in_others[k]
    return span[0] + k if is_tone else None


def _with_leakage(span: Span, peak: int, own: Tensor, other: Tensor) -> Span:
    """Add the bins that a tone leaks into. A model could learn those in its place."""
    (start, stop), n_bins = span, own.shape[1]
    stands_out = (own.median(0).values > _STANDS_OUT * other.median(0).values).tolist()
    lowest, highest = max(1, peak - n_bins // 8), min(n_bins, peak + 1 + n_bins // 8)
    while start > lowest and stands_out[start - 1]:
        start -= 1
    while stop < highest and stands_out[stop]:
        stop += 1
    return start, stop


def _reads_more(swaps: Swaps, region: Region) -> bool:
    """Tell whether anything outside a fixed region moves the model's output."""
    if region.width:
        return True
    if region.steps:
        start, stop = region.steps
        spare = (stop - start) // 2 + 1  # the search may have cut a little too much
        region = dataclasses.replace(region, steps=(max(0, start - spare), stop + spare))
    into, source = swaps.pairs(_N_PAIRS)
    x, other = swaps.series.x[into], swaps.filled(source)
    own, kept, whole = (swaps.answers(into, one)[1] for one in (x, region.swap(other, x), other))
    return bool((kept - own).abs().mean() > 0.02 * (whole - own).abs().mean())


def _is_steady(swaps: Swaps, band: Region, place: Candidate) -> bool:
    """Tell whether a band's waves last the whole series, and do not just come from that place.

    Then the class has far more of them all round the place too, or those outside it transfer.
    """
    (into, source), n_steps = swaps.pairs(_N_PAIRS), swaps.series.x.shape[-1]
    bins, blank = band.bins(n_steps), torch.zeros_like(swaps.series.x[into])
    if place.is_absent or (bins[0] <= 1 and len(bins) > 3):  # the second is a series' shape
        return False
    events = locate(swaps, into, source, place)
    swap = at_events(events, into, source) if events else place.region.swap
    margin = max(2, n_steps // 25)
    outside = 1 - torch.max_pool1d(swap(blank, blank + 1), 2 * margin + 1, 1, margin)
    x, receivers = swaps.filled(source), swaps.series.x[into]
    own, other = (band.swap(blank, one * outside).square().sum(1) for one in (x, receivers))
    if bins[0] > 0 and _stands_out_throughout(own, other, outside.amin(1)):
        return True
    share = outside.mean(-1, keepdim=True).clamp(min=1 / n_steps)
    # Waves that are longer than the place would carry its content out of it.
    if bins[-1] * (1 - share.min()) < 1:
        x = x.where(outside > 0, (x * outside).mean(-1, keepdim=True) / share)
        outside, share = torch.ones_like(outside), torch.ones_like(share)
    waves = band.swap(blank, x) * outside
    trials = _with_random_phases(swaps, waves / share.sqrt()), waves
    return any(_carries(swaps, band, into, one) for one in trials)


def _stands_out_throughout(own: Tensor, other: Tensor, steps: Tensor) -> bool:
    """Tell whether a power `(N, T)` far exceeds the other, and is spread over most `steps`."""
    count = steps.sum(1).clamp(min=1)
    mean, other_mean = ((power * steps).sum(1) / count for power in (own, other))
    spread = ((own > mean[:, None] / 4) * steps).sum(1) / count
    return bool(mean.median() > _STANDS_OUT * other_mean.median() and spread.median() > 0.55)


def _is_noise(swaps: Swaps, band: Region) -> bool:
    """Tell whether a band carries the class by its power alone."""
    into, source = swaps.pairs(_N_PAIRS)
    return _carries(swaps, band, into, _with_random_phases(swaps, swaps.filled(source)))


def _with_random_phases(swaps: Swaps, x: Tensor) -> Tensor:
    spectrum = torch.fft.rfft(x)
    angles = swaps.rng.uniform(0, 2 * np.pi, (len(x), 1, spectrum.shape[-1]))
    angles[..., 0] = 0  # the level has no phase
    turns = torch.from_numpy(np.exp(1j * angles)).to(spectrum)
    spread: Tensor = torch.fft.irfft(spectrum * turns, x.shape[-1])
    return spread


def _carries(swaps: Swaps, band: Region, into: Tensor, waves: Tensor) -> bool:
    classes = swaps.answers(into, band.swap(swaps.series.x[into], waves))[0]
    return bool((classes == swaps.target).float().mean() >= _AS_WELL)


def _channels(swaps: Swaps) -> Region:
    """Return the channels that matter, and as many more as the class needs."""
    if (n_channels := swaps.series.x.shape[1]) == 1:
        return Region()
    into, source = swaps.pairs(_N_PAIRS)
    before, after = (swaps.answers(rows, swaps.series.x[rows])[1].mean() for rows in (into, source))
    effects = torch.zeros(n_channels, device="cpu")
    for channel in range(n_channels):
        swap = Region([channel]).swap
        alone = swaps.transfer(swap, into, source)[1]
        without = swaps.transfer(swap, source, into)[1]
        effects[channel] = alone - without + float(after - before)
    order = effects.argsort(descending=True, stable=True).tolist()
    count = max(1, int((effects > _MATTERS * effects.max()).sum()))
    while count < n_channels:
        region = Region(sorted(order[:count]))
        if swaps.transfer(region.swap, *swaps.pairs(2 * _N_PAIRS))[0] >= ENOUGH:
            return region
        count += 1 + count // 4
    return Region()


def _cut(
    swaps: Swaps,
    region: Callable[[Span], Region],
    span: Span,
    least: float = ENOUGH,
    parts: tuple[int, ...] = (2, 5, 10),
) -> Span:
    """Cut a half, a fifth or a tenth from a span of steps or bins, as long as it transfers."""
    start, stop = span
    while stop - start > 1:
        pairs = swaps.pairs(_N_PAIRS)
        for cut in sorted({max(1, (stop - start) // part) for part in parts}, reverse=True):
            spans = (start + cut, stop), (start, stop - cut)
            (share, _), span = max((swaps.transfer(region(s).swap, *pairs), s) for s in spans)
            if share >= least:
                start, stop = span
                break
        else:
            break
    return start, stop


def _grown(swaps: Swaps, region: Callable[[Span], Region], span: Span, limits: Span) -> Span:
    """Add the neighbours that also speak for the class. A model could learn them in its place."""
    if span[1] - span[0] > _SMALL * limits[1]:
        return span
    into, source = swaps.pairs(_N_PAIRS // 2)
    before = float(swaps.answers(into, swaps.series.x[into])[1].mean())

    def effect(start: int, stop: int) -> float:
        """Return the rise in log-odds for each step or bin."""
        after = swaps.transfer(region((start, stop)).swap, into, source)[1]
        return (after - before) / (stop - start)

    ends, least = list(span), _MATTERS * effect(*span)
    for side, limit in enumerate(limits):
        size = span[1] - span[0]
        while size and ends[side] != limit:
            further = min(limits[1], max(limits[0], ends[side] + (size if side else -size)))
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
    signs: tuple[int, ...]
    for signs in ((1,), (1, -1)):
        events, best = locate(swaps, into, source, Candidate(channels, 0, signs)), None
        for width in event_widths(n_steps):
            for one in events:
                one.narrow(width)
            if swaps.transfer(at_events(events, into, source), into, source)[0] >= ENOUGH:
                best = width, [at_events([one], into, source) for one in events]
            elif width < (best[0] if best else n_steps) / 3:
                break
        if best is None or best[0] > n_steps * min(_LONGEST_EVENT, fixed_size / 2.5):
            continue
        region, size = dataclasses.replace(channels, width=best[0]), best[0] / n_steps
        if signs == (1,) and swaps.transfer(best[1][0], into, source.roll(1))[0] > _AS_WELL:
            break  # any other window does as well
        if signs == (1, -1) and swaps.transfer(best[1][1], into, source)[0] > _AS_WELL:
            signs = (-1,)  # the class only lacks the others' event
        if _survive_shifts(swaps, source if 1 in signs else into):
            return [Candidate(region, size, signs, is_absent=signs == (-1,))]
        break
    return []


def _survive_shifts(swaps: Swaps, rows: Tensor) -> bool:
    """Tell whether most series keep their answer when shifted, as an event's would."""
    x, shift = swaps.filled(rows), int(swaps.series.lengths.min()) // 5
    answers = swaps.answers(rows, torch.cat([x.roll(shift, -1), x.roll(-shift, -1)]))[0]
    return bool((answers == swaps.classes[rows].repeat(2)).float().mean() > 0.7)


def locate(swaps: Swaps, into: Tensor, source: Tensor, event: Candidate) -> list[Events]:
    """Find the event in each source, in each receiver or in both, as its `signs` say."""
    region, n_steps = event.region, swaps.series.x.shape[-1]
    events = [Events(swaps, source if sign > 0 else into, region, sign) for sign in event.signs]
    for width, one in itertools.product(event_widths(n_steps, region.width or n_steps), events):
        one.narrow(width)
    return events
