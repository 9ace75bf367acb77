"""Methods that only run the model forwards. Each takes a job and its own options."""

from collections.abc import Sequence
from typing import Any

import captum.attr
import torch
from torch import Tensor

from xts_torch.attribution.job import Job
from xts_torch.streams import Stream
from xts_torch.support.errors import DefinitionError
from xts_torch.support.layout import Layout
from xts_torch.support.schema import Count, NonNegative


def _attribute(explainer: Any, job: Job, **options: Any) -> Tensor:
    result: Tensor = explainer.attribute(
        job.x, target=job.target, perturbations_per_eval=job.copies, **options
    )
    return result


def _features(job: Job, segment: int | None, feature_mask: Tensor | None) -> Tensor:
    """Return the groups of points that are replaced together."""
    if feature_mask is None:
        return job.segments(segment)
    try:
        return feature_mask.to(job.x.device).expand(1, *job.x.shape[1:]).clone()
    except RuntimeError:
        raise ValueError(
            f"feature_mask: expected the shape of one sample, {tuple(job.x.shape[1:])}, "
            f"got {tuple(feature_mask.shape)}"
        ) from None


def occlusion_window(
    x: Tensor,
    layout: Layout,
    window: int,
    stride: int,
    sliding_window_shapes: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return Captum's window and strides for a batch like `x`, after checking that they fit."""
    size = tuple(x.shape[1:])
    sides = tuple(sliding_window_shapes or layout.arrange(1, window))
    steps = tuple(strides or layout.arrange(1, stride))
    if not len(sides) == len(steps) == len(size) or any(
        side > whole or side < min(step, whole)
        for side, step, whole in zip(sides, steps, size, strict=True)
    ):
        raise DefinitionError(
            f"expected an occlusion window within a sample {size} and strides within the window, "
            f"got {sides} and {steps}"
        )
    return sides, steps


def occlusion(
    job: Job,
    *,
    window: Count = 1,
    stride: Count = 1,
    sliding_window_shapes: tuple[Count, ...] | None = None,
    strides: tuple[Count, ...] | None = None,
) -> Tensor:
    """The drop in output as a window of steps in one channel is replaced by the baseline."""
    shape, strides = occlusion_window(
        job.x, job.layout, window, stride, sliding_window_shapes, strides
    )
    explainer = captum.attr.Occlusion(job.network)
    return _attribute(
        explainer, job, sliding_window_shapes=shape, strides=strides, baselines=job.baseline
    )


def feature_ablation(job: Job, *, segment: Count = 1, feature_mask: Tensor | None = None) -> Tensor:
    """The drop in output as each segment of steps is replaced by the baseline."""
    explainer, features = (
        captum.attr.FeatureAblation(job.network),
        _features(job, segment, feature_mask),
    )
    return _attribute(explainer, job, baselines=job.baseline, feature_mask=features)


def feature_permutation(
    job: Job, *, segment: Count = 1, feature_mask: Tensor | None = None
) -> Tensor:
    """The drop in output as each segment is swapped among the samples of a batch."""
    if len(job.x) < 2:
        raise ValueError(
            "feature_permutation swaps values between samples, so it needs two or more of them "
            "and a batch_size of three or more"
        )
    explainer = captum.attr.FeaturePermutation(job.network)
    return _attribute(explainer, job, feature_mask=_features(job, segment, feature_mask))


def shapley_value_sampling(
    job: Job,
    *,
    n_samples: Count = 25,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
) -> Tensor:
    """Shapley values of segments, from `n_samples` random orders."""
    explainer = captum.attr.ShapleyValueSampling(job.network)
    features = _features(job, segment, feature_mask)
    return _attribute(
        explainer, job, baselines=job.baseline, feature_mask=features, n_samples=n_samples
    )


class _Ridge:
    """A weighted ridge regression, as the surrogate that Captum would take from scikit-learn."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def fit(self, batches: Any) -> None:
        # KernelShap weighs two rows a million times the others, which float32 cannot carry.
        x, y, weights = (column.cpu().double() for column in batches.dataset.tensors)
        y, weights = y.view(-1, 1), weights.view(-1, 1)
        x, y = (values - (weights * values).sum(0) / weights.sum() for values in (x, y))
        gram = x.T @ (weights * x) + self.alpha * torch.eye(x.shape[1], device="cpu")
        solution = torch.linalg.pinv(gram, hermitian=True) @ (x.T @ (weights * y))
        self.coefficients = solution.T.float().to(batches.dataset.tensors[0].device)

    def representation(self) -> Tensor:
        coefficients: Tensor = self.coefficients
        return coefficients


def _surrogate(
    explainer: Any, job: Job, alpha: float, n_samples: int | None, features: Tensor
) -> Tensor:
    explainer.interpretable_model = _Ridge(alpha)
    n_samples = n_samples or max(100, 5 * (int(features.max()) + 1))
    return _attribute(
        explainer, job, baselines=job.baseline, feature_mask=features, n_samples=n_samples
    )


def kernel_shap(
    job: Job,
    *,
    n_samples: Count | None = None,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
) -> Tensor:
    """Shapley values of segments by regression, on five samples a segment and at least 100."""
    features = _features(job, segment, feature_mask)
    return _surrogate(captum.attr.KernelShap(job.network), job, 0, n_samples, features)


def lime(
    job: Job,
    *,
    n_samples: Count | None = None,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
    alpha: NonNegative = 1.0,
) -> Tensor:
    """A local ridge regression on segments, on five samples a segment and at least 100."""
    features = _features(job, segment, feature_mask)
    return _surrogate(captum.attr.Lime(job.network), job, alpha, n_samples, features)


def random(job: Job) -> Tensor:
    """Uniform noise that ignores the model: the reference for chance."""
    noise = Stream.for_rows(job.ids, job.seed).fork("random").uniform(job.x[0].numel())
    return job.layout.from_standard(noise.unflatten(1, (job.n_channels, job.n_steps)))
