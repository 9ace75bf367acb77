"""The frozen, validated description of a task."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from xts_torch.core.batch import DataFormat
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import (
    Count,
    Integer,
    NonNegative,
    Positive,
    Schema,
    any_case,
    known_keys,
)
from xts_torch.synthetic.arrangement import Arrangement
from xts_torch.synthetic.distributions import Bounded, Drawn
from xts_torch.synthetic.processes import PROCESSES, Process
from xts_torch.synthetic.signals import Feature, Signal

MAX_POINTS = 10_000_000  # steps x channels; float32 counts exactly up to 2^24
MAX_SAMPLES = 10**12

Normalization = Literal["zscore", "minmax", "background", "none"]
Windows = Literal["free", "disjoint", "ordered"]
Channels = Literal["free", "disjoint", "same"]
Role = Literal["feature", "decoy"]
SampleCount = Annotated[Count, Field(le=MAX_SAMPLES)]

# xaitimesynth's keys for what lies outside a window. Files may state their defaults.
_FILL_DEFAULTS = {"feature_fill_value": math.nan, "background_fill_value": 0.0}


class NormalizationOptions(Schema):
    """`normalization_kwargs`."""

    epsilon: NonNegative = 1e-10
    feature_range: tuple[Bounded, Bounded] = (0.0, 1.0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.feature_range[0] >= self.feature_range[1]:
            raise DefinitionError("expected a range from low to high", ("feature_range",))
        return self


class Settings(Schema):
    """What holds for all classes."""

    n_timesteps: Count = 100
    n_samples: SampleCount = 1000
    n_dimensions: Count = 1
    normalization: Annotated[Normalization, any_case("normalization", Normalization)] = "background"
    random_state: Integer | None = None
    normalization_kwargs: NormalizationOptions = Field(default_factory=NormalizationOptions)
    data_format: Annotated[DataFormat, any_case("data_format", DataFormat)] = "channels_first"
    target: str | None = None
    shuffle: bool = True
    deterministic_class_counts: bool = True

    @property
    def n_points(self) -> int:
        return self.n_timesteps * self.n_dimensions

    @classmethod
    def _tidy(cls, given: object) -> dict[str, Any]:
        fields = known_keys("key", given, [*cls.model_fields, *_FILL_DEFAULTS])
        for key, default in _FILL_DEFAULTS.items():
            value = fields.pop(key, None)
            if value not in (None, default) and _spelling(value) != _spelling(default):
                raise DefinitionError(f"only {default} is supported, got {value!r}", (key,))
        return super()._tidy(fields)

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.n_points > MAX_POINTS:
            raise DefinitionError(
                f"n_timesteps x n_dimensions is over the limit of {MAX_POINTS:,}", ("n_timesteps",)
            )
        return self


def _spelling(number: object) -> str:
    return str(number).casefold().removeprefix(".").removesuffix(".0")


class ClassDefinition(Schema):
    """One class: its id, its share of the samples, and what its series are made of."""

    id: Integer
    weight: Positive = 1.0
    signals: tuple[Signal, ...] = ()
    features: tuple[Feature, ...] = ()
    decoys: tuple[Feature, ...] = ()
    windows: Annotated[Windows, any_case("windows", Windows)] = "free"
    channels: Annotated[Channels, any_case("channels", Channels)] = "free"
    order: tuple[Annotated[Role, any_case("role", Role)], ...] = ()  # in which they were written

    @classmethod
    def _tidy(cls, given: object) -> dict[str, Any]:
        fields = super()._tidy(given)
        lists = {k: v for k, v in fields.items() if k in ("features", "decoys")}
        written = [k[:-1] for k, v in lists.items() if isinstance(v, list | tuple) for _ in v]
        return {"order": written} | fields

    @model_validator(mode="after")
    def _all_in_order(self) -> Self:
        counts = len(self.features), len(self.decoys)
        if (self.order.count("feature"), self.order.count("decoy")) != counts:
            raise DefinitionError(
                "expected `feature` {} time(s) and `decoy` {} time(s)".format(*counts), ("order",)
            )
        return self

    @property
    def windowed(self) -> dict[tuple[str, int], Feature]:
        """The features and decoys by role and position; as written, where their order matters."""
        roles = self.order if self.windows == "ordered" else sorted(self.order, reverse=True)
        places = [(role, roles[:k].count(role)) for k, role in enumerate(roles)]
        return {(role, position): getattr(self, f"{role}s")[position] for role, position in places}

    def arrangement(self, n_timesteps: int) -> Arrangement | None:
        """Return how the windows keep apart, unless they are free."""
        if self.windows == "free":
            return None
        return Arrangement.of(list(self.windowed.values()), self.windows == "ordered", n_timesteps)

    def channel_arrangement(self, n_dimensions: int) -> Arrangement | None:
        """Return how the blocks of channels keep apart, unless they are free."""
        if self.channels == "free":
            return None
        sizes = [part.n_channels or 0 for part in self.windowed.values()]
        if self.channels == "same":
            if not all(sizes) or len(set(sizes)) > 1:
                raise DefinitionError("expected each feature and decoy to have the same n_channels")
            return None
        if not all(sizes) or sum(sizes) > n_dimensions:
            raise DefinitionError(
                f"expected each feature and decoy to have n_channels, in all at most {n_dimensions}"
            )
        return Arrangement(n_dimensions, False, (), tuple(range(len(sizes))), ())

    def to_config(self) -> dict[str, Any]:
        """Write the class as in YAML, with only those later keys that it uses."""
        config: dict[str, Any] = {"id": self.id, "weight": self.weight}
        for role in ("signals", "features", *(["decoys"] if self.decoys else [])):
            config[role] = [part.to_config() for part in getattr(self, role)]
        config |= {
            k: getattr(self, k) for k in ("windows", "channels") if getattr(self, k) != "free"
        }
        if self.windows == "ordered" and self.decoys:  # since a dump may sort the keys
            config["order"] = list(self.order)
        return config


class Definition(Settings):
    """A whole task. Its classes stand in the order in which they were defined.

    A `process` makes the series by itself. Its task has one class, without components.
    """

    classes: tuple[ClassDefinition, ...]
    process: str | None = None

    @model_validator(mode="after")
    def _process_fits(self) -> Self:
        if (process := self.process_type) is None:
            return self
        is_bare = self.classes == (ClassDefinition(id=0),)
        for key, fits, expected in (
            ("classes", is_bare, "one class 0, without components"),
            ("n_dimensions", self.n_dimensions == process.n_channels, process.n_channels),
            ("n_timesteps", self.n_timesteps >= process.shortest, f"{process.shortest} or more"),
            ("normalization", self.normalization == "none", "none"),
        ):
            if not fits:
                raise DefinitionError(f"the process {self.process} needs {expected}", (key,))
        return self

    @property
    def process_type(self) -> type[Process] | None:
        with located("process"):
            return PROCESSES[choose("process", self.process, PROCESSES)] if self.process else None

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        if not self.classes:
            raise DefinitionError("expected at least one class", ("classes",))
        seen = set()
        for position, spec in enumerate(self.classes):
            with located("classes", position):
                if spec.id in seen:
                    raise DefinitionError(f"the class id {spec.id} is given twice", ("id",))
                seen.add(spec.id)
                for role in ("signals", "features", "decoys"):
                    for index, part in enumerate(getattr(spec, role)):
                        with located(role, index):
                            part.check_fit(self.n_timesteps, self.n_dimensions)
                with located("windows"):
                    spec.arrangement(self.n_timesteps)
                with located("channels"):
                    spec.channel_arrangement(self.n_dimensions)
        return self

    def check_target(self) -> None:
        """Raise unless a regression's `target` names one number a sample. A draft may not yet."""
        if self.target is None:
            return
        with located("target"):
            if len(self.classes) != 1 or len(self.classes[0].features) != 1:
                raise DefinitionError("a regression task has one class with one feature")
            [feature] = self.classes[0].features
            if not self.drawn_parameters:
                raise DefinitionError("the feature has no drawn parameter, such as Uniform(1, 3)")
            choose("drawn parameter", self.target, self.drawn_parameters)
            if feature.n_covered(self.n_dimensions) > 1 and not feature.shared_randomness:
                raise DefinitionError(
                    "each channel draws its own value; give the feature one channel, or "
                    "shared_randomness"
                )

    @property
    def drawn_parameters(self) -> list[str]:
        """The names of the first feature's parameters that differ between samples."""
        params = self.classes[0].features[0].function.params
        return [name for name, value in params.items() if isinstance(value, Drawn)]

    def check_split(self, split: str) -> None:
        """Raise for a split that any of the recordings has no share for."""
        for spec in self.classes:
            for part in (*spec.signals, *spec.features, *spec.decoys):
                for pool in part.function.pools:
                    pool.check_split(split)

    @property
    def output(self) -> str:
        """The kind of output that a model of this task has."""
        if self.process_type:
            return self.process_type.output
        return "logits" if self.target is None else "regression"

    @property
    def n_outputs(self) -> int:
        """The classes, the horizons of a forecast, or 1 for a regression."""
        return self.process_type.n_outputs if self.process_type else len(self.classes)

    @property
    def class_ids(self) -> list[int]:
        """The ids, sorted. A forecast has none."""
        if self.process:
            return [] if self.output == "forecast" else [*range(self.n_outputs)]
        return sorted(spec.id for spec in self.classes)

    @property
    def has_decoys(self) -> bool:
        if self.process_type:
            return self.process_type.has_decoys
        return any(spec.decoys for spec in self.classes)

    @property
    def fields(self) -> frozenset[str]:
        """What a dataset of this task can give."""
        masks = ["mask", "decoy_mask"] if self.has_decoys else ["mask"]
        twins = ["twin", "decoy_twin"] if self.has_decoys else ["twin"]
        return frozenset(["x", "y", *masks] if self.process else ["x", "y", *masks, *twins])

    def changed(self, **settings: Any) -> "Definition":
        """Return the same classes under other settings."""
        definition = Definition.parse(dict(self) | settings)
        definition.check_target()
        return definition

    def to_config(self) -> dict[str, Any]:
        """Write the definition as plain data that `yaml.safe_dump` accepts."""
        config = self.model_dump(mode="json", exclude={"classes"}, exclude_none=True)
        for key in ("normalization_kwargs", "shuffle", "deterministic_class_counts"):
            if getattr(self, key) == getattr(Settings(), key):
                del config[key]
        return config | {"classes": [spec.to_config() for spec in self.classes]}
