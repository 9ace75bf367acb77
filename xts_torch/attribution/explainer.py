"""A method with its options, ready for any model and batch."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast, get_args

import torch
from torch import Tensor

from xts_torch.attribution.registry import METHODS, AttributionInput, Method, as_method
from xts_torch.core.batch import Batch, amplitudes
from xts_torch.core.errors import (
    DefinitionError,
    NonFiniteError,
    NotApplicableError,
    choose,
    located,
    warn,
)
from xts_torch.core.fills import FROM_POOL, Fill, is_named, parse_fill
from xts_torch.core.schema import Count, EntryReader, Integer, name_of, parse, parse_options
from xts_torch.core.streams import Stream, digest
from xts_torch.core.tensors import as_float, as_tensor, require_finite
from xts_torch.data.reading import is_ours, read, require_dataset, runs_of_one_shape
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.gradient_check import checked_gradient
from xts_torch.predict.options import Options, Sign
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import private_generators, seed_generators
from xts_torch.predict.views import View

# Captum announces its hooks on every call; they are gone when the call ends.
_CAPTUM_CHATTER = r"Setting (forward, )?backward hooks"


@dataclass(frozen=True)
class Explainer:
    """See `CaptumAdapter` for the fields."""

    name: str
    method: Method
    options: Mapping[str, Any]
    sign: str
    fill: Fill
    batch_size: int | None
    seed: int

    @classmethod
    def parse(
        cls,
        given: Any,
        /,
        sign: str = Options.sign,
        baseline: Fill | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> "Explainer":
        """Validate a user's method and options."""
        name, method = _find(given, options)
        if not method.is_users:
            # Captum's spelling of `baseline`, for methods that take only one.
            if "baselines" not in inspect.signature(method.run).parameters:
                spelled = [key for key in options if key.casefold() == "baselines"]
                baseline = options.pop(spelled[0]) if spelled else baseline
            options = parse_options(method.run, options)
        with located("baseline"):
            fill = parse_fill(method.fill if baseline is None else baseline)
            if is_named(fill, "background"):
                raise DefinitionError(
                    "'background' differs from x only inside the mask, so with it even an "
                    "untrained network would find the mask. Choose another baseline"
                )
            if not (method.baseline or is_named(fill, "zero")):
                if method.is_users:
                    raise DefinitionError(
                        f"{name} has no parameter `baseline`, so this would have no effect. Add "
                        "that parameter, or leave the baseline out"
                    )
                fill = "zero"
        with located("sign"):
            sign = choose("sign", sign, get_args(Sign))
        batch_size = parse(Count | None, batch_size, "batch_size")
        return cls(name, method, options, sign, fill, batch_size, parse(Integer, seed, "seed"))

    @property
    def settings(self) -> dict[str, Any]:
        """Every option that shapes the attributions."""
        shared = {"sign": self.sign, "baseline": self.fill, "seed": self.seed}
        return {"method": self.name, **shared, "batch_size": self.batch_size, **self.options}

    @property
    def pool_fills(self) -> set[str]:
        """Which of `donor` and `typical` it, or a method that it is built on, has as baseline."""
        found = {name for name in FROM_POOL if is_named(self.fill, name)}
        if not self.method.is_users and (of := self.options.get("of")) is not None:
            found |= parse_inner(of).pool_fills
        return found

    def fitted(self, like: Batch, view: View, pool: Any = None) -> "Explainer":
        """Convert options from the data's layout to `(N, C, T)`, and check that they fit.

        Args:
            pool: The series from which donors come. They are also the default `reference`.
        """
        options = dict(self.options)
        layout = like.layout
        _, n_channels, n_steps = like.x.shape
        if self.method.is_users:  # its options stay in the user's layout
            return dataclasses.replace(self, fill=layout.standard_fill(self.fill))
        for name, value in self.options.items():
            if name == "reference" and (given := pool if value is None else value) is not None:
                with located(name):
                    series = _reference(given, like)
                options[name] = amplitudes(series) if view.in_frequency else series
            elif isinstance(value, Tensor):
                options[name] = layout.to_standard(value)
            elif name in ("sliding_window_shapes", "strides") and value:
                options[name] = layout.standard_sizes(value)
        if self.method.check:
            self.method.check(options, n_channels, view.n_points(n_steps))
        return dataclasses.replace(self, options=options, fill=layout.standard_fill(self.fill))

    def inputs(
        self, model: PreparedModel, batch: Batch, x: Tensor | None = None
    ) -> AttributionInput:
        """Return the method's input. Given `x`, the baseline and target stay the batch's."""
        baseline = batch.fill(self.fill, self.seed, "baseline").clone()
        series = (batch.x if x is None else x).clone(memory_format=torch.contiguous_format)
        assert batch.target is not None
        rows = min(self.batch_size or model.rows, model.notes.most_rows)
        outputs = BatchModel(model, batch.filled_by(self.fill, "baseline"))
        return AttributionInput(
            outputs, series, batch.target.clone(), baseline, self.fill, rows, self.seed
        )

    def explain(
        self, model: PreparedModel, batch: Batch, x: Tensor | None = None, draw: int = 0
    ) -> Tensor:
        """Return `(N, C, T)` attributions, which are 0 in the padding.

        Another `draw` gives a random method other noise, at the same baseline.
        """
        if self.method.gradients and (refusal := checked_gradient(model).refusal):
            raise NotApplicableError(f"{self.name} needs gradients, and {refusal}")
        rows = model.widened(self.batch_size or model.rows)
        return model.within_memory(lambda: self._explain(model, batch, x, draw), rows)

    def _explain(self, model: PreparedModel, batch: Batch, x: Tensor | None, draw: int) -> Tensor:
        if self.method.in_time and batch.signal is not None:
            raise NotApplicableError(
                f"{self.name} needs the time axis of a layer, so it cannot explain frequencies"
            )
        with ExitStack() as stack, warnings.catch_warnings():
            if self.method.gradients or self.method.is_users:
                stack.enter_context(self._gradients(model))
            if self._draws:
                stack.enter_context(private_generators(self.seed, model.device))
            warnings.filterwarnings("ignore", _CAPTUM_CHATTER)
            parts = batch.per_donor() if "donor" in self.pool_fills else [batch]
            # Each donor gets new random numbers, and so does each further draw.
            first: list[Any] = [draw] if draw else []
            keys = [first, *([*first, "donor", k] for k in range(1, len(parts)))]
            maps = [
                self._signed(self.inputs(model, part, x), key)
                for part, key in zip(parts, keys, strict=True)
            ]
        signed = maps[0] if len(maps) == 1 else torch.stack(maps).mean(0)
        # Without classes a change in either direction counts, so the sign says nothing.
        is_evidence = self.method.signed and model.kind.has_classes
        is_own = self.method.is_users and not hasattr(self.method.custom, "forward_func")
        as_it_is = is_evidence or (is_own and self.method.signed) or self.method.precomputed
        if self.sign == "signed" or (self.sign == "auto" and as_it_is):
            return signed
        return signed.clamp(min=0) if self.sign == "positive" else signed.abs()

    def _signed(self, inputs: AttributionInput, key: list[Any]) -> Tensor:
        inputs = dataclasses.replace(inputs, seed=digest(self.seed, *key)) if key else inputs
        if self.method.batching == "batch_dependent":
            # For each output apart, or a sample would swap points with its own copies.
            each = _rows_of_a_sample(inputs.outputs.batch)
            parts = (inputs.select(slice(k, None, each)) for k in range(each))
            return torch.stack([self._run(_without_padding(p)) for p in parts], 1).flatten(0, 1)
        return inputs.outputs.batch.per_length(lambda *group: self._run(inputs.select(*group)))

    def unserved(self, maps: Tensor, batch: Batch) -> Tensor:
        """Tell which rows' maps hold NaN or infinity."""
        return ~batch.padded(maps, 0).isfinite().flatten(1).all(1)

    def why_unserved(self, label: str, model: PreparedModel, batch: Batch) -> ValueError:
        """Return the error for rows whose maps hold NaN or infinity."""
        inputs = self.inputs(model, batch)
        cause = inputs.undefined_baseline() if self.method.baseline else ""
        if self.method.why_nan:
            with self._gradients(model):
                return NotApplicableError(cause or self.method.why_nan(inputs))
        problem = f"the attributions of {label}: NaN or infinity in sample {int(batch.ids[0])}"
        return NonFiniteError(f"{problem}; {cause}" if cause else problem)

    def as_returned(self, maps: Tensor, batch: Batch, model: PreparedModel) -> Tensor:
        """Set the maps of steps in the padding to 0, and those that lack their donors to NaN."""
        if batch.output is not None:
            maps = maps.where(model.is_defined(batch).view(-1, 1, 1), 0)
        if batch.has_donor is not None and self.pool_fills:
            maps = batch.padded(maps.where(batch.has_donor.view(-1, 1, 1), torch.nan), 0)
        return maps

    def count_constant(self, maps: Tensor, batch: Batch, model: PreparedModel) -> int:
        """Count the maps that are the same at every point, and so say nothing."""
        if self.method.reference or maps[0].numel() == 1:
            return 0
        constant = (batch.padded(maps, maps[:, :1, :1]) == maps[:, :1, :1]).flatten(1).all(1)
        if batch.has_donor is not None and self.pool_fills:
            constant &= batch.has_donor
        return int((constant & model.is_defined(batch)).sum())

    @property
    def _draws(self) -> bool:
        """Whether the global generators may be used. Seeding them takes as long as a pass."""
        users_code = self.method.is_users or callable(self.fill)
        return users_code or self.method.batching in ("alone", "batch_dependent")

    @contextmanager
    def _gradients(self, model: PreparedModel) -> Iterator[None]:
        try:
            with model.isolation.gradients():
                yield
        except RuntimeError as error:
            if not re.search("does not require grad|not have been used in the graph", str(error)):
                raise
            raise NotApplicableError(
                f"{self.name} needs gradients, and this model's output has none. Look for "
                "torch.no_grad or .detach() in it, or use a method that only runs it forwards, "
                "such as occlusion"
            ) from error

    def _run(self, inputs: AttributionInput) -> Tensor:
        # A user's explainer repeats rows in its own order, which only one sample survives.
        method = self.method
        maps = []
        alone = method.is_users and inputs.outputs.per_sample
        size = 1 if alone else method.samples_per_call(inputs.rows)
        if method.batching == "rows" and not (method.is_users or method.gradients):
            size *= _rows_of_a_sample(inputs.outputs.batch)  # which share their passes
        order = None
        if method.batching == "batch_dependent" and len(inputs.x) > size:
            # Neighbours in sorted data are too alike to swap points with.
            order = Stream.for_rows(inputs.ids, inputs.seed).fork("mixing").bits(1)[:, 0].argsort()
        for part in (inputs if order is None else inputs.select(order)).split(size):
            if self._draws:
                seed_generators(digest(inputs.seed, int(part.ids[0])), part.x.device)
            with inputs.model.called_directly() if method.is_users else nullcontext():
                maps.append(method.run(part, **self.options).detach().to(part.x))
        joined = torch.cat(maps) if order is None else torch.cat(maps)[order.argsort()]
        return inputs.outputs.batch.padded(joined, 0)


def parse_inner(of: Any) -> Explainer:
    """Validate the method that another is built on."""
    with located("of"):
        found = EntryReader("method").parse(
            of, lambda given, own: Explainer.parse(given, own.pop("sign", "abs"), **own)
        )
        if len(found) > 1:
            raise DefinitionError("expected one method")
    return next(iter(found.values()))


def warn_constant(label: str, n_constant: int, n: int) -> None:
    """Warn if a method's maps are constant for more than a few samples."""
    if n_constant == n or n_constant > max(1, n / 4):
        warn(
            "constant_map",
            f"the maps of {label} are constant, such as 0 everywhere, for {n_constant} of {n} "
            "samples, so they point at nothing. The model's output may be saturated or only 0 and "
            "1, or the series may equal the baseline. Explain logits, or try a wider window or "
            "another baseline",
            label,
        )


def _rows_of_a_sample(batch: Batch) -> int:
    return 1 if batch.output is None else len(batch.output.unique())


def _without_padding(inputs: AttributionInput) -> AttributionInput:
    """Continue each series from its start, so that a short one has real values to swap."""
    batch = inputs.outputs.batch
    return dataclasses.replace(
        inputs, x=batch.continued(inputs.x), baseline=batch.continued(inputs.baseline)
    )


def _reference(given: Any, like: Batch) -> Tensor:
    """Return series `(B, C, T)`; of a dataset, at most 1000 that are spread evenly through it."""
    layout = like.layout
    if hasattr(given, "shape"):
        series = layout.to_standard(as_float(as_tensor(given)))
        require_finite(series, "reference")
        return series
    if isinstance(given, str) or not hasattr(given, "__len__"):
        raise DefinitionError(f"expected a tensor or a dataset, got {type(given).__name__}")
    require_dataset(given)
    n = min(len(given), 1000)
    data_format = None if is_ours(given) else layout.data_format
    rows = max(runs_of_one_shape(given, [k * len(given) // n for k in range(n)]), key=len)
    batch = read(given, rows, data_format, wanted=()).with_channels_of(like.names, "reference")
    return batch.continued(batch.x, batch.x.shape[-1])


def _find(given: Any, options: Mapping[str, Any]) -> tuple[str, Method]:
    """Ours stands in for a Captum class, unless that is given an option that only it has."""
    for name, known in METHODS.items():
        if known.captum_class is not None and given is known.captum_class:
            ours = {*inspect.signature(known.run).parameters, "baselines"}
            theirs = inspect.signature(cast(Any, given).attribute).parameters.keys()
            if options.keys().isdisjoint(theirs - ours):
                return name, known
    if hasattr(given, "attribute") or callable(given):
        return name_of(given), as_method(given)
    name = choose("method", given, METHODS)
    return name, METHODS[name]


def _parse(of: Any, n_channels: int, n_steps: int) -> Explainer:
    inner = parse_inner(of)
    like = Batch.of(torch.empty(0, n_channels, n_steps, device="cpu"))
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
