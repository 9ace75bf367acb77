"""Methods made for time series, on top of gradients or of occlusion."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xts_torch.attribution.inputs import AttributionInput
from xts_torch.attribution.nested import check_inner, inner_method
from xts_torch.attribution.perturbations import check_window, occlude, window_of
from xts_torch.attribution.registry import method
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Count, Index
from xts_torch.core.streams import Stream


def _check_lengths(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    if options["min_length"] > (longest := min(options["max_length"] or n_steps, n_steps)):
        raise DefinitionError(
            f"expected at most {longest}, got {options['min_length']}", ("min_length",)
        )


def free_points(
    inputs: AttributionInput, draws: Tensor, n_segments: int, shortest: int, longest: int
) -> Tensor:
    """Return `(draws, N, C, T)`: 0 on random segments, each in one channel, and 1 elsewhere."""
    stream = Stream.for_rows(inputs.ids, inputs.seed).fork("timing").split(draws)
    channel = stream.fork("channel").below(inputs.n_channels, n_segments)
    length = stream.fork("length").below(longest - shortest + 1, n_segments) + shortest
    start = stream.fork("start").below(inputs.n_steps - length + 1, n_segments)
    channels, steps = (torch.arange(n, device=draws.device) for n in inputs.x.shape[1:])
    during = (steps >= start[..., None]) & (steps < (start + length)[..., None])
    held = (channel[..., None, :] == channels[:, None]).to(inputs.x) @ during.to(inputs.x)
    return (held == 0).to(inputs.x).transpose(0, 1)


@method(gradients=True, check=_check_lengths)
def timing(
    inputs: AttributionInput,
    *,
    n_steps: Count = 50,
    n_segments: Index = 3,
    min_length: Count = 1,
    max_length: Count | None = None,
) -> Tensor:
    """Integrated gradients of the probability, while random segments hold their true values."""
    longest = max_length or max(min_length, inputs.x[0].numel() // max(1, 2 * n_segments))
    longest = min(longest, inputs.n_steps)
    total, count = torch.zeros_like(inputs.x), torch.zeros_like(inputs.x)
    for draws in torch.arange(n_steps, device=inputs.x.device).split(inputs.copies):
        free = free_points(inputs, draws, n_segments, min(min_length, longest), longest)
        along = inputs.baseline + (draws / n_steps).view(-1, 1, 1, 1) * (inputs.x - inputs.baseline)
        points = torch.where(free > 0, along, inputs.x).flatten(0, 1).requires_grad_()
        scores = inputs.model.scores(inputs.outputs(points))
        own = scores.gather(1, inputs.target.repeat(len(draws))[:, None])
        [gradient] = torch.autograd.grad(own.sum(), points)
        total += (free * gradient.view_as(free)).sum(0)
        count += free.sum(0)
    return (inputs.x - inputs.baseline) * total / (count + 2**-10)


def _unit_range(values: Tensor, axis: int) -> Tensor:
    low, high = values.amin(axis, keepdim=True), values.amax(axis, keepdim=True)
    return (values - low) / (high - low).where(high > low, 1)


@method(check=check_inner)
def tsr(inputs: AttributionInput, *, of: Any = "saliency") -> Tensor:
    """How much another method's map moves as each step, and then each cell, is masked."""
    inner, batch, device = inner_method(inputs, of), inputs.outputs.batch, inputs.x.device
    channels, steps = (torch.arange(n, device=device) for n in inputs.x.shape[1:])

    def explain(sample: Tensor, x: Tensor) -> Tensor:
        part = batch[sample]  # with the samples' own ids, so a random method keeps its noise
        return inner.explain(inputs.model, part, part.padded(x, part.x))

    def movements(wanted: Tensor) -> Tensor:
        """For each True of `(N, C or 1, T)`, mask that cell, or that whole step."""
        found = torch.zeros_like(wanted, dtype=inputs.x.dtype)
        for cells in wanted.nonzero().split(inputs.rows) if wanted.any() else ():
            sample, channel, step = (column.view(-1, 1, 1) for column in cells.unbind(1))
            masked = (steps == step) & ((channels[:, None] == channel) | (wanted.shape[1] == 1))
            x = inputs.x[sample.flatten()]
            maps = explain(sample.flatten(), torch.where(masked, x[:, :1, :1], x))
            found[cells.unbind(1)] = (maps - clean[sample.flatten()]).abs().sum((1, 2))
        return found

    clean = explain(torch.arange(len(inputs.x), device=device), inputs.x)
    by_step = _unit_range(movements(torch.ones_like(inputs.x[:, :1], dtype=torch.bool)), 2)
    if inputs.n_channels == 1:
        return by_step
    chosen = (by_step > by_step.quantile(0.55, dim=2, keepdim=True)).expand_as(inputs.x)
    return by_step * _unit_range(movements(chosen), 1).where(chosen, 0.1)


def _check_reference(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    check_window(options, n_channels, n_steps)
    reference = options["reference"]
    if reference is None:
        raise DefinitionError(
            "expected series to fill from, such as the training set", ("reference",)
        )
    if reference.ndim != 3 or reference.shape[1] != n_channels or not len(reference):
        raise DefinitionError(
            f"expected series of {n_channels} channel(s), got {tuple(reference.shape)}",
            ("reference",),
        )


@method(check=_check_reference, baseline=False)
def augmented_occlusion(
    inputs: AttributionInput,
    *,
    reference: Any = None,
    n_samples: Count = 1,
    window: Count = 1,
    stride: Count = 1,
    sliding_window_shapes: tuple[Count, ...] | None = None,
    strides: tuple[Count, ...] | None = None,
) -> Tensor:
    """Occlusion that fills from the same steps of `n_samples` random `reference` series."""
    sides, strides = window_of(locals())
    if reference.shape[-1] < inputs.n_steps:
        raise ValueError(f"reference: expected {inputs.n_steps} steps, got {reference.shape[-1]}")
    draws = (
        Stream.for_rows(inputs.ids, inputs.seed).fork("reference").below(len(reference), n_samples)
    )
    total = torch.zeros_like(inputs.x)
    for rows in draws.to(reference.device).unbind(1):
        fill = reference[rows, :, : inputs.n_steps].to(inputs.x.dtype).to(inputs.x.device)
        total += occlude(inputs, fill, sides, strides)
    return total / n_samples
