"""Write a definition step by step, in xaitimesynth's spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, located
from xts_torch.synthetic.definition import ClassDefinition, Definition, Settings, Windows
from xts_torch.synthetic.registry import Component, component_from_dict
from xts_torch.synthetic.signals import Feature, Signal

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
        builder._classes = definition.classes
        builder._process = definition.process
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
