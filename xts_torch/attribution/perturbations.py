"""Methods that replace windows or segments, and only run the model forwards."""

from collections.abc import Mapping
from typing import Any

import captum.attr
import torch
from torch import Tensor

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Count
from xts_torch.engine.edited_outputs import SetOutputs, outputs_under
from xts_torch.engine.edits import Patches, Segments

N_SEGMENTS, N_ORDERS = 12, 12  # in a channel, and of Shapley sampling, from `typical`
HELD = 2**23  # numbers that describe the orders or the coalitions of some samples


def check_features(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    """Refuse a `feature_mask` that does not fit a sample."""
    if (given := options["feature_mask"]) is None:
        return
    try:
        given.expand(1, n_channels, n_steps)
    except RuntimeError:
        raise DefinitionError(
            f"expected the shape of one sample, {n_channels} channel(s) x {n_steps} steps, "
            f"got {tuple(given.shape)}",
            ("feature_mask",),
        ) from None


def window_of(options: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the window's sides and its strides, as (channels, steps)."""
    sides = options["sliding_window_shapes"] or (1, options["window"] or options["stride"])
    return tuple(sides), tuple(options["strides"] or (1, options["stride"]))


def check_window(options: Mapping[str, Any], *size: int) -> None:
    """Refuse a window that does not fit a sample."""
    sides, steps = window_of(options)
    if not len(sides) == len(steps) == len(size) or any(
        side > whole or side < min(step, whole)
        for side, step, whole in zip(sides, steps, size, strict=True)
    ):
        raise DefinitionError(
            f"expected an occlusion window within a sample {size} and strides within the window, "
            f"got {sides} and {steps}"
        )


@method(captum.attr.Occlusion, check=check_window)
def occlusion(
    inputs: AttributionInput,
    *,
    window: Count | None = None,
    stride: Count = 1,
    sliding_window_shapes: tuple[Count, ...] | None = None,
    strides: tuple[Count, ...] | None = None,
) -> Tensor:
    """The drop in output as a window of steps in one channel is replaced by the baseline.

    By default the window has T / 12 steps. In a spectrum it has one bin.
    """
    if window is None and inputs.outputs.batch.signal is None:
        window = max(stride, inputs.n_steps // 12)
    return occlude(inputs, inputs.baseline, *window_of(locals()))


def occlude(
    inputs: AttributionInput, fill: Tensor, sides: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """Return for each point the mean drop over the windows that cover it, as Captum lays them."""
    size = inputs.x.shape[1:]
    device = inputs.x.device
    sides = sides[0], min(sides[1], inputs.n_steps)  # a padded series may be shorter than that
    counts = [
        -((side - n) // stride) + 1 for n, side, stride in zip(size, sides, strides, strict=True)
    ]
    corners = (torch.arange(n, device=device) * k for n, k in zip(counts, strides, strict=True))
    channel, step = (grid.flatten() for grid in torch.meshgrid(*corners, indexing="ij"))
    channels = torch.arange(inputs.n_channels, device=device)[:, None]

    def covers(edit: Tensor, steps: Tensor) -> Tensor:
        first = channel[edit].view(-1, 1, 1)
        within = (channels >= first) & (channels < first + sides[0])
        return within & (steps >= step[edit, None])[:, None]  # the last window may overhang the end

    patches = Patches(step.clamp(max=inputs.n_steps - sides[1]), sides[1], covers)
    drops = _drops(inputs, fill, patches).view(-1, 1, *counts)

    def spread(values: Tensor) -> Tensor:
        whole = torch.conv_transpose2d(values, values.new_ones(1, 1, *sides), stride=strides)
        return whole[:, 0, : inputs.n_channels, : inputs.n_steps]

    return spread(drops) / spread(torch.ones_like(drops[:1]))


def _drops(inputs: AttributionInput, fill: Tensor, patches: Patches) -> Tensor:
    """Return `(N, E)`: by how much each patch lowers the target's output."""
    outputs = outputs_under(inputs.outputs, inputs.x, fill, patches, inputs.rows)
    own = outputs.take_along_dim(inputs.target.view(-1, 1, 1), 2).squeeze(2)
    drops = own[:, :1] - own[:, 1:]
    differs = inputs.x != fill
    if differs.all():
        return drops
    # Patches that change nothing must tie at 0, whatever the rounding.
    pairs = patches.pairs(len(drops), max(1, 2**20 // (inputs.n_channels * patches.width)))
    nowhere = torch.zeros_like(differs)
    changes = [patches.apply(nowhere, differs, *pair).flatten(1).any(1) for pair in pairs]
    return drops.where(torch.cat(changes).view_as(drops), 0)


@method(captum.attr.FeatureAblation, check=check_features)
def feature_ablation(
    inputs: AttributionInput, *, segment: Count = 1, feature_mask: Tensor | None = None
) -> Tensor:
    """The drop in output as each segment of steps is replaced by the baseline."""
    segments = Segments.of(inputs.features(segment, feature_mask)[0].unique(return_inverse=True)[1])
    return segments.points(_drops(inputs, inputs.baseline, segments.patches))


@method(
    captum.attr.FeaturePermutation, batching="batch_dependent", check=check_features, baseline=False
)
def feature_permutation(
    inputs: AttributionInput, *, segment: Count = 1, feature_mask: Tensor | None = None
) -> Tensor:
    """The drop in output as each segment is swapped among the samples of a batch."""
    if len(inputs.x) < 2:
        raise ValueError(
            "feature_permutation swaps values between samples, so it needs two or more of them "
            "and a batch_size of three or more"
        )
    features = inputs.features(segment, feature_mask)
    maps: Tensor = captum.attr.FeaturePermutation(inputs.outputs).attribute(
        inputs.x, target=inputs.target, feature_mask=features, perturbations_per_eval=inputs.copies
    )
    return maps


@method(captum.attr.ShapleyValueSampling, check=check_features)
def shapley_value_sampling(
    inputs: AttributionInput,
    *,
    n_samples: Count = 25,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
) -> Tensor:
    """Shapley values of segments, from `n_samples` random orders."""
    numbers = inputs.features(segment, feature_mask)[0]
    segments = Segments.of(numbers - numbers.min().clamp(max=0))
    return segments.points(_shapley(inputs, segments, n_samples))


@method(fill="typical")
def occlusion_typical(inputs: AttributionInput) -> Tensor:
    """The drop in output for each of 12 fixed segments a channel, from the baseline `typical`.

    `occlusion` slides a window a step at a time, and gives a point the mean drop of its windows.
    Here the segments do not overlap, and each drop is divided among the segment's points.
    """
    segments = _even_segments(inputs)
    return _shared_out(_drops(inputs, inputs.baseline, segments.patches), segments)


@method(fill="typical")
def shapley_typical(inputs: AttributionInput) -> Tensor:
    """The Shapley value of each twelfth of a channel, from the baseline `typical`."""
    segments = _even_segments(inputs)
    return _shared_out(_shapley(inputs, segments, N_ORDERS), segments)


def _even_segments(inputs: AttributionInput) -> Segments:
    each = min(N_SEGMENTS, inputs.n_steps)
    channels, steps = (torch.arange(n, device=inputs.x.device) for n in inputs.x.shape[1:])
    return Segments(channels[:, None] * each + steps * each // len(steps), len(channels) * each)


def _shared_out(values: Tensor, segments: Segments) -> Tensor:
    """Divide each segment's value among its points, so that the map adds up to the values."""
    return segments.points(values / segments.sums(torch.ones_like(segments.numbers[None])))


def _shapley(inputs: AttributionInput, segments: Segments, n_orders: int) -> Tensor:
    size = max(1, HELD // (n_orders * max(inputs.x[0].numel(), segments.count**2)))
    return torch.cat([_mean_gains(part, segments, n_orders) for part in inputs.split(size)])


def _mean_gains(inputs: AttributionInput, segments: Segments, n_orders: int) -> Tensor:
    """Go from the baseline to the series, segment by segment, in the orders that Captum draws."""
    orders = [
        torch.randperm(segments.count, generator=generator, device="cpu")
        for generator in inputs.generators()
        for _ in range(n_orders)
    ]
    order = torch.stack(orders).view(len(inputs.x), n_orders, -1).to(inputs.x.device)
    n_sets = n_orders * segments.count
    sets = SetOutputs(
        inputs.outputs, inputs.baseline, inputs.x, segments, inputs.rows, n_sets, stepwise=True
    )
    gains = sets.along(order).take_along_dim(inputs.target.view(-1, 1, 1, 1), 3)[..., 0].diff()
    values = gains.take_along_dim(order.argsort(-1), 2).mean(1)
    # Segments that equal the baseline must tie at 0, whatever the rounding.
    return values.where(segments.sums((inputs.x - inputs.baseline).abs()) > 0, 0)
