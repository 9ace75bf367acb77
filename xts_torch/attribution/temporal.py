"""Methods made for time series: on top of other methods, or by learning a mask."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from xts_torch.attribution.explainer import check_inner, inner_method
from xts_torch.attribution.perturbations import check_window, occlude, window_of
from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Count, Index, NonNegative, Positive, any_case, plain
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import to_steps
from xts_torch.predict.outputs import Logits

_Loss = Literal["log", "cross_entropy", "mse"]
_Perturbation = Literal["fade", "moving_average", "baseline", "blur"]
_Choice = Literal["best", "extremal"]
Loss = Annotated[_Loss, any_case("loss", _Loss)]
Share = Annotated[NonNegative, Field(le=1)]
Areas = Annotated[
    tuple[Share, ...],
    Field(min_length=1),
    BeforeValidator(lambda a: a if isinstance(a := plain(a), list | tuple) else [a]),
]
_AREAS = (0.02, 0.05, 0.1, 0.2, 0.4)
_NEARLY = 0.05  # of the way from the best mask's error to that of an empty mask
Perturb = Callable[[Tensor], Tensor]  # from masks (A, N, C, T) to series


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
    total = torch.zeros_like(inputs.x)
    count = torch.zeros_like(inputs.x)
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
    low = values.amin(axis, keepdim=True)
    high = values.amax(axis, keepdim=True)
    return (values - low) / (high - low).where(high > low, 1)


@method(check=check_inner)
def tsr(inputs: AttributionInput, *, of: Any = "saliency") -> Tensor:
    """How much another method's map moves as each step, and then each point, is masked."""
    inner = inner_method(inputs, of)
    batch = inputs.outputs.batch
    device = inputs.x.device
    channels, steps = (torch.arange(n, device=device) for n in inputs.x.shape[1:])

    def explain(sample: Tensor, x: Tensor) -> Tensor:
        part = batch[sample]  # with the samples' own ids, so a random method keeps its noise
        return inner.explain(inputs.model, part, part.padded(x, part.x))

    def movements(wanted: Tensor) -> Tensor:
        """For each True of `(N, C or 1, T)`, mask that point, or that whole step."""
        found = torch.zeros_like(wanted, dtype=inputs.x.dtype)
        for cells in filter(len, wanted.nonzero().split(inputs.rows)):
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
        raise DefinitionError("expected series to take values from", ("reference",))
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
    """Occlusion that fills from the same steps of `n_samples` random series of the donors' pool.

    `reference` takes other series to fill from.
    """
    sides, strides = window_of(locals())
    if reference.shape[-1] < inputs.n_steps:
        raise ValueError(f"reference: expected {inputs.n_steps} steps, got {reference.shape[-1]}")
    draws = (
        Stream.for_rows(inputs.ids, inputs.seed).fork("reference").below(len(reference), n_samples)
    )
    total = torch.zeros_like(inputs.x)
    for rows in draws.to(reference.device).unbind(1):
        drawn, following = (
            reference[k, :, : inputs.n_steps].to(inputs.x.dtype).to(inputs.x.device)
            for k in (rows, (rows + 1) % len(reference))
        )
        is_itself = (drawn == inputs.x).flatten(1).all(1)
        fill = following.where(is_itself.view(-1, 1, 1), drawn)
        total += occlude(inputs, fill, sides, strides)
    return total / n_samples


class _OutputError:
    """How far the outputs for copies `(A, N, C, T)` of the series are from the clean ones."""

    def __init__(self, inputs: AttributionInput, loss: str | None) -> None:
        self.inputs = inputs
        self.loss = loss
        with torch.no_grad():
            self.clean: Tensor = inputs.outputs(inputs.x)

    def __call__(self, series: Tensor) -> Tensor:
        """Return `(A, N)`."""
        model = self.inputs.model
        out: Tensor = self.inputs.outputs(series.flatten(0, 1)).view(*series.shape[:2], -1)
        if self.loss == "mse" or not isinstance(model.kind, Logits):
            return (out - self.clean).square().mean(-1)
        logs = model.kind.log_scores(out, model.traits.n_outputs)
        if self.loss == "cross_entropy":
            return -(model.scores(self.clean) * logs).sum(-1)
        return -torch.take_along_dim(logs, self.inputs.target.view(1, -1, 1), -1).squeeze(-1)


def _blur(x: Tensor, widest: float) -> Perturb:
    """Return a Gaussian blur of deviation `widest (1 - m)`, cut off where its weights vanish."""
    reach = min(x.shape[-1] - 1, math.ceil(5.5 * widest))
    pad = torch.nn.functional.pad
    # The two steps at each distance share a weight, so they are added first.
    taps = [pad(v, (reach, reach)).unfold(-1, 2 * reach + 1, 1) for v in (x, torch.ones_like(x))]
    pairs = torch.stack([t[..., reach:] + pad(t[..., :reach].flip(-1), (1, 0)) for t in taps], -1)
    squares = torch.arange(reach + 1, device=x.device).square().to(x)
    terms = torch.cat([pairs, pairs * squares[:, None]], -1)  # (N, C, T, distances, 4)

    def perturb(mask: Tensor) -> Tensor:
        # The derivative is written out, since autograd would keep every weight several times over.
        deviation = (widest * (1 + 1e-7 - mask.detach())).movedim(0, -1).contiguous()
        weights = ((-0.5 / deviation.square())[..., None] * squares).clamp_(min=-70).exp_()
        total, norm, total_moment, norm_moment = (weights @ terms).unbind(-1)
        blurred = total / norm
        slope = -widest * (total_moment - blurred * norm_moment) / (norm * deviation**3)
        return blurred.movedim(-1, 0) + slope.movedim(-1, 0) * (mask - mask.detach())

    return perturb


def _perturbation(inputs: AttributionInput, kind: str, sigma: float, window: int) -> Perturb:
    if kind == "blur":
        return _blur(inputs.x, sigma)
    towards = inputs.baseline
    if kind == "fade":
        towards = inputs.x.mean(-1, keepdim=True)
    elif kind == "moving_average":
        towards = torch.avg_pool1d(inputs.x, 2 * window + 1, 1, window)
    return lambda mask: torch.addcmul(towards, mask, inputs.x - towards)


@method(gradients=True)
def dynamask(
    inputs: AttributionInput,
    *,
    area: Areas | None = None,
    n_steps: Count = 500,
    perturbation: Annotated[_Perturbation, any_case("perturbation", _Perturbation)] = "fade",
    sigma: Positive = 2.0,
    window: Count = 2,
    loss: Loss | None = None,
    size_weight: NonNegative = 0.5,
    size_growth: Positive = 100.0,
    smoothness: NonNegative = 0.0,
    learning_rate: Positive = 0.1,
    momentum: Share = 0.9,
    deletion: bool = False,
    choice: Annotated[_Choice, any_case("choice", _Choice)] = "best",
) -> Tensor:
    """The mask of a given `area` that best keeps the output, when the rest is faded or blurred.

    Without an `area`, several are tried, and the smallest that nearly equals the best is kept.
    """
    searches = area is None
    area = area or _AREAS
    error = _OutputError(inputs, loss)
    perturb = _perturbation(inputs, perturbation, sigma, window)
    n_points = inputs.x[0].numel()
    sign = -1 if deletion else 1
    zeros = [to_steps(1 - share, n_points) for share in sorted(area)]
    places = torch.arange(n_points, device=inputs.x.device)
    ideals = torch.stack([places >= count for count in zeros]).to(inputs.x)[:, None]

    def errors(mask: Tensor) -> Tensor:
        return sign * error(perturb(1 - mask if deletion else mask))

    def fit(ideal: Tensor) -> Tensor:
        mask = inputs.x.new_full((len(ideal), *inputs.x.shape), 0.5)
        velocity = torch.zeros_like(mask)
        for step in range(n_steps):
            mask.requires_grad_()
            # Step by step, as the authors lay it out, so that ties favour no channel.
            size = (mask.mT.flatten(2).sort(stable=True).values - ideal).square().mean(-1)
            total = errors(mask) + size_weight * size_growth ** (step / n_steps) * size
            if smoothness and inputs.n_steps > 1:
                total = total + smoothness * mask.diff().abs().mean((2, 3))
            # Summed over samples, but averaged over areas as in the original.
            [gradient] = torch.autograd.grad(total.sum() / len(area), mask)
            velocity.mul_(momentum).add_(gradient)
            mask = mask.detach().sub(velocity, alpha=learning_rate).clamp_(0, 1)
        return mask

    masks = [fit(ideal) for ideal in ideals.split(inputs.copies)]
    with torch.no_grad():
        final = torch.cat([errors(mask) for mask in masks])
        chosen = final.argmin(0)
        if searches:
            best = final.amin(0)
            empty = errors(torch.zeros_like(inputs.x)[None])[0]
            chosen = (final <= best + _NEARLY * (empty - best).abs()).int().argmax(0)
        elif choice == "extremal":  # the smallest that does as well as the whole series
            enough = final < sign * error(inputs.x[None])
            chosen = enough.int().argmax(0).where(enough.any(0), chosen)
    mask = torch.cat(masks).take_along_dim(chosen.view(1, -1, 1, 1), 0)
    if not searches:
        return mask[0]
    # Area that the model does not need would go to the last steps, which it may never read.
    probes = [torch.full_like(mask, 0.5).requires_grad_(), mask.clone().requires_grad_()]
    slopes = torch.autograd.grad([errors(probe).sum() for probe in probes], probes)
    return mask.where((slopes[0] != 0) | (slopes[1] != 0), 0)[0]


@method(gradients=True)
def extremal_mask(
    inputs: AttributionInput,
    *,
    n_steps: Count = 500,
    loss: Loss | None = "mse",
    size_weight: NonNegative = 1.0,
    learning_rate: Positive = 0.01,
) -> Tensor:
    """The smallest mask that keeps the output, when the rest becomes the baseline."""
    error = _OutputError(inputs, loss)
    perturb = _perturbation(inputs, "baseline", 0, 0)
    mask = torch.full_like(inputs.x, 0.5)[None].requires_grad_()
    optimizer = torch.optim.Adam([mask], learning_rate)
    for _ in range(n_steps):
        total = error(perturb(mask.clamp(0, 1))) + size_weight * mask.abs().mean((2, 3))
        [mask.grad] = torch.autograd.grad(total.sum(), mask)
        optimizer.step()
    return mask.detach()[0].clamp(0, 1)
