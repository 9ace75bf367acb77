"""Read definitions from YAML or dicts, in xaitimesynth's spelling."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.streams import Stream
from xts_torch.core.yaml_reader import parse_yaml, read_yaml
from xts_torch.synthetic.definition import Definition, Settings
from xts_torch.synthetic.placement import Placement
from xts_torch.synthetic.pool import paths_from
from xts_torch.synthetic.signals import Signal


def read_definitions(
    config_path: str | Path | None = None,
    config_dict: Mapping[str, Any] | None = None,
    config_str: str | None = None,
    path_key: str | None = None,
    dataset_names: Sequence[str] | None = None,
    fill: Callable[[Any], Any] = lambda config: config,
) -> dict[str, Definition]:
    """Return each data set of a file, a dict or a text; see `load_builders_from_config`."""
    if sum(source is not None for source in (config_path, config_dict, config_str)) != 1:
        raise ValueError("expected exactly one of config_path, config_dict and config_str")
    document: Any = config_dict
    if config_dict is None:
        document = parse_yaml(config_str or "") if config_path is None else read_yaml(config_path)
    folder = paths_from(Path(config_path).parent) if config_path else nullcontext()
    with located(file=config_path or ""), folder:
        keys = [key for key in (path_key or "").split("/") if key]
        for depth, key in enumerate(keys):
            with located(*keys[:depth]):
                document = _blocks(document)[choose("key", key, _blocks(document))]
        with located(*keys):
            configs = _data_sets(document)
            names = [dataset_names] if isinstance(dataset_names, str) else dataset_names or configs
            definitions = {}
            for name in [choose("data set", name, configs) for name in names]:
                with located(name):
                    definitions[name] = parse_definition(fill(configs[name]))
            return definitions


def read_definition(path: str | Path, name: str | None = None, **options: Any) -> Definition:
    """Return one data set of a file; without a name, its only one."""
    definitions = read_definitions(path, dataset_names=None if name is None else [name], **options)
    if len(definitions) > 1:
        raise DefinitionError(
            f"name one of its data sets: {', '.join(definitions)}", file=str(path)
        )
    return next(iter(definitions.values()))


def parse_definition(config: Mapping[str, Any]) -> Definition:
    """Return the definition in one data set's block."""
    definition = Definition.parse(config)
    definition.check_target()
    classes = []
    for spec, written in zip(definition.classes, _get(config, "classes"), strict=True):
        signals = tuple(
            _share_by_default(signal, block, definition)
            for signal, block in zip(spec.signals, _get(written, "signals") or (), strict=True)
        )
        classes.append(spec.model_copy(update={"signals": signals}))
    return definition.model_copy(update={"classes": tuple(classes)})


def _share_by_default(signal: Signal, written: Mapping[str, Any], settings: Settings) -> Signal:
    """Keep xaitimesynth's rule: in YAML, a signal without `dimensions` is alike in all channels."""
    own_channels = any(len(pool.values) > 1 for pool in signal.function.pools)
    if own_channels or signal.dimensions or _get(written, "shared_randomness") is not None:
        return signal
    if settings.n_dimensions > 1 and _is_random(signal, settings):
        warnings.warn(
            f"{signal.function.kind.name} lists no dimensions, so every channel gets the same "
            "values. Add `shared_randomness: false` for independent channels, "
            "or `true` to keep this",
            stacklevel=2,
        )
    return signal.model_copy(update={"shared_randomness": True})


def _is_random(signal: Signal, settings: Settings) -> bool:
    probe = settings.model_copy(update={"n_dimensions": 2})
    n_rows = 8 if settings.n_timesteps < 100_000 else 1
    rows = torch.arange(n_rows, device="cpu")
    together = signal.model_copy(update={"shared_location": True})
    values = Placement(together, probe, rows, Stream.for_rows(rows), torch.float32, 0).values()
    return not torch.equal(values[:, 0], values[:, 1])


def _get(block: Mapping[str, Any], key: str) -> Any:
    return next((value for name, value in block.items() if str(name).casefold() == key), None)


def _blocks(document: object) -> dict[str, Any]:
    if not isinstance(document, Mapping):
        raise DefinitionError("expected names, each with a data set under it")
    return {str(name): block for name, block in document.items()}


def _is_data_set(block: object) -> bool:
    """Tell a data set from a block of anchors, even if its key `classes` is misspelled."""
    return isinstance(block, Mapping) and any(
        str(key).casefold() == "classes"
        or (isinstance(value, list) and difflib.get_close_matches(str(key), ["classes"], 1, 0.8))
        for key, value in block.items()
    )


def _data_sets(document: object) -> dict[str, Any]:
    blocks = _blocks(document)
    configs = {name: block for name, block in blocks.items() if _is_data_set(block)}
    if not configs and not _is_data_set(blocks):
        raise DefinitionError("holds no data set: expected a name with the key `classes` under it")
    return configs or {"dataset": blocks}
