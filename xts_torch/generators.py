"""One NumPy series of a component, under the names and defaults of xaitimesynth's `generators`.

They are for scripts that move over.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xts_torch.synthetic.dataset import SyntheticTSDataset
from xts_torch.synthetic.definition_builder import DefinitionBuilder
from xts_torch.synthetic.registry import component_from_dict, find_component_type
from xts_torch.synthetic.user_components import manual

Series = NDArray[np.float64]


def generate_component(
    component_type: str,
    n_timesteps: int,
    rng: np.random.RandomState | None = None,
    length: int | None = None,
    **params: Any,
) -> Series:
    """Draw one series of the component of that name, as a NumPy array.

    Args:
        rng: The generator that seeds the draw; by default a new one.
        length: The number of values, if it is not `n_timesteps`.

    Examples:
        >>> generate_component("trend", 3, endpoints=[1, 2])
        array([1. , 1.5, 2. ])
    """
    component = component_from_dict({"type": component_type, **params})
    rng = rng or np.random.RandomState()
    steps = n_timesteps if length is None else length
    if steps == 0:
        return np.empty(0)
    if component.kind.name == manual.__name__ and component.params["generator"]:
        own = {k: v for k, v in params.items() if k not in ("values", "generator")}
        return np.asarray(
            params["generator"](n_timesteps=n_timesteps, rng=rng, length=steps, **own)
        )
    task = DefinitionBuilder(max(n_timesteps, steps), n_samples=1, normalization="none")
    task.for_class(0).add_feature(component, start=0, length=steps)
    seed = int.from_bytes(rng.bytes(7), "little")
    return SyntheticTSDataset(task, seed=seed, dtype=torch.float64)[0].x[0, :steps].numpy()


def _generator(name: str) -> Callable[..., Series]:
    """Return `generate_component` for one name, with that component's parameters spelled out."""
    kind = find_component_type(name)
    ordinary = inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = kind.defaults | kind.dict_defaults | {"rng": None, "length": None}
    own = [inspect.Parameter(key, ordinary, default=value) for key, value in defaults.items()]
    others = inspect.Parameter("params", inspect.Parameter.VAR_KEYWORD)
    signature = inspect.Signature([inspect.Parameter("n_timesteps", ordinary), *own, others])

    def generate(*args: Any, **keywords: Any) -> Series:
        given = signature.bind(*args, **keywords).arguments
        further = given.pop("params", {})
        return generate_component(name, **given, **further)

    generate.__name__ = generate.__qualname__ = f"generate_{name}"
    generate.__doc__ = kind.shape.__doc__
    generate.__signature__ = signature  # type: ignore[attr-defined]
    return generate


generate_constant = _generator("constant")
generate_ecg_like = _generator("ecg_like")
generate_gaussian_noise = _generator("gaussian_noise")
generate_gaussian_pulse = _generator("gaussian_pulse")
generate_manual = _generator("manual")
generate_peak = _generator("peak")
generate_pseudo_periodic = _generator("pseudo_periodic")
generate_random_walk = _generator("random_walk")
generate_red_noise = _generator("red_noise")
generate_seasonal = _generator("seasonal")
generate_trend = _generator("trend")
generate_trough = _generator("trough")
generate_uniform = _generator("uniform")

__all__ = sorted(name for name in vars() if name.startswith("generate_"))
