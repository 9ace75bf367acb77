"""A study's models: built in or a user's own class, to be trained or with their weights."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import EntryReader, known_keys, parse, parse_options
from xts_torch.core.yaml_reader import existing_file
from xts_torch.data.cells import file_hash
from xts_torch.models import FCN, GRU, MLP, InceptionTime, ResNet, Transformer
from xts_torch.predict.predictor import Predictor
from xts_torch.study.datasets import DatasetInfo
from xts_torch.study.own_code import code_hash, import_name

MODELS: dict[str, type[nn.Module]] = {
    "fcn": FCN,
    "resnet": ResNet,
    "inception_time": InceptionTime,
    "gru": GRU,
    "transformer": Transformer,
    "mlp": MLP,
}
_READOUTS = {"forecast": "last", "per_step": "per_step"}  # of the GRU

_CALLING = ("forward", "output", "data_format", "incremental")  # keywords of `Predictor`
_OF_ANY_MODEL = ("weights", *_CALLING, "training", "datasets")


@dataclass(frozen=True)
class Architecture:
    """`make(n_channels, n_classes)` makes a network.

    Attributes:
        calling: `Predictor`'s keywords.
        weights: A file of trained ones, if any.
        training: Its own changes to the study's.
        datasets: The only ones that it is for, if any are named.
        code: The hash of the user's own class and `forward`.
    """

    make: Callable[..., nn.Module]
    settings: dict[str, Any]
    calling: dict[str, Any]
    weights: Path | None
    training: Any
    datasets: Any
    code: str

    def build(self, info: DatasetInfo) -> nn.Module:
        """Return a new network for a data set."""
        name = self.settings.get("model")
        output = self.predictor(nn.Identity(), info.output).output
        sizes = (info.n_channels, 1 if output == "anomaly" else info.n_outputs)
        if name == "gru" and output in _READOUTS and "readout" not in self.settings:
            return self.make(*sizes, readout=_READOUTS[output])
        if name not in (None, "gru") and output == "per_step":
            raise DefinitionError("of the built-in models, only gru labels each step")
        return self.make(*sizes, info.n_steps) if name == "mlp" else self.make(*sizes)

    def predictor(self, network: nn.Module, output: str) -> Predictor:
        """Return the network, with how to call it. The model's own `output` comes first."""
        calling: Any = {"output": output} | self.calling
        return Predictor(network, **calling)


def load_weights(network: nn.Module, path: Path) -> None:
    """Load a state dict, or the one in a Lightning checkpoint. No code in the file can run."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        state = None
    if not isinstance(state, Mapping):
        raise DefinitionError(
            f"{path} does not hold plain weights, and nothing else is loaded. Save them with "
            "torch.save(model.state_dict(), path)"
        )
    if "pytorch-lightning_version" in state:  # the network is one attribute of the module
        state = state["state_dict"]
        if state.keys() != network.state_dict().keys():
            state = {name.partition(".")[2]: values for name, values in state.items()}
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise DefinitionError(
            f"{path} does not fit the model: {' '.join(str(error).split())[:400]}"
        ) from None


class _ModelEntries(EntryReader):
    def load(self, entry: Any, is_path: bool) -> tuple[Any, str]:
        if is_path:
            return {"class_path": entry}, entry.rpartition(".")[2]
        return super().load(entry, is_path)


def parse_models(entries: object, folder: Path) -> dict[str, Architecture]:
    """Validate a study's `models`. A `class_path` or a `forward` is imported, which runs code."""
    return _ModelEntries("model", "class_path").parse(entries, partial(_architecture, folder))


def _architecture(folder: Path, entry: Any, options: dict[str, Any]) -> Architecture:
    shared = [key for key in options if key.casefold() in _OF_ANY_MODEL]
    given = {key.casefold(): options.pop(key) for key in shared}
    is_own = isinstance(entry, dict)
    build, settings = _own_class(folder, entry | options) if is_own else _built_in(entry, options)
    training = given.pop("training", None) or {}
    datasets = given.pop("datasets", None)
    calling = dict(given)
    weights = None
    if "weights" in given:
        weights = existing_file(calling.pop("weights"), folder, "weights")
        given["weights"] = {"sha256": file_hash(weights)}
    if "forward" in given:
        with located("forward"):
            calling["forward"] = import_name(given["forward"], folder)
            if not callable(calling["forward"]):
                raise DefinitionError("expected a function (model, x)")
    Predictor(nn.Identity(), **calling)  # which checks them
    given.pop("incremental", None)  # it changes no score
    code = code_hash(build) + (code_hash(calling["forward"]) if "forward" in calling else "")
    return Architecture(build, settings | given, calling, weights, training, datasets, code)


def _built_in(entry: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    name = choose("model", entry, MODELS)
    given = {*map(str.casefold, options)}
    options = parse_options(MODELS[name].__init__, options)
    if "readout" not in given:  # it then follows the data
        options.pop("readout", None)
    return partial(MODELS[name], **options), {"model": name, **options}


def _own_class(folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    block = known_keys("key", options, ("class_path", "init_args", *_OF_ANY_MODEL))
    arguments = parse(dict[str, Any], block.get("init_args") or {}, "init_args")
    with located("class_path"):
        own = import_name(block["class_path"], folder)
    try:
        inspect.signature(own).bind(1, 2, **arguments)
    except (TypeError, ValueError) as error:
        problem = f"expected a class (n_channels, n_classes, **init_args): {error}"
        raise DefinitionError(problem) from None
    return partial(own, **arguments), {"class_path": block["class_path"], "init_args": arguments}
