"""Signals and features: a component, and where in the series it lies."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema, model_validator
from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import (
    Count,
    Index,
    Number,
    Schema,
    any_case,
    known_keys,
    plain,
    validated_by,
)
from xts_torch.core.tensors import to_steps
from xts_torch.synthetic.distributions import (
    Choice,
    Drawn,
    Limits,
    Normal,
    Poisson,
    Uniform,
    extent,
)
from xts_torch.synthetic.migration import migrated_params
from xts_torch.synthetic.registry import Component, find_component_type


def _varying(limits: Limits) -> GetPydanticSchema:
    """Accept a number, a tuple or `{range: ...}` for a range, and a list for a set of choices."""

    def parse(value: Any) -> float | Drawn:
        value = plain(value)
        if isinstance(value, tuple):
            value = {"range": value}
        parsed = limits.parse(Choice(value) if isinstance(value, list) else value)
        if isinstance(parsed, Drawn) and isinstance(parsed.distribution, Normal | Poisson):
            raise DefinitionError("expected a number, a range or a list of choices")
        return parsed

    return validated_by(parse)


def _listed(value: Any) -> Any:
    value = plain(value)
    return [value] if isinstance(value, int | str) else value


_Share = Annotated[Number, Field(ge=0, le=1)]
_Channels = Annotated[tuple[Index, ...], Field(min_length=1), BeforeValidator(_listed)]
_Mode = Literal["add", "replace"]
_Mask = Literal["window", "support"]


class Signal(Schema):
    """A part of the background. Without a placement it spans the series."""

    function: Annotated[Component, validated_by(lambda component: component)]  # see _tidy
    dimensions: _Channels | None = None
    start_pct: _Share | None = None
    end_pct: _Share | None = None
    length_pct: Annotated[float | Drawn, _varying(Limits(low=0, high=1))] | None = None
    random_location: bool = False
    shared_location: bool = True
    shared_randomness: bool = False

    @classmethod
    def _tidy(cls, given: object) -> dict[str, Any]:
        fields = known_keys("key", given, [*cls.model_fields, "params"])
        params = fields.pop("params", None)
        if "function" in fields and not isinstance(fields["function"], Component):
            with located("function"):
                kind = find_component_type(fields["function"])
            with located("params"):
                params = migrated_params(kind.name, params)
                fields["function"] = kind.configure({} if params in (None, []) else params)
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dimensions and len(set(self.dimensions)) < len(self.dimensions):
            raise DefinitionError("a channel is listed twice", ("dimensions",))
        if self.length_pct is not None and extent(self.length_pct)[0] == 0:
            raise DefinitionError("expected more than 0, got 0", ("length_pct",))
        given = [key for key in self._placement_keys() if getattr(self, key) is not None]
        if self.random_location:
            given.append("random_location")
        if set(given) not in self._placements():
            forms = "; ".join(" with ".join(sorted(form)) for form in self._placements() if form)
            found = " with ".join(given) or "none"
            raise DefinitionError(f"expected one placement ({forms}), got {found}")
        if self.start_pct is not None and self.start_pct >= (self.end_pct or 0):
            raise DefinitionError(
                f"expected more than start_pct ({self.start_pct}), got {self.end_pct}", ("end_pct",)
            )
        return self

    def placement(self) -> list[Any]:
        """Return all that decides the window's start and length."""
        return [getattr(self, key) for key in self._placement_keys()]

    def _placement_keys(self) -> tuple[str, ...]:
        return ("start_pct", "end_pct", "length_pct")

    def _placements(self) -> list[set[str]]:
        return [{"start_pct", "end_pct"}, {"random_location", "length_pct"}, set()]

    def starts(self, n_timesteps: int) -> float | Drawn | None:
        """Return the window's first step, or None if it may lie anywhere."""
        if self.random_location:
            return None
        return min(to_steps(self.start_pct or 0, n_timesteps), n_timesteps - 1)

    def lengths(self, n_timesteps: int) -> tuple[int, int]:
        """Return the shortest and the longest window, in steps."""
        if self.length_pct is not None:
            low, high = (max(1, to_steps(end, n_timesteps)) for end in extent(self.length_pct))
            return low, high
        end = to_steps(self.end_pct or 1, n_timesteps)
        length = max(1, end - to_steps(self.start_pct or 0, n_timesteps))
        return length, length

    def n_covered(self, n_dimensions: int) -> int:
        """Return how many channels the part fills."""
        return len(self.dimensions or range(n_dimensions))

    def check_fit(self, n_timesteps: int, n_dimensions: int) -> None:
        """Raise unless the part fits series of this size."""
        if self.dimensions and max(self.dimensions) >= n_dimensions:
            raise DefinitionError(
                f"expected channels below n_dimensions ({n_dimensions}), "
                f"got {max(self.dimensions)}",
                ("dimensions",),
            )
        shortest, longest = self.lengths(n_timesteps)
        end = int(extent(self.starts(n_timesteps) or 0)[1]) + longest
        if end > n_timesteps:
            raise DefinitionError(
                f"expected a window within n_timesteps ({n_timesteps}), got one that needs {end}"
            )
        for pool in self.function.pools:
            pool.check_fit(self.n_covered(n_dimensions), longest)
        if check := self.function.kind.check:
            with located("params"):
                check(self.function.params, shortest, longest)

    def to_config(self) -> dict[str, Any]:
        """Write the part as in YAML."""
        config = self.function.to_config()
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            # Left out, `shared_randomness` would mean something else in YAML than in Python.
            if name == "shared_randomness" or (name != "function" and value != field.default):
                config[name] = _placement_config(value)
        return config


def _placement_config(value: Any) -> Any:
    if isinstance(value, Drawn):
        config = value.to_config()
        return config if isinstance(value.distribution, Uniform) else config["choice"]
    return list(value) if isinstance(value, tuple) else value


class Feature(Signal):
    """A part that carries the class, and that the mask marks; or a decoy, which only looks so."""

    length: Annotated[float | Drawn, _varying(Limits(low=1, whole=True))] | None = None
    start: Annotated[float | Drawn, _varying(Limits(low=0, whole=True))] | None = None
    n_channels: Count | None = None
    mode: Annotated[_Mode, any_case("mode", _Mode)] = "add"
    mask: Annotated[_Mask, any_case("mask", _Mask)] = "window"
    scale: tuple[Number, ...] | None = None

    def _placement_keys(self) -> tuple[str, ...]:
        return (*super()._placement_keys(), "length", "start")

    def _placements(self) -> list[set[str]]:
        sizes = ("length_pct", "length")
        forms = [{where, size} for where in ("random_location", "start") for size in sizes]
        if isinstance(self.start, Drawn):
            forms += [{"random_location", "start", size} for size in sizes]
        return [{"start_pct", "end_pct"}, *forms]

    def starts(self, n_timesteps: int) -> float | Drawn | None:
        return super().starts(n_timesteps) if self.start is None else self.start

    def lengths(self, n_timesteps: int) -> tuple[int, int]:
        if self.length is None:
            return super().lengths(n_timesteps)
        low, high = extent(self.length)
        return int(low), int(high)

    def n_covered(self, n_dimensions: int) -> int:
        return self.n_channels or super().n_covered(n_dimensions)

    def check_fit(self, n_timesteps: int, n_dimensions: int) -> None:
        if self.scale is not None and len(self.scale) != n_dimensions:
            raise DefinitionError(
                f"expected a factor for each of {n_dimensions} channel(s)", ("scale",)
            )
        if self.n_channels and self.dimensions:
            raise DefinitionError("expected n_channels or dimensions, got both")
        if self.n_channels and self.n_channels > n_dimensions:
            raise DefinitionError(
                f"expected at most n_dimensions ({n_dimensions}), got {self.n_channels}",
                ("n_channels",),
            )
        super().check_fit(n_timesteps, n_dimensions)
