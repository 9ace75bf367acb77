"""Methods that only run the model forwards.

KernelShap and Lime fit a linear model of the output, as segments are switched on and off. They draw
the coalitions that Captum draws, but keep each as a row of bits and run all samples' together.
Captum's loop takes most of a minute, and gigabytes, for a sample of many channels.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import captum.attr
import torch
from pydantic import Field
from torch import Tensor

from xts_torch.attribution.registry import AttributionInput, method, segment_steps
from xts_torch.core.boxes import box_sides, box_sizes, halves, whole_box
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Count, NonNegative
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.engine.edited_outputs import SetOutputs, outputs_in_boxes, outputs_under
from xts_torch.engine.edits import Patches, Segments

N_SEGMENTS, N_ORDERS = 12, 12  # in a channel, and of Shapley sampling, from `typical`
_HELD = 2**23  # numbers that describe the orders or the coalitions of some samples
_ANCHOR_WEIGHT = 1e6  # of the full and the empty coalition, which KernelShap has to fit exactly
_COSTLY = 2e8  # coalitions x segments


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
    size, device = inputs.x.shape[1:], inputs.x.device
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
    drops, differs = own[:, :1] - own[:, 1:], inputs.x != fill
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
    """The drop in output as each twelfth of a channel is replaced by the baseline `typical`."""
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
    size = max(1, _HELD // (n_orders * max(inputs.x[0].numel(), segments.count**2)))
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


@method(fill="typical")
def halving(inputs: AttributionInput, *, n_passes: Annotated[Count, Field(ge=6)] = 400) -> Tensor:
    """Shares of the target's log-odds, found by splitting the boxes that matter most.

    A box's effect is the mean of taking it out of the series, and of putting it alone into the
    baseline. The map adds up to the log-odds of the series less that of the baseline.
    """
    x, n = inputs.x, len(inputs.x)

    def log_odds(boxes: Tensor) -> Tensor:
        """Return `(2, N, B)` for boxes `(N, B, 4)`: for x without each box, and for it alone."""
        ends = (x, inputs.baseline), (inputs.baseline, x)
        outputs = [outputs_in_boxes(inputs.outputs, *pair, boxes, inputs.rows) for pair in ends]
        return inputs.model.log_odds(torch.stack(outputs).transpose(1, 2), inputs.target).mT

    boxes = whole_box(x).repeat(n, 1, 1)
    start, end = log_odds(boxes)
    values = end - start
    n_splits = (n_passes - 2) // 4
    # So many in a round that there are rounds enough to reach a single point.
    at_once = max(1, n_splits // math.ceil(math.log2(x[0].numel()) + 2))
    while n_splits and (box_sizes(boxes) > 1).any():
        count = min(at_once, n_splits, boxes.shape[1])
        urgency = values.abs().where(box_sizes(boxes) > 1, -1)
        order = urgency.argsort(dim=1, descending=True, stable=True)
        boxes, values = boxes.take_along_dim(order[..., None], 1), values.gather(1, order)
        parts = halves(boxes[:, :count])
        without, alone = log_odds(parts.flatten(1, 2))
        effects = ((end - without + alone - start) / 2).view(n, count, 2)
        shares = _shares(values[:, :count], effects, box_sizes(parts) > 0)
        boxes = torch.cat([boxes[:, count:], parts.flatten(1, 2)], 1)
        values = torch.cat([values[:, count:], shares.flatten(1)], 1)
        n_splits -= count
    channels, steps = box_sides(boxes, x)
    density = (values / box_sizes(boxes).clamp(min=1)).to(x)
    return torch.bmm((channels * density[..., None]).mT, steps.to(x))


def _shares(parents: Tensor, effects: Tensor, has_points: Tensor) -> Tensor:
    """Give two halves their effects, and what is left of their parent's value.

    The rest goes by the size of the effects, so that a half which does nothing gets nothing.
    """
    effects = effects.where(has_points, 0)
    rest = parents[..., None] - effects.sum(-1, keepdim=True)
    # Where neither half does anything by itself, rounding must not decide.
    weights = (effects.abs() + 1e-4 * rest.abs()).clamp(min=1e-30) * has_points
    return effects + rest * weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)


def _n_coalitions(n_samples: int | None, n_features: int) -> int:
    return n_samples or max(100, 5 * n_features)


def _check_cost(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    check_features(options, n_channels, n_steps)
    d = n_channels * math.ceil(n_steps / segment_steps(options["segment"], n_steps))
    if (given := options["feature_mask"]) is not None:
        d = int(given.max() - given.min()) + 1
    n = _n_coalitions(options["n_samples"], d)
    work = f"a surrogate of {d:,} segments on {n:,} passes a sample"
    cure = "Choose a longer segment=, a feature_mask= that joins channels, or fewer n_samples"
    require_memory(n * d + 32 * d * d, HOST, work, cure)
    if n * d > _COSTLY:
        warnings.warn(f"{work} will be slow. {cure}", stacklevel=1)


def ridge(bits: Tensor, y: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Return the coefficients of a weighted ridge regression with an intercept, in float64."""
    d, shares = bits.shape[1], weights / weights.sum()
    size = max(1, _HELD // 8 // d)  # coalitions that are held as doubles at once
    parts = list(zip(*(column.split(size) for column in (bits, y, weights, shares)), strict=True))
    mean = torch.stack([share @ rows.double() for rows, _, _, share in parts]).sum(0)
    gram, moments = alpha * torch.eye(d, dtype=y.dtype, device=HOST), torch.zeros_like(mean)
    for rows, outputs, weight, _ in parts:
        weighted = (centred := rows.double().sub_(mean)).T * weight
        gram.addmm_(weighted, centred)
        moments.addmv_(weighted, outputs - shares @ y)
    factor, failure = torch.linalg.cholesky_ex(gram)
    if failure or factor.diagonal().min() < 1e-3:  # too few coalitions: take the least norm
        return torch.linalg.pinv(gram, hermitian=True) @ moments  # type: ignore[no-any-return]
    return torch.cholesky_solve(moments[:, None], factor)[:, 0]


def _fit(
    inputs: AttributionInput,
    segments: Segments,
    n: int,
    draw: Callable[[Tensor, torch.Generator], None],
    weigh: Callable[[Tensor, AttributionInput], Tensor],
    alpha: float,
) -> Tensor:
    """Fit each sample's surrogate to `n` coalitions, which `draw` writes into `(n, d)` bits."""
    maps = []
    for part in inputs.split(max(1, _HELD // (n * segments.count))):
        bits = torch.zeros(len(part.x), n, segments.count, dtype=torch.bool, device=HOST)
        for own, generator in zip(bits, part.generators(), strict=True):
            draw(own, generator)
        sets = SetOutputs(part.outputs, part.baseline, part.x, segments, part.rows, n)
        outputs = sets.of(bits.to(part.x.device)).take_along_dim(part.target.view(-1, 1, 1), 2)
        for k, y in enumerate(outputs[..., 0].cpu().double()):
            weights = weigh(bits[k], part.select(slice(k, k + 1)))
            undefined = y.new_full((segments.count,), torch.nan)
            maps.append(ridge(bits[k], y, weights, alpha) if y.isfinite().all() else undefined)
    return segments.points(torch.stack(maps).to(inputs.x.dtype).to(inputs.x.device))


def _segments(
    inputs: AttributionInput, segment: int | None, feature_mask: Tensor | None
) -> Segments:
    numbers = inputs.features(segment, feature_mask)[0]
    return Segments.of(numbers - numbers.min())


@method(captum.attr.KernelShap, check=_check_cost)
def kernel_shap(
    inputs: AttributionInput,
    *,
    n_samples: Count | None = None,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
) -> Tensor:
    """Shapley values of segments by regression, on five samples a segment and at least 100."""
    d = (segments := _segments(inputs, segment, feature_mask)).count
    sizes = torch.arange(d, dtype=torch.float32, device=HOST)
    shares = ((d - 1) / (sizes * (d - sizes))).where(sizes > 0, 0)
    shares /= shares.sum()

    def draw(bits: Tensor, generator: torch.Generator) -> None:
        bits[0] = True
        for row in bits[2:]:
            size = int(torch.multinomial(shares, 1, replacement=True, generator=generator))
            noise = torch.randn(d, generator=generator, device=HOST)
            torch.gt(noise, noise.kthvalue(d - size).values, out=row)

    def weigh(bits: Tensor, _: AttributionInput) -> Tensor:
        return torch.where(bits.all(1) | ~bits.any(1), _ANCHOR_WEIGHT, 1.0).double()

    # One segment has only the full and the empty coalition.
    n = max(2, _n_coalitions(n_samples, d)) if d > 1 else 2
    return _fit(inputs, segments, n, draw, weigh, 0)


@method(captum.attr.Lime, check=_check_cost)
def lime(
    inputs: AttributionInput,
    *,
    n_samples: Count | None = None,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
    alpha: NonNegative = 1.0,
) -> Tensor:
    """A local ridge regression on segments, on five samples a segment and at least 100."""
    segments = _segments(inputs, segment, feature_mask)

    def draw(bits: Tensor, generator: torch.Generator) -> None:
        for rows in bits.split(inputs.rows):
            rows.copy_(torch.full(rows.shape, 0.5, device=HOST).bernoulli(generator=generator))

    def weigh(bits: Tensor, sample: AttributionInput) -> Tensor:
        """By the cosine between the sample and each coalition's series, from sums by segment."""
        x, baseline = (series.cpu().double() for series in (sample.x, sample.baseline))
        products = torch.cat([x * x, x * baseline, baseline * baseline])
        kept, *dropped = Segments(segments.numbers.cpu(), segments.count).sums(products)
        sums = [
            torch.stack([rows.double() @ kept + (~rows).double() @ v for v in dropped])
            for rows in bits.split(inputs.rows)
        ]
        dot, square = torch.cat(sums, 1)
        cosine = dot / square.sqrt().clamp(min=1e-8) / x.norm().clamp(min=1e-8)
        return (-(1 - cosine).square() / 2).exp()  # type: ignore[no-any-return]

    return _fit(inputs, segments, _n_coalitions(n_samples, segments.count), draw, weigh, alpha)
