"""Hold a model's gradient against central differences, before any method relies on it."""

import dataclasses
import math
from contextlib import nullcontext, suppress

import torch
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.errors import is_out_of_memory
from xts_torch.core.streams import Stream
from xts_torch.predict.prepared import GradientVerdict, PreparedModel
from xts_torch.predict.reattaching import Reattached

_STEPS = (0.01, 0.1, 0.001)  # in standard deviations; the first is usually the best
_N_POINTS = 4
_N_DIRECTIONS = 3
_CLOSE = 0.05  # an error that no other step needs to improve on
# Sound networks have errors of up to a third, from their kinks. A lost path leaves no such excuse.
_MOST_ERROR = 0.5
_MOST_ERROR_IF_LOST = 0.1

_FORWARDS = "Use a method that only runs it forwards, such as occlusion"
_NO_GRAPH = (
    f"this model's output has none, as when it is quantised or goes through NumPy. {_FORWARDS}"
)
_DIFFERS = (
    "this model's gradient does not say how its output changes: the two differ by {:.0%}. A branch "
    f"may be quantised or rounded, or have a surrogate gradient. {_FORWARDS}. To take the gradient "
    "as the model defines it, pass Predictor(model, check_gradient=False)"
)


def checked_gradient(model: PreparedModel) -> GradientVerdict:
    """Find out how a model's gradient has to be taken, or why it cannot be. That is done once."""
    if not model.notes.gradient:
        model.notes.gradient.append(_verdict(model))
    return model.notes.gradient[0]


def _verdict(model: PreparedModel) -> GradientVerdict:
    if not model.traits.gives_tensors:
        return GradientVerdict(f"this model answers with arrays, as an estimator does. {_FORWARDS}")
    if not model.predictor.check_gradient:
        return GradientVerdict()
    test = _Differences(model)
    mode = Reattached()
    mended = None
    with suppress(RuntimeError, TypeError):  # the model may rely on what it has detached
        mended = test.gradient(mode)
    own = mended if mended is not None and not mode.has_mended else test.gradient(None)
    most = _MOST_ERROR_IF_LOST if mode.has_lost else _MOST_ERROR
    # Behind a straight-through estimator, the mended gradient is 0.
    if mode.has_mended and mended is not None and mended.any():
        is_better = own is None or not test.error(own, every_step=True) < test.error(mended, True)
        if is_better and not test.error(mended) > most:
            return GradientVerdict(reattach=own is None or not own.equal(mended))
    if own is None:
        return GradientVerdict(_NO_GRAPH)
    error = test.error(own)
    return GradientVerdict(_DIFFERS.format(min(1, error)) if error > most else "")


class _Differences:
    """A random mix of the model's outputs, near a few samples and along random directions."""

    def __init__(self, model: PreparedModel) -> None:
        self.model = model
        turns = torch.arange(_N_POINTS, device="cpu") % len(model.examples)
        samples = model.examples[turns].to(model.device)
        x = samples.x
        keys = torch.arange(_N_POINTS, device=model.device)
        self._stream = Stream.for_rows(keys, 0).fork("gradient check")
        noise = self._stream.normal((1 + _N_DIRECTIONS) * x[0].numel()).to(x)
        spread = samples.continued(x, x.shape[-1]).std(-1, keepdim=True, correction=0)
        # No value changes its sign, since the model may take a logarithm. Zeros may be padding.
        size = samples.padded(spread.minimum(2 * x.abs()), 0)
        noise = noise.view(_N_POINTS, -1, *x.shape[1:]).transpose(0, 1) * size
        self._directions = noise[1:]
        # Rounded data lies on the kinks and the jumps of a model far more often than by chance.
        self._samples = dataclasses.replace(samples, x=x + 0.01 * noise[0])
        self._differences: dict[float, tuple[Tensor, Tensor, Tensor] | None] = {}

    def _mixed(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mix for each series, and the size of its terms."""
        outputs = self.model.at_every_position(x, self._context(rows)).flatten(1)
        terms = outputs * self._stream.fork("mix").normal(outputs.shape[1]).to(outputs)[rows]
        return terms.sum(1), terms.detach().abs().sum(1)

    def _context(self, rows: Tensor) -> Batch:
        return self._samples[rows] if self.model.traits.extras else self._samples

    def _passes(self, n: int) -> list[Tensor]:
        return list(torch.arange(n, device=self.model.device).split(self.model.rows))

    def gradient(self, mode: Reattached | None) -> Tensor | None:
        """Return the mix's gradient; None if no graph leads back to the series."""
        found: list[Tensor] = []
        for rows in self._passes(_N_POINTS):
            x = self._samples.x[rows].clone().requires_grad_()
            with self.model.isolation.gradients():
                with mode or nullcontext():
                    total = self._mixed(x, rows)[0].sum()
                if not total.requires_grad:
                    return None
                found += torch.autograd.grad(total, x, allow_unused=True)
        return None if any(part is None for part in found) else torch.cat(found)

    def _at(self, step: float) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the moves `(D, N, C, T)`, what they change, and how far rounding blurs that."""
        if step not in self._differences:
            ends = [self._samples.x + sign * step * self._directions for sign in (1, -1)]
            series = torch.cat(ends).flatten(0, 1)
            try:
                found = [self._mixed(series[k], k % _N_POINTS) for k in self._passes(len(series))]
            except Exception as error:  # a model may refuse series that nobody gave it before
                if is_out_of_memory(error):
                    raise
                self._differences[step] = None
                return None
            mixes, sizes = (torch.cat(k).view(2, -1, _N_POINTS) for k in zip(*found, strict=True))
            rounding = 4 * torch.finfo(self.model.dtype or series.dtype).eps * sizes.amax((0, 1))
            self._differences[step] = ends[0] - ends[1], mixes[0] - mixes[1], rounding
        return self._differences[step]

    def error(self, gradient: Tensor, every_step: bool = False) -> float:
        """Return the smallest relative error of any step; NaN if nothing could be measured."""
        errors = []
        for step in _STEPS:
            if (measured := self._at(step)) is None:
                continue
            moves, changes, rounding = measured
            expected = (moves * gradient).sum((2, 3))
            size = changes.norm(dim=0).maximum(expected.norm(dim=0))
            each = ((changes - expected).norm(dim=0) / size)[size > 10 * rounding].cpu()
            if len(each := each[each.isfinite()]):  # the median, since a sample may sit on a jump
                errors.append(float(each.median()))
            if errors and errors[-1] < _CLOSE and not every_step:
                break
        return min(errors, default=math.nan)
