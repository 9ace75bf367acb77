"""Search for a small change of a series that gives it another answer."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from scipy.special import logit
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.boxes import box_points, halves, whole_box
from xts_torch.core.names import Names
from xts_torch.core.schema import Number, parse
from xts_torch.parts.joins import pasted
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool, distances, stretched
from xts_torch.predict.labels import places_among
from xts_torch.predict.prepared import PreparedModel

_MOST_JUMP = 2  # times the series' own largest step
_USUAL = 0.7  # likewise
_N_NEAREST = 6
_MOST_PASSES = 300  # for each of those


def stretches_of(changed: Tensor) -> Tensor:
    """Return each run of marked steps in `(C, T)` as a box."""
    edges = torch.nn.functional.pad(changed.int(), (1, 1)).diff().nonzero().reshape(-1, 4)
    channel, start, _, stop = edges.unbind(1)
    return torch.stack([channel, channel + 1, start, stop], 1)


def _least_gap(changed: Tensor) -> float:
    """Return how many points must be saved, for one more stretch to be worth it."""
    return max(3, changed.shape[1] / 32)


def cost(changed: Tensor) -> float:
    """Count the changed points. Each stretch counts as some more."""
    return float(changed.sum()) + len(stretches_of(changed)) * _least_gap(changed)


@dataclass
class Search:
    """Starts from the whole other series, and gives back all that it can, from coarse to fine.

    Attributes:
        margin: For masks `(N, C, T)` of changed points, by how much each passes the goal.
    """

    margin: Callable[[Tensor], Tensor]
    changed: Tensor
    n_passes: int = field(default=0, init=False)

    def run(self) -> Tensor:
        """Return the points that stay changed."""
        boxes = whole_box(self.changed)[None]
        n_steps = self.changed.shape[1]
        while len(boxes := boxes[boxes[:, 1] - boxes[:, 0] > 1]):
            self._give_back(boxes := halves(boxes).flatten(0, 1))
            boxes = boxes[(box_points(boxes, self.changed) & self.changed).flatten(1).any(1)]
        size = n_steps
        while size > 1:
            size = -(-size // 2)
            while self._give_back(self._pieces(size)):
                pass
        return self.changed

    def _pieces(self, size: int) -> Tensor:
        """Return what may go: each stretch's ends, and in a coarse round what lies between."""
        pieces = []
        for channel, _, start, stop in stretches_of(self.changed).tolist():
            firsts = {start, max(start, stop - size)}
            if size >= _least_gap(self.changed):
                firsts.update(range(start + size, stop - size, size))
            pieces += [(channel, channel + 1, k, min(stop, k + size)) for k in sorted(firsts)]
        return torch.tensor(pieces, device="cpu").to(self.changed.device)

    def _give_back(self, boxes: Tensor) -> bool:
        """Try each box alone, and then the harmless ones together, the least needed first."""
        if self.n_passes + 2 * len(boxes) > _MOST_PASSES or not len(boxes):
            return False
        points = box_points(boxes, self.changed)
        alone = self._margins(self.changed & ~points)
        if not (n_harmless := int((alone >= 0).sum())):
            return False
        order = alone.argsort(descending=True, stable=True)[:n_harmless]
        trials = self.changed & (points[order].cumsum(0) == 0)
        holds = torch.cat([alone[order[:1]], self._margins(trials[1:])]) >= 0
        self.changed = trials[holds.nonzero()[-1, 0]]
        return True

    def _margins(self, masks: Tensor) -> Tensor:
        self.n_passes += len(masks)
        return self.margin(masks) if len(masks) else masks.new_zeros(0, dtype=torch.float32)


@dataclass(frozen=True)
class Goal:
    """The `classes` that would do as another answer. A real output has two, at `boundary`."""

    classes: Tensor
    boundary: Tensor

    @classmethod
    def of(cls, model: PreparedModel, pool: DonorPool, batch: Batch, towards: Any) -> "Goal":
        assert batch.clean is not None
        boundary = pool.boundary[model.view.position]
        if not model.kind.has_classes and towards is not None:
            written = re.sub(r",(?=\d{3}\b)", "", towards) if isinstance(towards, str) else towards
            boundary = torch.full_like(boundary, parse(Number, written, "towards"))
        own = model.kind.classes(batch.clean, boundary)
        columns = torch.arange(max(2, model.n_targets), device=own.device)
        if not model.kind.has_classes or towards is None:
            return cls(columns[columns != own], boundary)
        names = model.user_names()
        if not (place := _column_of(towards, names, len(columns))) or place[0] == own:
            known = ", ".join(names.of_class(k) for k in range(len(columns)) if k != own)
            raise ValueError(
                f"towards: expected another class than the answer ({known}), got {towards!r}"
            )
        return cls(columns[place], boundary)

    def rows_among(self, model: PreparedModel, outputs: Tensor) -> Tensor:
        """Return the rows of `(N, K)` that have a wanted answer."""
        classes = model.kind.classes(outputs, self.boundary)
        return (classes[:, None] == self.classes).any(1).nonzero()[:, 0]

    def describe(self, names: Names) -> str:
        return " or ".join(map(names.quoted_class, self.classes.tolist()))


def _column_of(towards: Any, names: Names, n_columns: int) -> list[int] | None:
    """Read a class as the text prints it. A number is a column only if no class is numbered."""
    labels = list(names.classes) or list(range(n_columns))
    label = towards.strip('"') if isinstance(towards, str) else towards
    for spelling, known in (
        (label, labels),
        (label, [*map(names.of_class, range(n_columns))]),
        (towards, range(n_columns) if all(isinstance(k, str) for k in labels) else ()),
    ):
        if place := places_among([spelling], known):
            return place
    return None


class Found(NamedTuple):
    """The changed series `(C, T)` or None, and how many donors were tried for it."""

    series: Tensor | None
    n_tried: int


def counterfactual(
    model: PreparedModel, pool: DonorPool, batch: Batch, goal: Goal, least: float
) -> Found:
    """Search from the nearest series that have a wanted answer, and return the best change."""
    outputs = BatchModel(model, batch)
    x = batch.x[0, :, : int(batch.lengths)]
    n_tried = 0
    for series, n_tried in _candidates(model, pool, batch, goal):
        # With this series' length and further inputs, another's answer may differ.
        answers = outputs.in_passes(series)
        rows = goal.rows_among(model, answers)[:_N_NEAREST]
        changes = [
            change
            for row in rows
            for change in _changes(outputs, x, series[row], answers[row, None], goal, least)
        ]
        if changes:
            return Found(min(changes, key=lambda one: one[:-1])[-1], n_tried)
    return Found(None, n_tried)


def _candidates(
    model: PreparedModel, pool: DonorPool, batch: Batch, goal: Goal
) -> Iterator[tuple[Tensor, int]]:
    """Yield the nearest donors that are known to have a wanted answer, and then the whole pool."""
    length = int(batch.lengths)

    def nearest_first(donors: Batch) -> Tensor:
        series = stretched(donors, batch.lengths.expand(len(donors)), batch.x.shape[-1])
        series = series[..., :length].to(batch.x)
        return series[distances(series, batch.x[0, :, :length]).argsort(stable=True)]

    if len(rows := goal.rows_among(model, pool.outputs[model.view.position])):
        yield nearest_first(pool.series[rows])[: 3 * _N_NEAREST], len(pool.series)
    n_tried = 0
    for block in pool.everything(batch):
        n_tried += len(block)
        yield nearest_first(block), n_tried


def _changes(
    outputs: BatchModel, x: Tensor, other: Tensor, answer: Tensor, goal: Goal, least: float
) -> Iterator[tuple[int, float, float, Tensor]]:
    """Yield changes towards `other`, each after its faults: a jump, a low goal, and its cost."""
    model = outputs.model
    target = model.kind.classes(answer, goal.boundary)
    level = float(goal.boundary)
    if model.kind.has_classes:
        level = min(float(logit(least)), float(model.log_odds(answer, target)))

    usual = _USUAL * _largest_steps(x)[:, None]

    def margin(masks: Tensor) -> Tensor:
        answers = outputs.in_passes(pasted(x, other, masks, usual))
        lead = model.log_odds(answers, target.expand(len(masks))) - level
        lead = lead if model.kind.has_classes or target else -lead
        is_valid = (model.kind.classes(answers, goal.boundary) == target) & ~lead.isnan()
        return lead.where(is_valid, -math.inf)

    everything = torch.ones_like(x, dtype=torch.bool)
    smallest = Search(margin, everything).run()
    # A slightly wider stretch may end where the two series meet, and then needs no join.
    for mask in (smallest, *(_widened(smallest, reach) for reach in (1, 3, 8)), everything):
        # Alone in its pass, as the user will run it, it may round to just below the goal.
        if margin(mask[None]) >= -1e-5:
            changed = pasted(x, other, mask, usual)
            yield _jumps(changed, x, other), -level, cost(changed != x), changed


def _widened(mask: Tensor, reach: int) -> Tensor:
    return torch.max_pool1d(mask.float(), 2 * reach + 1, 1, reach).bool()


def _largest_steps(series: Tensor) -> Tensor:
    """Return each channel's largest change from one step to the next."""
    return series.diff(prepend=series[:, :1]).abs().amax(-1)


def _jumps(changed: Tensor, x: Tensor, other: Tensor) -> int:
    """Count two faults: a jump that the series does not come near, and one that we have made."""
    new, own, others = map(_largest_steps, (changed, x, other))
    is_made = (new > others.maximum(_MOST_JUMP * own)).any()
    return int(new.max() > _MOST_JUMP * own.max()) + int(is_made)
