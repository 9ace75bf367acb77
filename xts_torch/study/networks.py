"""A study's models: built in, or a user's own class."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from xts_torch.models import FCN, InceptionTime, ResNet
from xts_torch.support.entries import parse_entries
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.schema import known_keys, parse, parse_options

MODELS: dict[str, type[nn.Module]] = {"fcn": FCN, "resnet": ResNet, "inception_time": InceptionTime}


@dataclass(frozen=True)
class Architecture:
    """`build(n_channels, n_classes)` makes a network."""

    build: Callable[[int, int], nn.Module]
    settings: dict[str, Any]


@dataclass(frozen=True)
class _OwnClass:
    """A block with `class_path`, named after its class."""

    block: Mapping[str, Any]
    __name__: str


def parse_models(entries: object, folder: Path) -> dict[str, Architecture]:
    """Validate a study's `models`. A `class_path` is imported, which runs its module."""
    return parse_entries(_mark_own(entries), "model", partial(_build, folder))


def _mark_own(entries: Any) -> Any:
    if isinstance(entries, list):
        return [_mark_own(entry) for entry in entries]
    if not isinstance(entries, Mapping):
        return entries
    for key, path in entries.items():
        if key.casefold() == "class_path":
            return _OwnClass(entries, str(path).rpartition(".")[2])
    return {key: _mark_own(entry) for key, entry in entries.items()}


def _build(folder: Path, entry: Any, options: dict[str, Any]) -> Architecture:
    if not isinstance(entry, _OwnClass):
        name = choose("model", entry, MODELS)
        options = parse_options(MODELS[name].__init__, options)
        return Architecture(partial(MODELS[name], **options), {"model": name, **options})
    block = known_keys("key", {**entry.block, **options}, ("class_path", "init_args"))
    arguments = parse(dict[str, Any], block.get("init_args") or {}, "init_args")
    with located("class_path"):
        own = _import(parse(str, block["class_path"]), folder)
    try:
        inspect.signature(own).bind(1, 2, **arguments)
    except (TypeError, ValueError) as error:
        raise DefinitionError(
            f"expected a class (n_channels, n_classes, **init_args): {error}"
        ) from None
    settings = {"class_path": block["class_path"], "init_args": arguments}
    return Architecture(partial(own, **arguments), settings)


def _import(path: str, folder: Path) -> Any:
    sys.path += [
        place for place in (str(folder.resolve()), str(Path.cwd())) if place not in sys.path
    ]
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(f"cannot import {path!r}: {error}") from None
