"""Write a definition in xaitimesynth's spelling: step by step, or in YAML."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.streams import Stream
from xts_torch.core.yaml_reader import parse_yaml, read_yaml
from xts_torch.synthetic.definition import ClassDefinition, Definition, Settings, Windows
from xts_torch.synthetic.parts import Feature, Signal
from xts_torch.synthetic.placement import Placement
from xts_torch.synthetic.pool import paths_from
from xts_torch.synthetic.registry import Component, component_from_dict

# A number, a tuple for a range, or a list of choices.
Shares = float | tuple[float, float] | list[float]
Steps = int | tuple[int, int] | list[int]
Channels = int | Sequence[int]


@dataclass
class DefinitionBuilder:
    """The half of `TimeSeriesBuilder` that needs no dataset, in which presets are written."""

    n_timesteps: int = 100
    n_samples: int = 1000
    n_dimensions: int = 1
    normalization: str = "background"
    random_state: int | None = None
    normalization_kwargs: Mapping[str, Any] | None = None
    data_format: str = "channels_first"
    target: str | None = None
    shuffle: bool = field(default=True, kw_only=True)
    deterministic_class_counts: bool = field(default=True, kw_only=True)
    _classes: tuple[ClassDefinition, ...] = field(default=(), init=False, repr=False)
    _process: str | None = field(default=None, init=False, repr=False)
    _built: set[object] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._adopt(Settings.parse(self._settings()))

    def for_class(
        self,
        class_label: int,
        weight: float = 1.0,
        *,
        windows: Windows = "free",
        channels: Literal["free", "disjoint", "same"] = "free",
    ) -> Self:
        """Begin a class. The signals, features and decoys that are added next belong to it.

        Args:
            class_label: Its id, an integer. A sample's `y` is the position of this id among the
                sorted ids.
            weight: Its share of the samples is its part of the sum of all weights.
            windows: `free` windows may overlap. With `disjoint`, the class's features and decoys
                share no step, and every arrangement is equally likely. `ordered` is disjoint, in
                the order in which they are added.
            channels: With `disjoint`, their blocks of `n_channels` share no channel. With `same`,
                they all lie in the same random channels.
        """
        with located("classes", len(self._classes)):
            spec = ClassDefinition.parse(
                {"id": class_label, "weight": weight, "windows": windows, "channels": channels}
            )
        return self._set_classes((*self._classes, spec))

    def add_feature(
        self,
        component: Component | Mapping[str, Any],
        start_pct: float | None = None,
        end_pct: float | None = None,
        length_pct: Shares | None = None,
        random_location: bool = False,
        dim: Channels | None = None,
        shared_location: bool = True,
        shared_randomness: bool = False,
        *,
        length: Steps | None = None,
        start: Steps | None = None,
        n_channels: int | None = None,
        mode: Literal["add", "replace"] = "add",
        mask: Literal["window", "support"] = "window",
        scale: Sequence[float] | None = None,
    ) -> Self:
        """Add a feature, which the mask marks.

        Place it with `start_pct` and `end_pct`. Or give it a size, and either
        `random_location=True` or a `start`. For a size or a start, a tuple is an inclusive range
        and a list is a set of choices.

        Args:
            component: What to add, such as `peak(amplitude=3)`.
            start_pct: Where a fixed window begins, as a share of T.
            end_pct: Where it ends.
            length_pct: The window's size, as a share of T.
            random_location: Draw the start for each sample, anywhere that the window fits.
            dim: The channels; by default all.
            shared_location: If False, each channel draws its own window.
            shared_randomness: If True, all channels get the same noise and drawn parameters.
            length: The window's size in steps, in place of `length_pct`.
            start: The window's first step, in place of `random_location`.
            n_channels: In place of `dim`, a block of adjacent channels at a random offset.
            mode: `add` adds it to the series, and `replace` overwrites what is there.
            mask: `window` marks the whole window. `support` marks only the steps where the
                component is not zero.
            scale: A factor for each channel of the series, by which the component's values there
                are multiplied.
        """
        return self._add(Feature, "features", locals())

    def add_signal(
        self,
        component: Component | Mapping[str, Any],
        dim: Channels | None = None,
        shared_randomness: bool = False,
        start_pct: float | None = None,
        end_pct: float | None = None,
        length_pct: Shares | None = None,
        random_location: bool = False,
        shared_location: bool = True,
    ) -> Self:
        """Add to the class's background. A signal spans the series, unless it is placed like a
        feature. `add_feature` describes the arguments.
        """
        return self._add(Signal, "signals", locals())

    def add_decoy(
        self,
        component: Component | Mapping[str, Any],
        start_pct: float | None = None,
        end_pct: float | None = None,
        length_pct: Shares | None = None,
        random_location: bool = False,
        dim: Channels | None = None,
        shared_location: bool = True,
        shared_randomness: bool = False,
        *,
        length: Steps | None = None,
        start: Steps | None = None,
        n_channels: int | None = None,
        mode: Literal["add", "replace"] = "add",
        mask: Literal["window", "support"] = "window",
        scale: Sequence[float] | None = None,
    ) -> Self:
        """Add a decoy: as striking as a feature and placed like one, but outside the mask.

        Give every class the same decoys, so that they say nothing of the class. `add_feature`
        describes the arguments.
        """
        return self._add(Feature, "decoys", locals())

    def to_config(self) -> dict[str, Any]:
        """Return the definition as plain data, for `yaml.safe_dump`."""
        return self._define().to_config()

    @classmethod
    def _from_definition(cls, definition: Definition) -> Self:
        builder = cls()
        builder._adopt(definition)
        builder._classes, builder._process = definition.classes, definition.process
        return builder

    def _define(self) -> Definition:
        definition = Definition.parse(
            self._settings() | {"classes": self._classes, "process": self._process}
        )
        definition.check_target()
        return definition

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Settings.model_fields}

    def _adopt(self, settings: Settings) -> None:
        self.__dict__.update(settings.model_dump(include=set(Settings.model_fields)))

    def _set_classes(self, classes: tuple[ClassDefinition, ...]) -> Self:
        Definition.parse(self._settings() | {"classes": classes, "process": self._process})
        self._classes = classes
        self._built.clear()
        return self

    def _add(self, kind: type[Signal], role: str, arguments: dict[str, Any]) -> Self:
        if not self._classes:
            raise DefinitionError(f"call for_class() before adding {role}")
        if isinstance(arguments["component"], Mapping):
            arguments["component"] = component_from_dict(arguments["component"])
        if not isinstance(arguments["component"], Component):
            raise DefinitionError(
                f"expected a component such as gaussian_noise(), got {arguments['component']!r}"
            )
        *earlier, spec = self._classes
        config = {name: arguments[name] for name in kind.model_fields if name in arguments}
        config |= {"function": arguments["component"], "dimensions": arguments["dim"]}
        parts = getattr(spec, role)
        with located("classes", len(earlier), role, len(parts)):
            parts += (kind.parse(config),)
        order = spec.order if kind is Signal else (*spec.order, role.removesuffix("s"))
        return self._set_classes((*earlier, spec.model_copy(update={role: parts, "order": order})))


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
