"""Maps that were made elsewhere, as a method."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from xts_torch.attribution.explainer import Explainer
from xts_torch.attribution.inputs import AttributionInput
from xts_torch.attribution.registry import Method
from xts_torch.core.batch import Batch, Layout, require_match
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import known_keys
from xts_torch.core.tensors import as_float, as_tensor
from xts_torch.predict.options import View


def _look_up(inputs: AttributionInput, *, maps: Tensor, outputs: tuple[int, ...]) -> Tensor:
    rows, output = inputs.ids.to(maps.device), inputs.outputs.batch.output
    if output is not None and outputs:
        places = [outputs.index(number) for number in output.tolist()]
        rows = rows * len(outputs) + torch.tensor(places, device=maps.device)
    return maps[rows][..., : inputs.n_steps]


_PRECOMPUTED = Method(_look_up, needs_model=False, precomputed=True, baseline=False)


def precomputed(maps: Any, options: dict[str, Any], sign: str) -> Explainer:
    """Return the method whose map of a dataset's sample i is `maps[i]`."""
    [sign] = known_keys("option", options, ["sign"]).values() or [sign]
    template = Explainer.parse("magnitude", sign)
    values = as_float(as_tensor(maps)).detach()
    return dataclasses.replace(
        template, name="given", method=_PRECOMPUTED, options={"maps": values}
    )


def fit_precomputed(explainer: Explainer, like: Batch, n: int, view: View) -> Explainer:
    """Convert the maps to `(rows, C, T)`, and require the shape of the whole dataset."""
    maps, layout, (_, n_channels, n_steps) = explainer.options["maps"], like.layout, like.x.shape
    each_has_one = maps.ndim == 4 - layout.flat and maps.shape[:2] == (n, len(view.outputs))
    outputs = view.outputs if each_has_one else ()
    try:
        maps = maps.flatten(0, 1) if outputs else maps
        maps = Layout.of(maps, layout.data_format, "the maps").to_standard(maps)
        expected = (n * (len(outputs) or 1), n_channels, view.n_points(n_steps))
        require_match("the maps", maps.shape, "the whole dataset", expected)
    except ValueError as error:
        raise DefinitionError(str(error)) from None
    return dataclasses.replace(explainer, options={"maps": maps, "outputs": outputs})
