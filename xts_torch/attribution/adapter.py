"""One call for every attribution method."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xts_torch.attribution.explainer import Explainer, Sign, warn_constant
from xts_torch.attribution.precomputed import precomputed
from xts_torch.batch import Batch, Layout
from xts_torch.fills import Fill
from xts_torch.predict.donors import N_DONORS, DonorPool
from xts_torch.predict.predictor import Model, Predictor, as_predictor
from xts_torch.predict.preparing import Remembered
from xts_torch.predict.views import Domain, Outputs, View
from xts_torch.support.errors import DefinitionError, NonFiniteError
from xts_torch.support.schema import Count, parse
from xts_torch.support.tensors import TensorLike, as_float, as_tensor, whole_numbers
from xts_torch.support.validity import collect_warnings, warn

_SHARED_OPTIONS = ("sign", "baseline", "batch_size", "seed", "output", "data_format", "model")


class CaptumAdapter:
    """Explains a model with one method, and leaves the model and the generators as they were.

    Args:
        model: A `Predictor`, or anything that one takes.
        method: A name (`xts list` shows them with their options), a Captum class, an object with
            Captum's `attribute`, or a function `(model, x, target) -> attributions`.
        sign: `abs` takes the absolute value of the map, `positive` sets negative values to 0, and
            `signed` leaves it as the method gave it. `auto` keeps the sign where it means evidence
            for or against a class. It takes the absolute value of a sensitivity, such as saliency,
            and in a regression. It leaves your own function or array as it is.
        baseline: What stands for an absent point: a fill's name, a number, a tensor or a function
            of x. The fill `background` is refused, since with it even an untrained network finds
            the mask.
        batch_size: The most rows in one forward pass; by default chosen for the device. DeepLift
            needs at least two.
        seed: The seed of the method's random numbers and of a random baseline.
        output: What the model returns, if not logits. See `Predictor`.
        data_format: `channels_last` for series `(N, T, C)`.
        donors: The pool for the fill `donor`: a dataset or an array of series. A donor is a series
            that the model puts in another class than the target; in a regression, one on the other
            side of the median. By default the pool is the data that is being explained. Of a large
            pool, a seeded 1024 are used.
        n_donors: How many donors each sample gets. A map or a score is the mean over them.
        **options: The method's own options.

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
        sign: Sign = "abs",
        baseline: Fill = "zero",
        batch_size: int | None = None,
        seed: int = 0,
        output: str = "logits",
        data_format: str | None = None,
        donors: Any = None,
        n_donors: int = N_DONORS,
        **options: Any,
    ) -> None:
        self._explainer = Explainer.parse(method, sign, baseline, batch_size, seed, **options)
        self.model, self.__name__ = model, self._explainer.name
        self._donors, self._n_donors = donors, parse(Count, n_donors, "n_donors")
        self._remembered = Remembered()
        self._output, self._data_format = as_predictor(model, output).output, data_format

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
        layout = Layout.of(given, self._data_format, "x")
        like = given if given.is_floating_point() else as_float(given)
        if not len(given):
            return torch.empty_like(like)
        samples = Batch.of(layout.to_standard(as_float(given)), sample_ids, lengths)
        samples.require_finite(samples.x, "x")
        view = View.parse(outputs, domain)
        predictor = as_predictor(self.model, self._output)
        explainer = self._explainer.fitted(layout, samples.x.shape[1], samples.x.shape[2], view)
        with (
            collect_warnings(),
            self._remembered.prepare(
                predictor, layout, samples, explainer.seed, explainer.batch_size
            ) as model,
        ):
            view = view.fitted(model.kind, model.n_positions)
            batch = view.apply(samples := samples.to(model.device))
            clean = model.predict(batch) if target is None or explainer.uses_donors else batch.x
            classes = (
                model.kind.default_target(clean)
                if target is None
                else model.targets(_by_row(target, len(samples), view), len(batch))
            )
            if explainer.uses_donors:
                pool = DonorPool.for_batch(
                    model, self._donors, samples, layout, explainer.seed, self._n_donors
                )
                batch = pool.attach(batch, clean, classes)
            maps = explainer.explain(model, batch, classes)
            try:
                explainer.require_finite(maps, explainer.name, model, batch, classes)
            except NonFiniteError as error:
                warn("undefined", str(error))
            warn_constant(explainer.name, explainer.count_constant(maps, batch, model), len(batch))
        if batch.output is not None:  # a step in the padding has no answer
            maps = maps.where(model.is_defined(batch).view(-1, 1, 1), 0)
        if batch.has_donor is not None:
            maps = batch.padded(maps.where(batch.has_donor.view(-1, 1, 1), torch.nan), 0)
        maps = layout.from_standard(maps).to(like.device).to(like.dtype)
        return maps.view(len(given), -1, *maps.shape[1:]) if view.outputs else maps


def _by_row(target: TensorLike, n: int, view: View) -> Tensor:
    """Give each output its target, from one for all, one for each sample, or one for each row."""
    given = as_tensor(target)
    if view.outputs and given.shape == (n, view.n_rows):
        return given.flatten()
    return whole_numbers(given, n, "target").repeat_interleave(view.n_rows)


@dataclass(frozen=True)
class Entry:
    """A method in a list. An adapter brings its model, and it may have been told of a layout."""

    explainer: Explainer
    predictor: Predictor | None = None
    data_format: str | None = None
    donors: Any = None


def parse_entry(method: Any, written: dict[str, Any], **defaults: Any) -> Entry:
    """Validate one entry of a list of methods: an array, an adapter, or a method with options."""
    if hasattr(method, "shape") and not callable(method):
        return Entry(precomputed(method, written, defaults["sign"]))
    if isinstance(method, CaptumAdapter) and not written:
        predictor = as_predictor(method.model, method._output)
        return Entry(method._explainer, predictor, method._data_format, method._donors)
    # A user's own options keep their letter case.
    options = {
        key.casefold() if key.casefold() in _SHARED_OPTIONS else key: value
        for key, value in zip(map(str, written), written.values(), strict=True)
    }
    if "model" in options:
        raise DefinitionError("a method takes no model of its own", ("model",))
    options.pop("output", None)  # the call's own says how the model is read
    data_format = options.pop("data_format", None)
    return Entry(Explainer.parse(method, **defaults | options), data_format=data_format)
