"""Methods that are built on another, which they take as the option `of`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from xts_torch.attribution.explainer import Explainer, parse_inner
from xts_torch.attribution.inputs import AttributionInput
from xts_torch.core.batch import Batch
from xts_torch.core.errors import located
from xts_torch.predict.options import View


def _parse(of: Any, n_channels: int, n_steps: int) -> Explainer:
    inner, like = parse_inner(of), Batch.of(torch.empty(0, n_channels, n_steps, device="cpu"))
    with located("of"):
        return inner.fitted(like, View())


def check_inner(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    """Refuse an inner method that cannot work."""
    _parse(options["of"], n_channels, n_steps)


def inner_method(inputs: AttributionInput, of: Any) -> Explainer:
    """Return the inner method, with the input's seed and any baseline that was chosen for it."""
    inner = _parse(of, *inputs.outputs.batch.x.shape[1:])
    fill = inputs.fill if inputs.has_own_baseline else inner.fill
    return dataclasses.replace(inner, fill=fill, seed=inputs.seed, batch_size=inputs.rows)
