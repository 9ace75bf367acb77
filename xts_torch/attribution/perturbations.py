"""Methods that only run the model forwards. Each takes a job and its own options."""

from collections.abc import Mapping
from typing import Any

import captum.attr
from torch import Tensor

from xts_torch.attribution.job import Job
from xts_torch.attribution.methods import method
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import Count


def _attribute(explainer: Any, job: Job, **options: Any) -> Tensor:
    result: Tensor = explainer(job.outputs).attribute(
        job.x, target=job.target, perturbations_per_eval=job.copies, **options
    )
    return result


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


def _window(options: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the window's sides and its strides, as (channels, steps)."""
    sides = options["sliding_window_shapes"] or (1, options["window"])
    return tuple(sides), tuple(options["strides"] or (1, options["stride"]))


def _check_window(options: Mapping[str, Any], *size: int) -> None:
    sides, steps = _window(options)
    if not len(sides) == len(steps) == len(size) or any(
        side > whole or side < min(step, whole)
        for side, step, whole in zip(sides, steps, size, strict=True)
    ):
        raise DefinitionError(
            f"expected an occlusion window within a sample {size} and strides within the window, "
            f"got {sides} and {steps}"
        )


@method(captum.attr.Occlusion, check=_check_window)
def occlusion(
    job: Job,
    *,
    window: Count = 1,
    stride: Count = 1,
    sliding_window_shapes: tuple[Count, ...] | None = None,
    strides: tuple[Count, ...] | None = None,
) -> Tensor:
    """The drop in output as a window of steps in one channel is replaced by the baseline."""
    (channels, steps), strides = _window(locals())
    sides = (channels, min(steps, job.n_steps))  # a padded series may be shorter than the window
    return _attribute(
        captum.attr.Occlusion,
        job,
        sliding_window_shapes=sides,
        strides=strides,
        baselines=job.baseline,
    )


@method(captum.attr.FeatureAblation, check=check_features)
def feature_ablation(job: Job, *, segment: Count = 1, feature_mask: Tensor | None = None) -> Tensor:
    """The drop in output as each segment of steps is replaced by the baseline."""
    features = job.features(segment, feature_mask)
    return _attribute(
        captum.attr.FeatureAblation, job, baselines=job.baseline, feature_mask=features
    )


@method(captum.attr.FeaturePermutation, batching="mates", check=check_features)
def feature_permutation(
    job: Job, *, segment: Count = 1, feature_mask: Tensor | None = None
) -> Tensor:
    """The drop in output as each segment is swapped among the samples of a batch."""
    if len(job.x) < 2:
        raise ValueError(
            "feature_permutation swaps values between samples, so it needs two or more of them "
            "and a batch_size of three or more"
        )
    features = job.features(segment, feature_mask)
    return _attribute(captum.attr.FeaturePermutation, job, feature_mask=features)


@method(captum.attr.ShapleyValueSampling, batching="alone", check=check_features)
def shapley_value_sampling(
    job: Job,
    *,
    n_samples: Count = 25,
    segment: Count | None = None,
    feature_mask: Tensor | None = None,
) -> Tensor:
    """Shapley values of segments, from `n_samples` random orders."""
    return _attribute(
        captum.attr.ShapleyValueSampling,
        job,
        baselines=job.baseline,
        feature_mask=job.features(segment, feature_mask),
        n_samples=n_samples,
    )
