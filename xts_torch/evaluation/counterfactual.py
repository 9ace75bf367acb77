"""Few points, in few stretches, that change a series' answer if taken from another series."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xts_torch.core.regions import box_points, halves, whole_box

_MOST_PASSES = 550
_N_PARTS = 8  # a stretch is cut in two only by a gap of T / 8 or more


def stretches_of(changed: Tensor) -> Tensor:
    """Return each run of marked steps in `(C, T)` as a box."""
    edges = torch.nn.functional.pad(changed.int(), (1, 1)).diff().nonzero().view(-1, 4)
    channel, start, _, stop = edges.unbind(1)
    return torch.stack([channel, channel + 1, start, stop], 1)


def cost(changed: Tensor) -> float:
    """Count the changed points. Each stretch counts as some more."""
    return float(changed.sum()) + len(stretches_of(changed)) * changed.shape[1] / _N_PARTS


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
            if size >= self.changed.shape[1] / _N_PARTS:
                firsts.update(range(start + size, stop - size, size))
            pieces += [(channel, channel + 1, k, min(stop, k + size)) for k in sorted(firsts)]
        return torch.tensor(pieces, device="cpu").to(self.changed.device)

    def _give_back(self, boxes: Tensor) -> bool:
        """Try each box alone, and then the harmless ones together, the least needed first."""
        if self.n_passes + 2 * len(boxes) > _MOST_PASSES or not len(boxes):
            return False
        points = box_points(boxes, self.changed)
        alone = self._margins(self.changed & ~points)
        if not (
            order := alone.argsort(descending=True, stable=True)[: int((alone >= 0).sum())]
        ).numel():
            return False
        trials = self.changed & (points[order].cumsum(0) == 0)
        holds = torch.cat([alone[order[:1]], self._margins(trials[1:])]) >= 0
        self.changed = trials[holds.nonzero()[-1, 0]]
        return True

    def _margins(self, masks: Tensor) -> Tensor:
        self.n_passes += len(masks)
        return self.margin(masks) if len(masks) else masks.new_zeros(0, dtype=torch.float32)
