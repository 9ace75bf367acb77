"""Methods that users bring: Captum-style classes and objects, and plain functions."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from xts_torch.attribution.job import Job
from xts_torch.support.layout import as_tensor


def from_class(explainer: type, job: Job, /, **options: Any) -> Tensor:
    """Build a Captum-style class on the model; each option goes where its name is taken."""
    accepted = inspect.signature(explainer).parameters
    for_init = {name: options.pop(name) for name in list(options) if name in accepted}
    return _call(explainer(job.network, **for_init), job, job.leaf(), job.target, options)


def from_object(explainer: Any, job: Job, /, **options: Any) -> Tensor:
    """Call an object that is already bound to the bare model."""
    x = job.network.native(job.x).requires_grad_()
    if not job.network.single_output:
        return _call(explainer, job, x, job.target, options)
    # A single output takes no target, and what speaks for class 1 speaks against class 0.
    direction = (2 * job.target - 1).view(-1, *[1] * (x.ndim - 1))
    return _call(explainer, job, x, None, options) * direction


def from_function(function: Callable[..., Any], job: Job, /, **options: Any) -> Tensor:
    """Call a function `(model, x, target)`."""
    x = job.network.native(job.x)
    return as_tensor(function(job.network.model, x, job.target.clone(), **options))


def _call(
    explainer: Any, job: Job, x: Tensor, target: Tensor | None, options: dict[str, Any]
) -> Tensor:
    accepted = inspect.signature(explainer.attribute).parameters
    offered = {
        "abs": False,
        "baselines": job.baseline.to(x).clone(),
        "internal_batch_size": job.rows,
        "perturbations_per_eval": job.copies,
        "nt_samples_batch_size": job.copies,
    }
    arguments = {name: value for name, value in offered.items() if name in accepted}
    return as_tensor(explainer.attribute(x, target=target, **arguments | options))
