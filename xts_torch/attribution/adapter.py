"""One call for every attribution method."""

import inspect
import warnings
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from xts_torch.attribution import foreign
from xts_torch.attribution.job import Job
from xts_torch.attribution.methods import METHODS, Method
from xts_torch.fills import Fill, fill_values, parse_fill
from xts_torch.isolation import isolated, seed_generators
from xts_torch.streams import Stream, digest
from xts_torch.support.devices import rows_per_pass
from xts_torch.support.entries import name_of
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.inputs import as_float, require_finite, sample_keys
from xts_torch.support.layout import Layout, TensorLike, as_tensor
from xts_torch.support.network import Model, Network, Output
from xts_torch.support.schema import Count, Integer, parse, parse_options

Sign = Literal["abs", "positive", "signed"]

# Captum announces its hooks on every call; they are gone when the call ends.
_CAPTUM_CHATTER = r"Setting (forward, )?backward hooks"


class CaptumAdapter:
    """Explains a model with one method, and leaves the model and the generators as they were.

    Args:
        method: A name (`xts list` shows them with their options), a Captum class, an object with
            Captum's `attribute`, or a function `(model, x, target) -> attributions`.
        sign: `abs`, `positive` (negative values become 0) or `signed`.
        baseline: A fill's name, a number, a tensor or a function of x.
        batch_size: The cap on rows in one forward pass; by default chosen for the device.
        output: `probabilities` if the model's single output has been through a sigmoid.
        data_format: `channels_last` if the model takes `(N, T, C)`.
        **options: The method's own.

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
        output: Output = "logits",
        data_format: str | None = None,
        **options: Any,
    ) -> None:
        self.model = model
        self.__name__, self._method = _find(method)
        if self._method is METHODS.get(self.__name__):
            # Captum's spelling of `baseline`, for methods that take only one.
            if "baselines" not in inspect.signature(self._method.run).parameters:
                baseline = options.pop("baselines", baseline)
            options = parse_options(self._method.run, options)
        with located("baseline"):
            self._fill = parse_fill(baseline)
            if isinstance(self._fill, str) and self._fill == "background":
                raise DefinitionError(
                    "'background' differs from x only inside the mask, so with it even an "
                    "untrained network would find the mask. Choose another fill"
                )
        with located("sign"):
            self._sign = choose("sign", sign, get_args(Sign))
        self._batch_size: int | None = parse(Count | None, batch_size, "batch_size")
        self._seed: int = parse(Integer, seed, "seed")
        self._output = choose("output", output, get_args(Output))
        self._options, self._data_format = options, data_format
        self._warned: set[str] = set()

    def attribute(
        self, x: TensorLike, target: TensorLike | None = None, sample_ids: TensorLike | None = None
    ) -> Tensor:
        """Return attributions like `x`, without a graph.

        Args:
            target: The classes to explain; by default the predicted ones.
            sample_ids: They key each sample's random numbers; by default 0..N-1.
        """
        given = as_tensor(x)
        layout = Layout.of(given, self._data_format, "x")
        like = given if given.is_floating_point() else as_float(given)
        if not len(given):
            return torch.empty_like(like)
        network = Network(self.model, self._output)
        device = network.device_for(given)
        rows = self._batch_size or rows_per_pass(layout.to_standard(given), device)
        notes: list[str] = []
        with isolated(network, device, self._seed, grad=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _CAPTUM_CHATTER)
            series = as_float(given).to(device, copy=True)
            ids = sample_keys(sample_ids, len(series), device)
            require_finite(series, "x", ids)
            stream = Stream.for_rows(ids, self._seed).fork("baseline")
            baseline = fill_values(self._fill, series, layout, stream, self._seed).clone()
            targets = network.targets(series, target, ids, rows)
            job = Job(
                network,
                series,
                targets,
                baseline,
                ids,
                layout,
                self._fill,
                rows,
                self._seed,
                notes.append,
            )
            signed = torch.cat(
                [self._run(part) for part in job.split(self._method.samples_per_call(rows))]
            )
        for note in sorted(set(notes) - self._warned):
            self._warned.add(note)
            warnings.warn(note, stacklevel=2)
        if self._sign != "signed":
            signed = signed.abs() if self._sign == "abs" else signed.clamp(min=0)
        return signed.to(like)

    def _run(self, job: Job) -> Tensor:
        seed_generators(digest(self._seed, int(job.ids[0])), job.x.device)
        attributions = self._method.run(job, **self._options)
        if attributions.shape != job.x.shape:
            raise ValueError(
                f"the method {self.__name__} must return attributions shaped like x, "
                f"{tuple(job.x.shape)}, got {tuple(attributions.shape)}"
            )
        return attributions.detach().to(job.x)

    @property
    def _settings(self) -> dict[str, Any]:
        """Every option that shapes the attributions."""
        shared = {"sign": self._sign, "baseline": self._fill, "seed": self._seed}
        return {"method": self.__name__, **shared, "batch_size": self._batch_size, **self._options}


def _find(method: Any) -> tuple[str, Method]:
    for name, known in METHODS.items():
        if known.captum_class is not None and method is known.captum_class:
            return name, known
    if hasattr(method, "attribute"):
        run = foreign.from_class if isinstance(method, type) else foreign.from_object
        return name_of(method), Method(partial(run, method))
    if callable(method):
        return name_of(method), Method(partial(foreign.from_function, method))
    name = choose("method", method, METHODS)
    return name, METHODS[name]
