"""Methods that are built on another, which they take as the option `of`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from xts_torch.attribution.explainer import Explainer
from xts_torch.attribution.inputs import AttributionInput
from xts_torch.batch import Batch
from xts_torch.predict.views import View
from xts_torch.support.entries import parse_entries
from xts_torch.support.errors import DefinitionError, located


def _build(given: Any, own: dict[str, Any]) -> Explainer:
    return Explainer.parse(given, own.pop("sign", "abs"), **own)


def _parse(of: Any, n_channels: int, n_steps: int) -> Explainer:
    with located("of"):
        found = parse_entries(of, "method", _build)
        if len(found) > 1:
            raise DefinitionError("expected one method")
        like = Batch.of(torch.empty(0, n_channels, n_steps, device="cpu"))
        return next(iter(found.values())).fitted(like, View())


def check_inner(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    """Refuse an inner method that cannot work."""
    _parse(options["of"], n_channels, n_steps)


def inner_method(inputs: AttributionInput, of: Any) -> Explainer:
    """Return the inner method, with the input's seed and any baseline that was chosen for it."""
    inner = _parse(of, *inputs.outputs.batch.x.shape[1:])
    fill = inputs.fill if inputs.has_own_baseline else inner.fill
    return dataclasses.replace(inner, fill=fill, seed=inputs.seed, batch_size=inputs.rows)
