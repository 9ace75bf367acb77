"""KernelShap and Lime, which fit a linear model of the output as segments are switched on and off.

They draw the coalitions that Captum draws, but keep each as a row of bits and run all samples'
together. Captum's loop takes most of a minute, and gigabytes, for a sample of many channels.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import captum.attr
import torch
from torch import Tensor

from xts_torch.attribution.perturbations import HELD, check_features
from xts_torch.attribution.registry import AttributionInput, method, segment_steps
from xts_torch.core.schema import Count, NonNegative
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.engine.edited_outputs import SetOutputs
from xts_torch.engine.edits import Segments

_ANCHOR_WEIGHT = 1e6  # of the full and the empty coalition, which KernelShap has to fit exactly
_COSTLY = 2e8  # coalitions x segments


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
    d = bits.shape[1]
    shares = weights / weights.sum()
    size = max(1, HELD // 8 // d)  # coalitions that are held as doubles at once
    parts = list(zip(*(column.split(size) for column in (bits, y, weights, shares)), strict=True))
    mean = torch.stack([share @ rows.double() for rows, _, _, share in parts]).sum(0)
    gram = alpha * torch.eye(d, dtype=y.dtype, device=HOST)
    moments = torch.zeros_like(mean)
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
    for part in inputs.split(max(1, HELD // (n * segments.count))):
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
