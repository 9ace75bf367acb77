"""Search for a small change of a series that gives it another answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from scipy.special import logit
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.boxes import box_points, halves, whole_box
from xts_torch.core.names import Names
from xts_torch.core.schema import Number, parse
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool, distances, stretched
from xts_torch.predict.labels import places_among
from xts_torch.predict.prepared import PreparedModel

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
        boxes, n_steps = whole_box(self.changed)[None], self.changed.shape[1]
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
        boundary = pool.boundary[(model.view.outputs or (0,))[0]]
        if not model.kind.has_classes and towards is not None:
            boundary = torch.full_like(boundary, parse(Number, towards, "towards"))
        own = model.kind.classes(batch.clean, boundary)
        columns = torch.arange(max(2, model.n_targets), device=own.device)
        if not model.kind.has_classes or towards is None:
            return cls(columns[columns != own], boundary)
        names = model.user_names().classes
        named = places_among([towards], names) if isinstance(towards, str) else None
        if not (place := named or places_among([towards], range(len(columns)))) or place[0] == own:
            known = ", ".join(
                map(str, [k for n, k in enumerate(names or range(len(columns))) if n != own])
            )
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


def counterfactual(
    model: PreparedModel, pool: DonorPool, batch: Batch, goal: Goal, least: float
) -> Tensor | None:
    """Search from the nearest series that have a wanted answer, and return the best change."""
    if not len(rows := goal.rows_among(model, pool.outputs[(model.view.outputs or (0,))[0]])):
        return None
    outputs, length = BatchModel(model, batch), int(batch.lengths)
    series = stretched(pool.series[rows], batch.lengths.expand(len(rows)), batch.x.shape[-1])
    x, series = batch.x[0, :, :length], series[..., :length].to(batch.x)
    near = series[distances(series, x).argsort(stable=True)[: 3 * _N_NEAREST]]
    # With this series' length and further inputs, another's answer may differ.
    answers = outputs.in_passes(near)

    def margin(other: Tensor, target: Tensor, level: float, masks: Tensor) -> Tensor:
        answer = outputs.in_passes(other.where(masks, x))
        lead = model.log_odds(answer, target.expand(len(masks))) - level
        lead = lead if model.kind.has_classes or target else -lead
        return lead.where(model.kind.classes(answer, goal.boundary) == target, -math.inf)

    found = []
    for row in goal.rows_among(model, answers)[:_N_NEAREST]:
        other, answer = near[row], answers[row, None]
        target, level = model.kind.classes(answer, goal.boundary), float(goal.boundary)
        if model.kind.has_classes:
            level = min(float(logit(least)), float(model.log_odds(answer, target)))
        reaches = partial(margin, other, target, level)
        changed = Search(reaches, torch.ones_like(x, dtype=torch.bool)).run() & (other != x)
        # Alone in its pass, as the user will run it, it may round to just below the goal.
        for mask in (changed, other != x):
            if reaches(mask[None]) >= -1e-5:
                found.append((-level, cost(mask), other.where(mask, x)))
                break
    return min(found, key=lambda one: one[:2])[2] if found else None
