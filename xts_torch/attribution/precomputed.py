"""Maps that were made elsewhere, as a method."""

import dataclasses
from typing import Any

from torch import Tensor

from xts_torch.attribution.explainer import Explainer
from xts_torch.attribution.inputs import Job
from xts_torch.attribution.registry import Method
from xts_torch.batch import Layout, require_match
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import known_keys
from xts_torch.support.tensors import as_float, as_tensor


def _look_up(job: Job, *, maps: Tensor) -> Tensor:
    return maps[job.ids.to(maps.device)][..., : job.n_steps]


_GIVEN = Method(_look_up, needs_model=False, fixed=True)


def given(maps: Any, options: dict[str, Any]) -> Explainer:
    """Return the method whose map of a dataset's sample i is `maps[i]`."""
    [sign] = known_keys("option", options, ["sign"]).values() or ["abs"]
    template = Explainer.parse("magnitude", sign)
    values = as_float(as_tensor(maps)).detach()
    return dataclasses.replace(template, name="given", method=_GIVEN, options={"maps": values})


def fit_given(explainer: Explainer, layout: Layout, shape: tuple[int, int, int]) -> Explainer:
    """Bring the maps through the door, and require the `(N, C, T)` of the whole dataset."""
    maps = explainer.options["maps"]
    try:
        maps = Layout.of(maps, layout.data_format, "the maps").to_standard(maps)
        require_match("the maps", maps.shape, "the whole dataset", shape)
    except ValueError as error:
        raise DefinitionError(str(error)) from None
    return dataclasses.replace(explainer, options={"maps": maps})
