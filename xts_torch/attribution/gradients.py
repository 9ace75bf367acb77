"""Methods that differentiate the model. Each takes a job and its own options."""

from typing import Annotated, Literal

import captum.attr
import torch
from torch import Tensor, nn

from xts_torch.attribution.job import Job
from xts_torch.support.schema import Count, NonNegative, any_case

_Rule = Literal[
    "gausslegendre", "riemann_left", "riemann_right", "riemann_middle", "riemann_trapezoid"
]
_Statistic = Literal["smoothgrad", "smoothgrad_sq", "vargrad"]


def _tensor(result: object) -> Tensor:
    assert isinstance(result, Tensor)
    return result.detach()


def saliency(job: Job) -> Tensor:
    """The gradient."""
    return _tensor(captum.attr.Saliency(job.network).attribute(job.leaf(), job.target, abs=False))


def input_x_gradient(job: Job) -> Tensor:
    """The gradient times the input."""
    return _tensor(captum.attr.InputXGradient(job.network).attribute(job.leaf(), job.target))


def integrated_gradients(
    job: Job,
    *,
    n_steps: Count = 50,
    rule: Annotated[_Rule, any_case("rule", _Rule)] = "gausslegendre",
    multiply_by_inputs: bool = True,
) -> Tensor:
    """The gradient, integrated from the baseline to the input."""
    explainer = captum.attr.IntegratedGradients(job.network, multiply_by_inputs)
    return _tensor(
        explainer.attribute(
            job.x,
            job.baseline,
            job.target,
            n_steps=n_steps,
            method=rule,
            internal_batch_size=job.rows,
        )
    ).to(job.x.dtype)


def _deep_lift(job: Job, baseline: Tensor) -> Tensor:
    attributions, delta = captum.attr.DeepLift(job.network).attribute(
        job.leaf(), baseline, job.target, return_convergence_delta=True
    )
    if (delta.abs() > 1e-3 * attributions.abs().flatten(1).sum(1) + 1e-5).any():
        job.warn(
            "DeepLift's attributions do not add up to the change in output: the model has "
            "overlapping max-pooling, or non-linearities that it cannot hook (F.relu, GELU, LSTM, "
            "attention), through which it acts as input_x_gradient. Prefer integrated_gradients"
        )
    return _tensor(attributions)


def deep_lift(job: Job) -> Tensor:
    """DeepLift's rescale rule against the baseline."""
    return _deep_lift(job, job.baseline)


def deep_lift_shap(job: Job, *, n_baselines: Count = 10, baselines: Tensor | None = None) -> Tensor:
    """DeepLift, averaged over draws of a random baseline or over the rows of `baselines`."""
    draws = job.draw_baselines(n_baselines) if baselines is None else baselines.to(job.x)[:, None]
    if len(draws) == 1:
        job.warn(
            "with one fixed baseline, deep_lift_shap is deep_lift. "
            "Give baseline='gaussian', or baselines= with several series"
        )
    return torch.stack([_deep_lift(job, draw.expand_as(job.x).clone()) for draw in draws]).mean(0)


def gradient_shap(
    job: Job, *, n_samples: Count = 50, stdevs: NonNegative = 0.0, baselines: Tensor | None = None
) -> Tensor:
    """Expected gradients at random points between the baselines and the input."""
    pool = (
        job.draw_baselines(min(n_samples, 10))[:, 0] if baselines is None else baselines.to(job.x)
    )
    explainer = captum.attr.GradientShap(job.network)
    total = torch.zeros_like(job.x)
    for done in range(0, n_samples, job.rows):  # Captum would put all draws in one pass
        count = min(job.rows, n_samples - done)
        total += count * _tensor(explainer.attribute(job.leaf(), pool, count, stdevs, job.target))
    return total / n_samples


def smoothgrad(
    job: Job,
    *,
    nt_samples: Count = 25,
    stdevs: NonNegative | None = None,
    nt_type: Annotated[_Statistic, any_case("nt_type", _Statistic)] = "smoothgrad",
) -> Tensor:
    """The gradient, averaged over noisy copies; the noise defaults to 0.2 of the series' own."""
    noise = 0.2 * float(job.x.std(correction=0)) if stdevs is None else stdevs
    tunnel = captum.attr.NoiseTunnel(captum.attr.Saliency(job.network))
    return _tensor(
        tunnel.attribute(
            job.leaf(), nt_type, nt_samples, job.rows, noise, target=job.target, abs=False
        )
    )


def _through_relus(job: Job, explainer: type, name: str) -> Tensor:
    if not any(isinstance(module, nn.ReLU) for module in job.network.modules()):
        job.warn(f"the model has no nn.ReLU module, so {name} is the plain gradient (saliency)")
    return _tensor(explainer(job.network).attribute(job.leaf(), job.target))


def guided_backprop(job: Job) -> Tensor:
    """The gradient, keeping only positive signals through active ReLUs."""
    return _through_relus(job, captum.attr.GuidedBackprop, "guided_backprop")


def deconvolution(job: Job) -> Tensor:
    """The gradient, keeping only positive signals through all ReLUs."""
    return _through_relus(job, captum.attr.Deconvolution, "deconvolution")
