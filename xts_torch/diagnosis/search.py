"""The search for the parts that carry an answer.

It has one score: the share that a part adds, less the share that a part of its size would add by
chance. The best part of any kind is taken, and that is repeated.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from xts_torch.core.names import Names
from xts_torch.diagnosis.causes import explains
from xts_torch.diagnosis.measure import Question, Trial
from xts_torch.diagnosis.spans import Span, SpanSearch
from xts_torch.parts import Event, Gaps, Length, Level, Noise, Part, Region, Scale, Slope
from xts_torch.parts.regions import Band
from xts_torch.parts.series import Series, spectrum

LEAST = 0.15  # the share that a part must add
PROPERTIES = (Level, Scale, Slope, Noise)
_MOST_FINDINGS = 3
_SEARCH_COST = 0.05  # a part that was searched for must beat a plain property by this much
_AS_MUCH = 0.1  # two shares that are closer than this cannot be told apart
_NEARLY = 0.2  # a cause may add this much less than its symptom
_STEADY = 0.75  # the strongest fifth of the steps holds 0.65 of white noise, and all of an event
_MOST_CHANNELS = 16  # that a part names, unless it takes all
_WIDEST_EVENT = 257


class Candidate(NamedTuple):
    """A part, the share that it adds, and the share that its size alone would add.

    Attributes:
        later: Parts that are found together with it. Both shares count them too.
    """

    part: Part
    adds: float
    chance: float
    later: tuple[Part, ...] = ()

    @property
    def score(self) -> float:
        return self.adds - self.chance


def findings(searched: Question, check: Trial, n: int) -> tuple[list[Part], str]:
    """Search some series for up to three parts, and keep those that a trial on others confirms.

    Args:
        n: The receivers of each side with which parts are ranked. Half as many find their edges.

    Returns:
        The parts; and what the model did, if it gave no answer for some of those that were tried.
    """
    rough = Trial(searched, n // 2)
    fine = Trial(searched, n)
    known: list[Part] = []
    total = 0.0
    for _ in range(_MOST_FINDINGS + 1):  # a round may only widen an earlier part
        if total >= 1 - LEAST or len(known) >= _MOST_FINDINGS:
            break
        for candidate in Round(rough, fine, known).best():
            parts = known
            for part in (candidate.part, *candidate.later):
                parts = _merged(parts, part, searched.sides().own)
            share = check.effect(parts).share
            added = share.value - total
            if added >= max(LEAST, candidate.chance + LEAST / 2) and share.low > total:
                known = parts
                total = share.value
                break
        else:
            break
    return known[:_MOST_FINDINGS], rough.failure or fine.failure


def kinds_tried(series: Series) -> list[str]:
    """Name what `findings` looks for in such series."""
    plain = [part.describe(Names()) for part in _plain_parts(series, None)]
    located = ["stretches", "bands of frequencies"]
    located += ["events that move"] if any(_event_widths(series.n_steps)) else []
    return plain + located + (["single channels"] if series.n_channels > 1 else [])


def _merged(known: list[Part], part: Part, series: Series) -> list[Part]:
    for k, earlier in enumerate(known):
        if both := earlier.merged(part, series):
            return [*known[:k], both, *known[k + 1 :]]
    return [*known, part]


def _plain_parts(series: Series, channels: Sequence[int] | None) -> list[Part]:
    """Return those that need no search. Of two that do equally well, the earlier explains both."""
    has_lengths = series.lengths is not None and len(series.lengths.unique()) > 1
    return [
        *([Length()] if has_lengths else []),
        *([Gaps(channels)] if Gaps(channels).of(series).gaps() is not None else []),
        *(kind(channels) for kind in PROPERTIES),
    ]


def _event_widths(n_steps: int) -> Iterator[int]:
    width = 3
    while width <= min(_WIDEST_EVENT, n_steps // 4):
        yield width
        width = 2 * width - 1


class Round:
    """The search for one more part, after the `known` ones."""

    def __init__(self, rough: Trial, fine: Trial, known: Sequence[Part]) -> None:
        self.rough = rough
        self.fine = fine
        self.known = known
        self.sides = fine.question.sides()
        self.series = Series.join([self.sides.own, self.sides.other])
        self.n_steps = self.series.n_steps

    def adds(self, *parts: Part) -> float:
        return self.fine.guide([*self.known, *parts]).mean - self.fine.guide(self.known).mean

    def covers(self, *parts: Part) -> float:
        before = self.rough.guide(self.known).covered
        return self.rough.guide([*self.known, *parts]).covered - before

    def best(self) -> Iterator[Candidate]:
        """Yield the best part; and then, in case that does not hold up, its whole channels."""
        ranked = self._properties()
        if not any(map(self._is_all, ranked)):
            ranked += self._located(max(LEAST, *(one.score for one in ranked)))
        best = self._chosen(sorted(ranked, key=lambda one: -one.score))
        if best.score >= LEAST:
            yield self._without_idle_channels(best)
        share = len(self.channels or ()) / self.series.n_channels
        whole = Candidate(Region(self.channels), self.held, share)
        if self.channels and share <= 0.5 and whole.score >= LEAST:
            yield whole

    def _is_all(self, candidate: Candidate) -> bool:
        """Tell whether the model reads just this. That says nothing of how data sets differ."""
        parts = [*self.known, candidate.part, *candidate.later]
        return self.fine.question.by_answer and self.fine.is_all_that_is_read(parts)

    def _chosen(self, ranked: list[Candidate]) -> Candidate:
        """Return the first, unless another adds as much and lies behind it.

        A spike raises the scale too, and a model may react to either. The spike is the finding.
        """
        best = ranked[0]
        rivals = [
            one for one in ranked if one.adds >= best.adds - _NEARLY and one.chance < one.adds / 2
        ]
        for rival in rivals:
            if rival.adds >= best.adds - _AS_MUCH and self._is_all(rival):
                return rival
        for rival in rivals[1:]:
            if explains(rival.part, best.part, self.sides):
                best = rival
        return best

    @cached_property
    def _ranked_channels(self) -> list[int]:
        """Halve the channels again and again, and follow only the halves that matter."""
        groups = [tuple(range(self.series.n_channels))]
        while any(len(group) > 1 for group in groups):
            halves = [half for g in groups for half in (g[: len(g) // 2], g[len(g) // 2 :]) if half]
            shares = {half: self.covers(Region(half)) for half in halves}
            ranked = sorted(halves, key=shares.__getitem__, reverse=True)[:_MOST_CHANNELS]
            least = max(0.02, shares[ranked[0]] / 8)
            groups = ranked[:1] + [half for half in ranked[1:] if shares[half] >= least]
        return [group[0] for group in groups]

    @cached_property
    def channels(self) -> tuple[int, ...] | None:
        """The channels in which to search; None is all of them."""
        n = self.series.n_channels
        order = self._ranked_channels
        counts = {k for k in (1, 2, 3, 4, 8, len(order)) if k <= len(order) and k < n}
        sets: list[tuple[int, ...] | None] = [tuple(sorted(order[:k])) for k in sorted(counts)]
        if not sets:
            return None

        def score(chosen: tuple[int, ...] | None) -> float:
            cost = len(chosen) * max(0.5 / n, 0.02) if chosen else 0.5
            return self.adds(Region(chosen)) - cost

        return max([*sets, None], key=score)

    @cached_property
    def held(self) -> float:
        """What those channels add as a whole."""
        if self.series.n_channels == 1:
            return 1 - self.fine.guide(self.known).mean
        return max(0, self.adds(Region(self.channels)))

    def _properties(self) -> list[Candidate]:
        first = tuple(self._ranked_channels[:1]) if self.series.n_channels > 1 else None
        parts = dict.fromkeys(
            part
            for channels in (first, self.channels)
            for part in _plain_parts(self.series, channels)
        )
        return [Candidate(part, self.adds(part), 0) for part in parts]

    def _located(self, to_beat: float) -> list[Candidate]:
        """Return the best stretch, event and band, as far as they have a hope."""
        span = self._stretches(to_beat).best()
        found = [*([self._stretch(span)] if span else []), *self._event()]
        is_located = bool(self.known) or any(one.score >= LEAST for one in found)
        for band in self._band(max([to_beat, *(one.score for one in found)])):
            # An event has slow waves too, but is none.
            if not (is_located and self._strongest_fifth(band.part) > _STEADY):
                found.append(band)
        most = max([to_beat, *(one.adds for one in found)])
        if span and found[0].score >= LEAST / 2 and found[0].adds >= most / 3:
            found += self._two_stretches(span, is_enough=most >= self.held - _SEARCH_COST)
        return found

    def _stretch_at(self, span: Span) -> Part:
        return Region(self.channels, steps=span)

    def _stretches(self, to_beat: float, *beside: Span) -> SpanSearch:
        """Return the search for a stretch, which may have to add to another."""
        others = [*map(self._stretch_at, beside)]
        return SpanSearch(
            lambda span: self.covers(*others, self._stretch_at(span)) - self.covers(*others),
            lambda span: self.held * (_SEARCH_COST + (span[1] - span[0]) / self.n_steps),
            (0, self.n_steps),
            to_beat,
        )

    def _stretch(self, *spans: Span) -> Candidate:
        """Return the first stretch, with what all of them add together."""
        search = self._stretches(0)
        chance = 0.0
        for start, stop in spans:
            # If as long a stretch anywhere else does as well, the place is no finding.
            width = stop - start
            starts = {0, (self.n_steps - width) // 2, self.n_steps - width}
            elsewhere = min(search.adds((k, k + width)) for k in starts)
            chance += max(search.chance((start, stop)), elsewhere)
        stretches = [*map(self._stretch_at, spans)]
        return Candidate(stretches[0], self.adds(*stretches), chance, tuple(stretches[1:]))

    def _two_stretches(self, span: Span, is_enough: bool) -> Iterator[Candidate]:
        """Look for two stretches that hold all, since a band or one span may pass for them."""
        pairs = [*self._around_a_hole(span)]
        if not (pairs or is_enough) and (second := self._stretches(LEAST, span).best()):
            pairs = [(span, second)]
        for first, second in pairs:
            for _ in range(3):  # each is seen best beside the other
                first, second = second, self._stretches(LEAST, second).refined(first)
            both = self._stretch(first, second)
            if both.adds >= self.held - LEAST and (first[1] < second[0] or second[1] < first[0]):
                yield both

    def _around_a_hole(self, span: Span) -> Iterator[tuple[Span, Span]]:
        """Yield both sides of an inner fifth of the span, if that adds nothing."""
        start, stop = span
        if (width := (stop - start) // 5) < 2:
            return
        holes = (start + k * (stop - start) // 5 for k in (1, 2, 3))
        pairs = [((start, hole), (hole + width, stop)) for hole in holes]
        best = max(pairs, key=lambda pair: self.covers(*map(self._stretch_at, pair)))
        if self.covers(*map(self._stretch_at, best)) >= 0.99 * self.covers(self._stretch_at(span)):
            yield best

    def _band(self, to_beat: float) -> Iterator[Candidate]:
        def band(span: Span) -> Part:
            low = span[0]
            high = span[1] - 1
            return Region(
                self.channels, frequencies=(low / 2 / self.n_steps, high / 2 / self.n_steps)
            )

        def chance(span: Span) -> float:
            # Slow waves are few, but hold nearly all that differs between two ordinary series.
            power = float(self._ordinary_power[:, span[0] : span[1]].sum(1).min())
            return self.held * (_SEARCH_COST + max(power, (span[1] - span[0]) / self.n_steps))

        search = SpanSearch(
            lambda span: self.covers(band(span)), chance, (1, self.n_steps), to_beat
        )
        if span := search.best():
            yield Candidate(band(span), self.adds(band(span)), chance(span))

    def _event(self) -> Iterator[Candidate]:
        """Patterns come from the data alone. The model is asked only about the clearest."""

        def chance(event: Event) -> float:
            return self.held * (_SEARCH_COST + 2 * event.width / self.n_steps)

        events = [
            event
            for width in _event_widths(self.n_steps)
            for event in Event(width, self.channels).candidates(self.sides)
        ]
        if events:
            best = max(events, key=lambda event: self.covers(event) - chance(event))
            yield Candidate(best, self.adds(best), chance(best))

    @cached_property
    def _ordinary_power(self) -> Tensor:
        """For each side, the share of each bin in what differs between two of its series."""
        power = torch.stack(
            [
                spectrum(self._differences(side, side)).abs().square().mean((0, 1))
                for side in (self.sides.own, self.sides.other)
            ]
        ).cpu()
        power[:, 0] = 0  # the level is a part of its own
        return power / power.sum(1, keepdim=True).clamp(min=1e-30)

    def _differences(self, series: Series, other: Series) -> Tensor:
        """Return what differs between pairs of series, in no channel's own unit."""
        n = min(32, len(series), len(other))
        region = Region(self.channels)
        unit = region.of(self.series).x.std((0, 2), keepdim=True)
        first, second = (region.of(side[:n]).signal().x for side in (series, other))
        return (first - second.roll(1, 0)) / unit.where(unit > 0, 1)

    def _strongest_fifth(self, band: Part) -> float:
        """Tell how much of what the sides differ by, in a band, lies in a fifth of the steps."""
        assert isinstance(band, Band)

        def power(series: Series, other: Series) -> Tensor:
            return band.waves(self._differences(series, other)).square().sort().values.mean((0, 1))

        own = self.sides.own
        other = self.sides.other
        within = min(power(own, own), power(other, other), key=lambda one: float(one.sum()))
        excess = (power(own, other) - within).clamp(min=0)
        return float(excess[-self.n_steps // 5 :].sum() / excess.sum().clamp(min=1e-30))

    def _without_idle_channels(self, candidate: Candidate) -> Candidate:
        parts = [candidate.part, *candidate.later]
        enough = candidate.adds * (1 - 0.1 / len(parts))
        for k, part in enumerate(parts):
            named = part.places(self.series) if part.channels or len(parts) > 1 else []
            for idle in (c for c in reversed(self._ranked_channels) if c in named):
                if rest := [c for c in parts[k].places(self.series) if c != idle]:
                    fewer = parts[k].on(rest, self.series)
                    if self.adds(*parts[:k], fewer, *parts[k + 1 :]) > enough:
                        parts[k] = fewer
        return candidate._replace(part=parts[0], later=tuple(parts[1:]))
