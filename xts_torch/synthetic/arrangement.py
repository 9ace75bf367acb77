"""Where the windows of several features lie, so that none overlap.

Windows with a start of their own are *pinned*, and cut the series into gaps. If each of the k other
windows in a gap is shrunk to one step, an arrangement of them is a choice of k distinct slots.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import send
from xts_torch.synthetic.distributions import (
    extent,
)
from xts_torch.synthetic.signals import Feature

_MAX_ASSIGNMENTS = 4096


@dataclass(frozen=True)
class Arrangement:
    """Parts go by their place in the order written.

    Attributes:
        pinned: From left to right.
        assignments: The ways to give each of the `free` parts a gap.
    """

    n_steps: int
    ordered: bool
    pinned: tuple[int, ...]
    free: tuple[int, ...]
    assignments: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, parts: Sequence[Feature], ordered: bool, n_steps: int) -> "Arrangement":
        """Raise unless the windows fit, whatever their lengths and starts turn out to be."""
        if not all(part.shared_location for part in parts):
            raise DefinitionError(
                "disjoint windows are alike in all channels; drop shared_location"
            )
        longest = [part.lengths(n_steps)[1] for part in parts]
        starts = {k: s for k, part in enumerate(parts) if (s := part.starts(n_steps)) is not None}
        pinned = tuple(starts if ordered else sorted(starts, key=lambda k: extent(starts[k])))
        free = tuple(k for k in range(len(parts)) if k not in starts)
        if ordered:
            assignments = [tuple(sum(other < k for other in pinned) for k in free)]
        elif pinned and (
            (len(pinned) + 1) ** len(free) > _MAX_ASSIGNMENTS or n_steps ** len(free) > 2**50
        ):
            raise DefinitionError(
                f"{len(free)} random windows among {len(pinned)} placed one(s) have too many "
                "arrangements to count; use windows='ordered', or place fewer"
            )
        else:
            assignments = list(itertools.product(range(len(pinned) + 1), repeat=len(free)))

        begins = [0, *(extent(starts[k])[1] + longest[k] for k in pinned)]
        ends = [*(extent(starts[k])[0] for k in pinned), n_steps]

        def fits(assignment: tuple[int, ...]) -> bool:
            return all(
                sum(longest[k] for k, g in zip(free, assignment, strict=True) if g == gap)
                <= end - begin
                for gap, (begin, end) in enumerate(zip(begins, ends, strict=True))
            )

        if not any(map(fits, assignments)):
            raise DefinitionError(
                f"windows of up to {', '.join(map(str, longest))} steps cannot always lie apart"
                f"{' and in order' if ordered else ''} in {n_steps} steps"
                + (", given where some of them start" if pinned else "")
            )
        return cls(n_steps, ordered, pinned, free, tuple(assignments))

    def draw(self, stream: Stream, lengths: Tensor, starts: Tensor) -> Tensor:
        """Return `(B, free)` starts, given `(B, parts)` lengths and `(B, pinned)` starts."""

        def table(values: Sequence[object]) -> Tensor:
            return send(torch.tensor(values, dtype=torch.long, device="cpu"), lengths.device)

        if not self.pinned:  # one gap: the usual case, which needs no bookkeeping
            extra = lengths - 1
            turn = torch.arange(len(self.free), device=lengths.device)
            slots = self.n_steps - extra.sum(1, keepdim=True)
            return self._spread(stream, slots - turn, extra, None)

        extra = lengths[:, table(self.free)] - 1
        begins = torch.nn.functional.pad(starts + lengths[:, table(self.pinned)], (1, 0))
        sizes = torch.nn.functional.pad(starts, (0, 1), value=self.n_steps) - begins
        assignments = table(self.assignments)
        together = assignments[:, :, None] == assignments[:, None, :]
        # (B, assignments, free): the slots that a window can take, after the earlier windows.
        choices = sizes[:, assignments] - (together * extra[:, None, None]).sum(-1)
        choices = (choices - together.tril(-1).sum(-1)).clamp(min=0)
        assignment = torch.zeros_like(begins[:, 0])
        if len(self.assignments) > 1:  # each by its number of arrangements
            ends = choices.prod(-1).cumsum(1)
            assignment = (ends <= stream.fork("deal").below(ends[:, -1:])).sum(1)
        own = choices.take_along_dim(assignment.view(-1, 1, 1), 1).squeeze(1)
        return begins.gather(1, assignments[assignment]) + self._spread(
            stream, own, extra, assignments[assignment]
        )

    def _spread(
        self, stream: Stream, choices: Tensor, extra: Tensor, gaps: Tensor | None
    ) -> Tensor:
        """Draw distinct slots in each gap, and make room for the windows' `extra` steps."""
        offset = 0 if gaps is None else gaps * self.n_steps
        slots = stream.fork("slots").below(choices, len(self.free)) + offset
        # Each draw counts the slots that the earlier ones left; step over those, last to first.
        for k in reversed(range(len(self.free) - 1)):
            passed = slots[:, k + 1 :] >= slots[:, k, None]
            slots[:, k + 1 :] += (
                passed if gaps is None else passed & (gaps[:, k + 1 :] == gaps[:, k, None])
            )
        if self.ordered:
            slots = slots.sort(1).values
        before = slots[:, None, :] < slots[:, :, None]
        if gaps is not None:
            before &= gaps[:, None, :] == gaps[:, :, None]
        return slots - offset + (before * extra[:, None, :]).sum(-1)
