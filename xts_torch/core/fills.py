"""The one table of replacement values, for perturbations and baselines."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError, choose
from xts_torch.core.schema import Number, parse
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import TensorLike, as_tensor, cumulative, send

Fill = str | float | TensorLike | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _FillInput:
    """The series `(N, C, T)` to replace, with a random stream for each `(N, C)`."""

    x: Tensor
    stream: Stream
    seed: int

    @property
    def n_steps(self) -> int:
        return self.x.shape[-1]


def _uniform(clean: _FillInput) -> Tensor:
    low, high = clean.x.aminmax(dim=-1, keepdim=True)
    return low + (high - low) * clean.stream.uniform(clean.n_steps)


def _subsequence_mean(clean: _FillInput) -> Tensor:
    span = max(1, clean.n_steps // 10)
    mean = clean.x.mean(-1, keepdim=True)  # centring keeps the running sums small and exact
    sums = cumulative(clean.x - mean, -1)
    sums = sums - torch.nn.functional.pad(sums, (span, -span))
    counts = torch.arange(1, clean.n_steps + 1, device=clean.x.device).clamp(max=span)
    return sums / counts + mean


def _fixed_uniform(clean: _FillInput) -> Tensor:
    channels = torch.arange(clean.x.shape[1], device=clean.x.device)
    return Stream.for_rows(channels, clean.seed, "fixed_uniform").uniform(clean.n_steps)


def _donor(clean: _FillInput) -> Tensor:
    # A batch with donors answers this name itself.
    raise ValueError("this baseline needs donors; declare the metric with needs=('donors',)")


def _background(clean: _FillInput) -> Tensor:
    # A batch with twins answers this name itself.
    raise ValueError("the baseline 'background' needs a SyntheticTSDataset as `mask`")


FILLS: dict[str, Callable[[_FillInput], Tensor]] = {
    "zero": lambda clean: clean.x.new_zeros(()),
    "gaussian": lambda clean: clean.stream.normal(clean.n_steps),
    "mean": lambda clean: clean.x.mean(-1, keepdim=True),
    "uniform": _uniform,
    "opposite": lambda clean: -clean.x,
    "inverse": lambda clean: clean.x.amax(-1, keepdim=True) - clean.x,
    "subsequence_mean": _subsequence_mean,
    "fixed_uniform": _fixed_uniform,
    "background": _background,
    "donor": _donor,
    "typical": _donor,
}
FROM_POOL = ("donor", "typical")
RANDOM_FILLS = ("gaussian", "uniform")


def is_named(fill: object, *names: str) -> bool:
    """Tell whether a fill, which may also be an array, is one of those names."""
    return isinstance(fill, str) and fill in names


def parse_fill(fill: Any) -> str | float | Tensor | Callable[[Tensor], Tensor]:
    """Validate a fill: a name, a number, a tensor or a function of the series."""
    if isinstance(fill, str):
        with suppress(DefinitionError):
            return float(parse(Number, fill))
        return choose("baseline", fill, FILLS)
    if callable(fill):
        return fill  # type: ignore[no-any-return]
    try:
        values = as_tensor(fill)
    except TypeError:
        values = None
    if values is None or not values.isfinite().all():
        raise DefinitionError(f"expected a baseline's name or finite values, got {fill!r}")
    return values if values.ndim else float(values)


def broadcast_fill(values: TensorLike, x: Tensor) -> Tensor:
    """Return given replacement values with the shape, type and device of `x`."""
    tensor = as_tensor(values)
    try:
        return send(tensor.to(x.dtype), x.device).expand_as(x)
    except RuntimeError:
        raise ValueError(
            f"replacement values of shape {tuple(tensor.shape)} do not broadcast to the series, "
            f"{tuple(x.shape)}"
        ) from None


def fill_values(fill: Fill, x: Tensor, stream: Stream, seed: int) -> Tensor:
    """Return what replaces each point of `x` `(N, C, T)`, given a stream for each row."""
    if callable(fill):
        return broadcast_fill(fill(x.clone()), x)
    if not isinstance(fill, str):
        return broadcast_fill(fill, x)
    channels = torch.arange(x.shape[1], device=x.device)
    return FILLS[fill](_FillInput(x, stream.split(channels), seed)).to(x.dtype).expand_as(x)
