"""The one measure: how much more often the model gives an answer when a part comes from its side.

Receivers from both sides each get the part twice, once from a series of each side. Whatever damage
a swap does is in both, and cancels.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.tensors import HOST
from xts_torch.diagnosis.answers import Answered, NotMeasuredError
from xts_torch.parts.base import Part, Sides
from xts_torch.parts.series import Series

_Z = 1.959964
_N_SHOWN = 128  # series of each side, to describe and to draw


@dataclass(frozen=True)
class Question:
    """Why do the `members` get the answer `target` more often than the `others`?

    Attributes:
        members: Rows of `answered`, in a random order; and so are the `others`.
        boundary: Where a real output divides into its two answers.
        by_answer: Whether the model's own answers make the sides. Otherwise two data sets do.
    """

    answered: Answered
    target: int
    boundary: Tensor
    members: Tensor
    others: Tensor
    by_answer: bool = False

    @classmethod
    def about(cls, answered: Answered, target: int, boundary: Tensor) -> "Question":
        """Set the series that have this answer against the rest."""
        has_it = answered.model.kind.classes(answered.outputs, boundary) == target
        return dataclasses.replace(cls.between(answered, target, boundary, has_it), by_answer=True)

    @classmethod
    def between(
        cls, answered: Answered, target: int, boundary: Tensor, is_member: Tensor
    ) -> "Question":
        """Set any series against the rest."""
        rows = torch.randperm(len(answered), device=HOST)
        return cls(answered, target, boundary, rows[is_member[rows]], rows[~is_member[rows]])

    def halves(self) -> tuple["Question", "Question"]:
        """Return the same question for two halves of the series."""
        first, second = (
            dataclasses.replace(self, members=self.members[k::2], others=self.others[k::2])
            for k in (1, 0)
        )
        return first, second

    def sides(self, *words: str) -> Sides:
        series = self.answered.series
        return Sides(series[self.members[:_N_SHOWN]], series[self.others[:_N_SHOWN]], *words)

    def has_answer(self, outputs: Tensor) -> Tensor:
        return self.answered.model.kind.classes(outputs, self.boundary) == self.target

    def odds(self, outputs: Tensor) -> Tensor:
        """Return a number that rises smoothly towards the answer, and is about 0 at its edge."""
        model = self.answered.model
        if model.kind.has_classes:
            return model.log_odds(outputs, torch.full((len(outputs),), self.target, device=HOST))
        return (outputs[:, 0] - self.boundary) * (1 if self.target else -1)


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Rates(NamedTuple):
    """How many receivers of one side changed their answer.

    Attributes:
        moved: With the part from the opposite side.
        control: With the part from their own side.
        net: The difference.
    """

    moved: float
    control: float
    net: Estimate


@dataclass(frozen=True)
class Effect:
    """What some parts do together. All is NaN if the model gave no answer.

    Attributes:
        transfer: Among the receivers that did not have the answer.
        removal: Among those that had it.
        share: Among both.
        loss: How much accuracy, or R², is lost once the parts are shuffled among the series.
        failure: Why it was not measured, if it was not.
    """

    transfer: Rates
    removal: Rates
    share: Estimate
    loss: float
    failure: str = ""

    @classmethod
    def unmeasured(cls, why: str) -> "Effect":
        nothing = Estimate(math.nan, math.nan, math.nan)
        rates = Rates(math.nan, math.nan, nothing)
        return cls(rates, rates, nothing, math.nan, why)

    def reversed(self) -> "Effect":
        """Return the same for the other of two answers."""
        return dataclasses.replace(self, transfer=self.removal, removal=self.transfer)


class Guide(NamedTuple):
    """Two smooth stand-ins for the share, from the log-odds. The whole series has 1 of each.

    Attributes:
        mean: The mean difference that the source's side makes.
        covered: How much of each pair of sources' own difference arrives. Unlike the mean, it
            grows with every point that the model reads, and so finds exact edges.
    """

    mean: float
    covered: float


class Trial:
    """`n` receivers from each side, and a source from each side for every one of them."""

    def __init__(self, question: Question, n: int) -> None:
        self.question = question
        self.n = n
        members, others = (_roles(rows, n) for rows in (question.members, question.others))
        receivers = torch.cat([members[0], others[0]])
        # The rows that meet: (receiver, source among the members, source among the others).
        self._rows = torch.stack(
            [receivers, torch.cat([members[1], members[2]]), torch.cat([others[2], others[1]])]
        )
        answered = question.answered
        self._receivers = answered[receivers.repeat(2)]
        self._sources = answered[self._rows[1:].flatten()]
        odds = question.odds(answered.outputs)
        has_it = question.has_answer(answered.outputs)
        # Beyond what is usual with the answer and without it, the odds say nothing more.
        self._limits = (
            min(0.0, float(odds[~has_it].median())),
            max(0.0, float(odds[has_it].median())),
        )
        self._whole = self._contrast(self._sources.outputs)
        self._seed = int(torch.randint(2**31, (), device=HOST))
        self._outputs: dict[tuple[Part, ...], Tensor | NotMeasuredError] = {}
        self._known: tuple[tuple[Part, ...], Series] = ((), self._receivers.series)

    def outputs(self, parts: Sequence[Part]) -> Tensor:
        """Return the outputs for all receivers with the members' parts, then with the others'."""
        if not parts:
            return self._receivers.outputs
        if (key := tuple(parts)) not in self._outputs:
            changed = self._changed(key)
            try:
                self._outputs[key] = self._receivers.rerun(changed, self._sources)
            except NotMeasuredError as error:
                self._outputs[key] = NotMeasuredError(str(error))
        if isinstance(found := self._outputs[key], NotMeasuredError):
            raise found
        return found

    @property
    def failure(self) -> str:
        """What the model did on the first parts for which it gave no answer, if there were any."""
        return next((str(v) for v in self._outputs.values() if not isinstance(v, Tensor)), "")

    def _changed(self, parts: tuple[Part, ...]) -> Series:
        if not parts:
            return self._receivers.series
        if self._known[0] != parts[:-1]:  # a search tries many parts after the same ones
            self._known = parts[:-1], self._changed(parts[:-1])
        torch.default_generator.manual_seed(self._seed + len(parts))
        return parts[-1].move(self._known[1], self._sources.series)

    def _contrast(self, outputs: Tensor) -> Tensor:
        from_members, from_others = self.question.odds(outputs).clamp(*self._limits).view(2, -1)
        difference: Tensor = (from_members - from_others).double()
        return difference

    def guide(self, parts: Sequence[Part]) -> Guide:
        """Measure parts for the search. If the model gives no answer, they are the worst."""
        try:
            contrast = self._contrast(self.outputs(parts))
        except NotMeasuredError:
            return Guide(-math.inf, -math.inf)
        whole = self._whole.clamp(min=0)
        mean = contrast.mean() / self._whole.mean().clamp(min=1e-30)
        covered = contrast.minimum(whole).mean() / whole.mean().clamp(min=1e-30)
        return Guide(min(1, float(mean)), float(covered))

    def is_all_that_is_read(self, parts: Sequence[Part]) -> bool:
        """Tell whether those parts bring each source's very output with them."""
        try:
            odds = self.question.odds(self.outputs(parts))
        except NotMeasuredError:
            return False
        wanted = self.question.odds(self._sources.outputs)
        return bool((odds - wanted).square().mean() < 0.05 * wanted.view(2, -1).var(1).mean())

    def effect(self, parts: Sequence[Part]) -> Effect:
        """Measure what some parts do together."""
        try:
            outputs = self.outputs(parts)
        except NotMeasuredError as error:
            return Effect.unmeasured(str(error))
        gained, kept = self._answers(outputs)
        difference = gained - kept
        whole = np.subtract(*self._answers(self._sources.outputs))
        members = slice(self.n)
        others = slice(self.n, None)

        def estimate(rows: slice) -> Estimate:
            return self._estimate(difference[rows], whole[rows], self._rows[:, rows].numpy())

        return Effect(
            Rates(gained[others].mean(), kept[others].mean(), estimate(others)),
            Rates(1 - kept[members].mean(), 1 - gained[members].mean(), estimate(members)),
            estimate(slice(None)),
            self._loss(outputs),
        )

    def _answers(self, outputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        from_members, from_others = self.question.has_answer(outputs).double().view(2, -1).numpy()
        return from_members, from_others

    def _estimate(self, difference: np.ndarray, whole: np.ndarray, rows: np.ndarray) -> Estimate:
        """Return the ratio of two mean differences, with Agresti and Min's (2005) interval.

        Receivers that share a series are not independent, and count as fewer.
        """
        if whole.sum() <= 0:
            return Estimate(math.nan, -1, 1)
        value = difference.sum() / whole.sum()
        errors = difference - value * whole
        is_linked = (rows[:, None, :, None] == rows[None, :, None, :]).any((0, 1))
        fewest = min(len(errors), len(self.question.members), len(self.question.others))
        alone = errors @ errors
        linked = errors @ is_linked @ errors
        # If all agree, nothing shows how dependent they are.
        n = max(fewest, len(errors) * alone / max(alone, linked)) if alone else fewest
        # Half a receiver is added that agrees, and half a one that disagrees.
        weights = np.append(np.full(len(errors), n / len(errors)), [0.5, 0.5])
        difference = np.append(difference, [1, -1])
        whole = np.append(whole, [1, 1])
        total = weights @ whole
        centre = weights @ difference / total
        margin = _Z * math.sqrt(weights @ (difference - centre * whole) ** 2) / total
        value = min(1.0, max(-1.0, float(value)))
        low = min(value, max(-1.0, centre - margin))
        high = max(value, min(1.0, centre + margin))
        return Estimate(value, float(low), float(high))

    def _loss(self, outputs: Tensor) -> float:
        """Weigh the four meetings of the sides as a shuffle of all series would."""
        answered = self.question.answered
        rows = self._rows[0].repeat(2)
        losses = answered.merits(self._receivers.outputs, rows) - answered.merits(outputs, rows)
        share = self.question.has_answer(answered.outputs)[answered.is_fair].double().mean()
        sides = torch.stack([share, 1 - share])
        means = losses.view(2, 2, self.n).nanmean(-1).nan_to_num()
        return float(sides @ means @ sides)


def _roles(rows: Tensor, n: int) -> Tensor:
    """Draw `(3, n)` rows: receivers, their sources on this side, and sources for the other side.

    None comes again before all have come, and none is its own source.
    """
    turns = [torch.randperm(len(rows), device=HOST) for _ in range(math.ceil(3 * n / len(rows)))]
    places = torch.cat(turns)[: 3 * n].view(3, n)
    places[1] = (places[1] + (places[1] == places[0])) % len(rows)
    return rows[places]
