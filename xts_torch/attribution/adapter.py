"""One call for every attribution method."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from xts_torch.attribution.explainer import Explainer, warn_constant
from xts_torch.attribution.registry import AttributionInput, Method
from xts_torch.core.batch import Batch, Layout, require_match
from xts_torch.core.errors import DefinitionError, NotApplicableError, collect_warnings, warn
from xts_torch.core.fills import Fill
from xts_torch.core.schema import known_keys
from xts_torch.core.tensors import TensorLike, as_float, as_tensor
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.options import Domain, Options, Sign
from xts_torch.predict.predictor import Model, as_predictor
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import Memory, prepared
from xts_torch.predict.views import Outputs, View

_SHARED_OPTIONS = ("sign", "baseline", "batch_size", "seed")


def _look_up(inputs: AttributionInput, *, maps: Tensor, outputs: tuple[int, ...]) -> Tensor:
    rows = inputs.ids.to(maps.device)
    output = inputs.outputs.batch.output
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
    maps = explainer.options["maps"]
    layout = like.layout
    _, n_channels, n_steps = like.x.shape
    n_axes = 3 if layout.flat else 4  # with one for the outputs
    each_has_one = maps.ndim == n_axes and maps.shape[:2] == (n, len(view.outputs))
    outputs = view.outputs if each_has_one else ()
    try:
        maps = maps.flatten(0, 1) if outputs else maps
        maps = Layout.of(maps, layout.data_format, "the maps").to_standard(maps)
        expected = (n * (len(outputs) or 1), n_channels, view.n_points(n_steps))
        require_match("the maps", maps.shape, "the whole dataset", expected)
    except ValueError as error:
        raise DefinitionError(str(error)) from None
    return dataclasses.replace(explainer, options={"maps": maps, "outputs": outputs})


class CaptumAdapter:
    """Explains a model with one method, and leaves the model and the generators as they were.

    Args:
        method: A name (`xts list` shows them with their options), a Captum class, an object with
            Captum's `attribute`, or a function `(model, x, target) -> attributions`.
        sign: See `compare`, which also describes `output`, `data_format`, `donors` and `n_donors`.
        baseline: What stands for an absent point: a name, a number, a tensor or a function
            of x. The default is `zero`, except for `halving` and the methods named `..._typical`.
            `background` is refused, since with it even an untrained network finds the mask.
        batch_size: The most rows in one forward pass; by default chosen for the device. DeepLift
            needs at least two.
        seed: The seed of the method's random numbers and of a random baseline.
        **options: The method's own, such as `n_steps` for integrated gradients and `window` for
            occlusion. `xts list` shows those of each method.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(20, 2))
        >>> CaptumAdapter(model, "occlusion", window=4).attribute(torch.ones(3, 1, 20)).shape
        torch.Size([3, 1, 20])
    """

    def __init__(
        self,
        model: Model,
        method: Any,
        *,
        sign: Sign = Options.sign,
        baseline: Fill | None = None,
        batch_size: int | None = None,
        seed: int = Options.seed,
        output: str | None = None,
        data_format: str | None = None,
        donors: Any = None,
        n_donors: int = Options.n_donors,
        **options: Any,
    ) -> None:
        self._explainer = Explainer.parse(method, sign, baseline, batch_size, seed, **options)
        self.model = model
        self.__name__ = self._explainer.name
        self._predictor = as_predictor(model, output)
        self._options = Options(
            batch_size=batch_size,
            seed=seed,
            output=self._predictor.declared,
            data_format=data_format,
            donors=donors,
            n_donors=n_donors,
        )
        self._memory = Memory()

    def attribute(
        self,
        x: TensorLike,
        target: TensorLike | None = None,
        sample_ids: TensorLike | None = None,
        *,
        lengths: TensorLike | None = None,
        outputs: Outputs = None,
        domain: Domain = "time",
    ) -> Tensor:
        """Explain a batch of series.

        Args:
            x: A tensor or an array, `(N, C, T)` or `(N, T)`.
            target: The classes to explain; by default the predicted ones.
            sample_ids: A number for each sample, by default 0..N-1. With the seed, it decides the
                sample's random numbers.
            lengths: Each series' own number of steps. The padding after them gets 0.
            outputs: For a forecast or labels per step: the horizons or steps to explain, counted
                from 0, or `"all"`. By default six, evenly spread from the first to the last.
            domain: `"frequency"` explains the amplitude spectrum in place of the steps. The phase
                is held fixed.

        Returns:
            The attributions, with the shape and the device of `x`, and without a graph. With
            `outputs` they are `(N, outputs, C, T)`. In frequency, T // 2 + 1 bins replace T.
        """
        given = as_tensor(x)
        like = given if given.is_floating_point() else as_float(given)
        if not len(given):
            return torch.empty_like(like)
        samples = Batch.given(given, self._options.data_format, "x", sample_ids, lengths)
        options = self._options
        if outputs is not None or domain != options.domain:
            options = dataclasses.replace(options, outputs=outputs, domain=domain)
        if self.model is not self._predictor and self.model is not self._predictor.model:
            self._predictor = as_predictor(self.model, options.output)
        pool = given if options.donors is None else options.donors
        explainer = self._explainer.fitted(samples, options.view, pool)
        with collect_warnings(), prepared(self._predictor, samples, options, self._memory) as model:
            batch = model.ask(samples, target, predict=bool(fills := explainer.pool_fills))
            if fills:
                batch = DonorPool(model, samples, samples).attach(batch, "typical" in fills)
            maps = explainer.explain(model, batch)
            _check(maps, explainer, model, batch)
        maps = explainer.as_returned(maps, batch, model)
        maps = samples.layout.from_standard(maps).to(like.device).to(like.dtype)
        return maps.view(len(given), -1, *maps.shape[1:]) if model.view.outputs else maps


def _check(maps: Tensor, explainer: Explainer, model: PreparedModel, batch: Batch) -> None:
    """Warn of maps that hold NaN, or that are constant."""
    lows, highs = maps.flatten(1).aminmax(dim=1)
    if batch.valid is None and all(0 < width < math.inf for width in (highs - lows).tolist()):
        return
    if (unserved := explainer.unserved(maps, batch)).any():
        error = explainer.why_unserved(explainer.name, model, batch[unserved.nonzero()[:, 0]])
        if unserved.all() and isinstance(error, NotApplicableError):
            raise error
        warn("undefined", f"{int(unserved.sum())} of {len(batch)} maps hold NaN: {error}")
    warn_constant(explainer.name, explainer.count_constant(maps, batch, model), len(batch))


def parse_method(method: Any, written: dict[str, Any], options: Options) -> Explainer:
    """Validate one entry of a list of methods: an array, an adapter, or a method with options."""
    if hasattr(method, "shape") and not callable(method):
        return precomputed(method, written, options.sign)
    if isinstance(method, CaptumAdapter) and not written:
        if method._options.donors is not None and method._options.donors is not options.donors:
            raise DefinitionError("all methods share one pool; pass donors= to the call itself")
        return method._explainer
    # A user's own options keep their letter case.
    own = {
        key.casefold() if key.casefold() in _SHARED_OPTIONS else key: value
        for key, value in zip(map(str, written), written.values(), strict=True)
    }
    shared: Any = {name: getattr(options, name) for name in ("sign", "batch_size", "seed")}
    return Explainer.parse(method, **shared | own)
