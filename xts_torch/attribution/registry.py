"""What a method is and what it is given, for ours and for those that users bring.

A user's method works in the model's layout, so series and maps are converted on the way.
"""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from xts_torch.core.batch import Layout, RowIndex
from xts_torch.core.fills import RANDOM_FILLS, Fill, is_named
from xts_torch.core.schema import name_of
from xts_torch.core.streams import digest
from xts_torch.core.tensors import as_tensor, send
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.log_odds import LogOdds
from xts_torch.predict.prepared import PreparedModel

Run = TypeVar("Run", bound=Callable[..., Tensor])
Batching = Literal["rows", "pairs", "alone", "batch_dependent"]
Check = Callable[[Mapping[str, Any], int, int], None]
_BASELINES = {"baseline", "baselines"}


@dataclass(frozen=True)
class AttributionInput:
    """Series `(N, C, T)` without padding, and all that a method needs.

    Attributes:
        outputs: The model, as a function of such series.
        fill: What `baseline` was made from.
        rows: The cap on rows in one forward pass.
    """

    outputs: BatchModel
    x: Tensor
    target: Tensor
    baseline: Tensor
    fill: Fill
    rows: int
    seed: int

    @property
    def model(self) -> PreparedModel:
        return self.outputs.model

    @property
    def ids(self) -> Tensor:
        return self.outputs.batch.ids

    @property
    def n_channels(self) -> int:
        return self.x.shape[1]

    @property
    def n_steps(self) -> int:
        return self.x.shape[2]

    @property
    def copies(self) -> int:
        """How many altered copies of `x` fit in one pass."""
        return max(1, self.rows // len(self.x))

    @property
    def has_own_baseline(self) -> bool:
        return not is_named(self.fill, "zero")

    def select(self, rows: RowIndex, n_steps: int | None = None) -> "AttributionInput":
        """Return the input for some of the samples, cut to `n_steps`."""
        takes_all = isinstance(rows, slice) and len(self.x[rows]) == len(self.x)
        if takes_all and n_steps in (None, self.n_steps):
            return self
        x, baseline = (series[rows][..., :n_steps] for series in (self.x, self.baseline))
        outputs = self.outputs.select(rows)
        target = self.target[rows]
        return dataclasses.replace(self, outputs=outputs, x=x, target=target, baseline=baseline)

    def split(self, size: int) -> list["AttributionInput"]:
        """Return inputs of at most `size` samples, as even as can be."""
        n_parts = math.ceil(len(self.x) / size)
        each, spare = divmod(len(self.x), n_parts)
        ends = [k * each + min(k, spare) for k in range(n_parts + 1)]
        return [self.select(slice(ends[k], ends[k + 1])) for k in range(n_parts)]

    def leaf(self) -> Tensor:
        """Return a copy of `x` to differentiate by."""
        return self.x.clone().requires_grad_()

    def draw_baselines(self, n: int) -> Tensor:
        """Return `(n, *x.shape)` draws of a random fill, or `(1, *x.shape)` of a fixed one."""
        if not is_named(self.fill, *RANDOM_FILLS):
            return self.baseline[None]
        draws = [self.outputs.batch.fill(self.fill, self.seed, "baselines", k) for k in range(n)]
        return torch.stack(draws)[..., : self.n_steps]

    def generators(self) -> list[torch.Generator]:
        """Return one for each sample, on the host, so that its draws do not depend on the batch."""
        seeds = (digest(self.seed, sample) % 2**32 for sample in self.ids.tolist())
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def features(self, segment: int | None, feature_mask: Tensor | None) -> Tensor:
        """Number the `(1, C, T)` points by the groups that are replaced together.

        By default a group is a run of `segment` steps, or else T / 15, in one channel.
        """
        if feature_mask is not None:
            given = feature_mask[..., : self.n_steps].to(self.x.device)
            return given.expand(1, *self.x.shape[1:]).clone()
        steps = segment_steps(segment, self.n_steps)
        run = torch.arange(self.n_steps, device=self.x.device) // steps
        channel = torch.arange(self.n_channels, device=self.x.device)[:, None]
        return (channel * math.ceil(self.n_steps / steps) + run)[None]

    @torch.no_grad()
    def undefined_baseline(self) -> str:
        """Say so if the model is undefined at the baseline; otherwise return an empty string."""
        if self.outputs.in_passes(self.baseline).isfinite().all():
            return ""
        return (
            "the model's output is NaN or infinite at the baseline, as when it divides by a "
            "series' own deviation. Choose another, such as baseline='gaussian'"
        )


def segment_steps(segment: int | None, n_steps: int) -> int:
    """Return the steps in a segment; by default T / 15."""
    return segment or max(1, round(n_steps / 15))


@dataclass(frozen=True)
class Method:
    """A function `(inputs, **options) -> attributions`, and the facts about it.

    Attributes:
        captum_class: The class that also stands for it.
        batching: `rows`: as many samples as a pass has rows. `pairs`: half that, as each goes in
            with its baseline. `alone`: one by one, each with its own seed, so that random draws
            do not depend on the batch.
            `batch_dependent`: like `rows`, but the batch shapes the result.
        gradients: Whether it differentiates the model.
        baseline: Whether it reads the input's baseline.
        fill: Its baseline, unless the user chooses one.
        signed: Whether its sign means evidence for or against the target. That of a sensitivity
            does not.
        per_unit: Whether its map is a gradient, which shrinks as a channel's unit does.
        in_time: Whether it is tied to the time axis, and so cannot explain a spectrum.
        reference: Whether it knows nothing of what the model learned.
        needs_model: Whether it runs the model at all.
        precomputed: Whether its maps were made elsewhere, so that it cannot be run again.
        check: `check(options, n_channels, n_steps)` refuses what cannot work, before any work.
        why_nan: For a method that gives NaN to the samples that it cannot serve, says why.
        custom: A user's own function, class or object, which may leave the model changed.
    """

    run: Callable[..., Tensor]
    captum_class: type | None = None
    batching: Batching = "rows"
    gradients: bool = False
    reference: bool = False
    check: Check | None = None
    why_nan: Callable[[AttributionInput], str] | None = None
    custom: Any = None
    needs_model: bool = True
    precomputed: bool = False
    baseline: bool = True
    fill: str = "zero"
    signed: bool = True
    per_unit: bool = False
    in_time: bool = False

    @property
    def is_users(self) -> bool:
        return self.custom is not None

    def samples_per_call(self, rows: int) -> int:
        """Return how many samples to hand over at once."""
        return {"pairs": max(1, rows // 2), "alone": 1}.get(self.batching, rows)


METHODS: dict[str, Method] = {}


def method(captum_class: type | None = None, **facts: Any) -> Callable[[Run], Run]:
    """Declare a built-in method under its function's name. The `facts` are fields of `Method`."""

    def declare(run: Run) -> Run:
        METHODS[run.__name__] = Method(run, captum_class, **facts)
        return run

    return declare


def as_method(given: Any) -> Method:
    """Declare a user's class, object or function."""
    if not hasattr(given, "attribute"):
        takes_baseline = bool(_BASELINES & _accepted(given).keys())
        return Method(partial(_from_function, given), custom=given, baseline=takes_baseline)
    inner = getattr(given, "attribution_method", given)  # of a NoiseTunnel
    classes = (inner if isinstance(inner, type) else type(inner)).__mro__
    return Method(
        partial(_from_explainer, given),
        custom=given,
        gradients=any(base.__name__ == "GradientAttribution" for base in classes),
        baseline=bool(_BASELINES & _accepted(inner.attribute).keys()),
        signed=all(known.signed for known in METHODS.values() if known.captum_class in classes),
    )


class _InOwnLayout(nn.Module):
    """The outputs for series in the model's layout: a column for each class, or its `raw` ones."""

    def __init__(self, outputs: BatchModel, raw: bool) -> None:
        super().__init__()
        self.outputs = outputs
        self.raw = raw

    def forward(self, x: Tensor) -> Tensor:
        series = self.outputs.model.layout.to_standard(x)
        return self.outputs.raw(series) if self.raw else self.outputs.forward(series)


def _from_explainer(given: Any, inputs: AttributionInput, /, **options: Any) -> Tensor:
    """Build a Captum-style class on the model, or hand the model to a copy of such an object."""
    model = _InOwnLayout(inputs.outputs, raw=False)
    layout = inputs.model.layout
    if isinstance(given, type):  # each option goes where its name is taken
        for_init = {name: options.pop(name) for name in _accepted(given).keys() & options}
        explainer = given(model, **for_init)
    else:
        explainer = _handed(given, model)
    accepted = _accepted(explainer.attribute)
    if is_open := any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        accepted |= _accepted(getattr(explainer, "attribution_method", explainer).attribute)
    x, baseline = (layout.from_standard(series).clone() for series in (inputs.x, inputs.baseline))
    offered = {
        "abs": False,
        "baselines": baseline,
        "baseline": baseline,
        "internal_batch_size": inputs.rows,
        "perturbations_per_eval": inputs.copies,
        "nt_samples_batch_size": inputs.copies,
    }
    arguments: dict[str, Any] = {name: offered[name] for name in accepted.keys() & offered}
    if "target" in accepted or is_open:
        arguments["target"] = inputs.target
    return _standard(
        explainer.attribute(x.requires_grad_(), **arguments | options), x, layout, given
    )


def _handed(explainer: Any, model: _InOwnLayout) -> Any:
    """Return a copy of an explainer that holds `model` in place of whatever it was built on."""
    own = copy.copy(explainer)
    prepared = model.outputs.model
    # The user's own model keeps its attributes, so it stays wherever it answers in the same way.
    is_same = prepared.traits.n_outputs == prepared.n_targets and not isinstance(
        prepared.kind, LogOdds
    )
    bare = model.outputs.bare if is_same else None
    for name, value in getattr(explainer, "__dict__", {}).items():
        if name in ("forward_func", "model") and callable(value) and value is not bare:
            setattr(own, name, model)
        elif hasattr(value, "attribute") and not isinstance(value, type):
            setattr(own, name, _handed(value, model))
    return own


def _from_function(
    function: Callable[..., Any], inputs: AttributionInput, /, **options: Any
) -> Tensor:
    """Call a function `(model, x, target)`."""
    model = inputs.outputs.bare
    x = inputs.model.native(inputs.x)
    accepted = _accepted(function)
    if "baseline" in accepted:
        options["baseline"] = inputs.model.native(inputs.baseline)
    elif "baselines" in accepted.keys() - options and inputs.has_own_baseline:
        options["baselines"] = inputs.model.native(inputs.baseline)
    model = _InOwnLayout(inputs.outputs, raw=True) if model is None else model
    maps = function(model, x, inputs.target.clone(), **options)
    return _standard(maps, x, inputs.model.layout, function)


def _accepted(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        return {}


def _standard(maps: Any, x: Tensor, layout: Layout, given: Any) -> Tensor:
    attributions = as_tensor(maps) if maps is not None else x.new_empty(0)
    if attributions.shape != x.shape:
        raise ValueError(
            f"the method {name_of(given)} must return attributions shaped like x, "
            f"{tuple(x.shape)}, got {tuple(attributions.shape)}"
        )
    return layout.to_standard(send(attributions, x.device))
