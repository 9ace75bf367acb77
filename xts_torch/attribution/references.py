"""Maps that know nothing of what the model learned. A method has to beat them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from xts_torch.attribution.explainer import check_inner, inner_method
from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.schema import Count
from xts_torch.core.streams import Stream
from xts_torch.predict.untrained import reinitialised


@method(reference=True, needs_model=False, baseline=False)
def random(inputs: AttributionInput) -> Tensor:
    """Uniform noise that ignores the model: the reference for chance."""
    noise = Stream.for_rows(inputs.ids, inputs.seed).fork("random").uniform(inputs.x[0].numel())
    return noise.reshape(inputs.x.shape)


@method(reference=True, needs_model=False, baseline=False)
def magnitude(inputs: AttributionInput) -> Tensor:
    """The absolute value of the series: whatever is large."""
    return inputs.x.abs()


def moving_energy(x: Tensor, window: int | None = None) -> Tensor:
    """Return the centred moving mean of x² `(N, C, T)`; near an end, over the steps there are."""
    n_steps = x.shape[-1]
    window = min(window or max(3, 2 * (n_steps // 14) + 1), 2 * n_steps + 1)
    means = torch.avg_pool1d(x.square(), window, 1, window // 2, count_include_pad=False)
    return means[..., :n_steps]


@method(reference=True, needs_model=False, baseline=False)
def energy(inputs: AttributionInput, *, window: Count | None = None) -> Tensor:
    """The moving mean of x², by default over the odd number of steps nearest T / 7."""
    return moving_energy(inputs.x, window)


@method(reference=True, fill="donor")
def contrast(inputs: AttributionInput) -> Tensor:
    """The mean of |x - donor|: where a series differs from those of other classes."""
    return (inputs.x - inputs.baseline).abs()


@method(reference=True, check=check_inner)
def untrained(inputs: AttributionInput, *, of: Any = "integrated_gradients") -> Tensor:
    """Another method's map on a re-initialised copy of the model, for the trained one's target."""
    inner = dataclasses.replace(inner_method(inputs, of), sign="signed")
    batch = inputs.outputs.batch
    with reinitialised(inputs.model, inputs.seed):
        maps = inner.explain(inputs.model, batch, batch.padded(inputs.x, batch.x))
    return maps[..., : inputs.n_steps]
