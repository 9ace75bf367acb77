"""Validate options and lists of entries with pydantic, and report a `DefinitionError`."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, choose, located

Entries = str | Sequence[Any] | Mapping[str, Any] | Callable[..., Any]
Built = TypeVar("Built")
_Flat = list[tuple[tuple[str | int, ...], str, Any]]


def plain(value: Any) -> Any:
    """Turn an array, a tensor or one of their scalars into Python's own values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _numeric(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, bool):
        raise DefinitionError(f"expected a number, got {value}")
    return value


def any_case(what: str, literal: object) -> BeforeValidator:
    """Let a `Literal` of names be typed in any letter case."""
    return BeforeValidator(partial(choose, what, valid=get_args(literal)))


def validated_by(validate: Callable[[Any], Any]) -> GetPydanticSchema:
    """Hand an annotated value to `validate` alone, whatever its declared type."""
    return GetPydanticSchema(
        lambda _, handler: handler.generate_schema(Annotated[Any, PlainValidator(validate)])
    )


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_numeric)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Integer = Annotated[int, BeforeValidator(_numeric)]
Count = Annotated[Integer, Field(ge=1)]
Index = Annotated[Integer, Field(ge=0)]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except ValidationError as failure:
        error = failure.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, DefinitionError):
            place = cause.place if cause.file else error["loc"] + cause.place
            raise type(cause)(cause.problem, place, cause.file) from None
        problem = error["msg"].replace("Input should be", "expected").replace("tuple", "list")
        if error["type"] == "missing":
            problem = "expected a value, and none is given"
        else:
            problem += f", got {reprlib.repr(error['input'])}"
        raise DefinitionError(problem, error["loc"]) from None


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def parse(annotation: Any, value: object, *place: str | int) -> Any:
    """Return `value` converted to `annotation`, or raise an error that names `place`."""
    with located(*place), _reported():
        return _adapter(annotation).validate_python(value)


def known_keys(what: str, given: object, valid: Collection[str]) -> dict[str, Any]:
    """Return a mapping with its keys spelled as in `valid`; refuse any other key."""
    if not isinstance(given, Mapping):
        raise DefinitionError(f"expected `{what}: value` pairs, got {reprlib.repr(given)}")
    known = {}
    for key, value in given.items():
        with located(str(key)):
            name = choose(what, key, valid)
            if name in known:
                raise DefinitionError(f"the {what} {name!r} is given twice")
        known[name] = value
    return known


def parse_options(function: Callable[..., object], given: Mapping[str, object]) -> dict[str, Any]:
    """Check `given` against a function's keyword-only parameters, and add their defaults."""
    parameters = inspect.signature(function).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    for name, value in known_keys("option", given, options).items():
        hint = get_type_hints(function, include_extras=True).get(name, Any)
        options[name] = parse(hint, value, name)
    for name, value in options.items():
        if value is inspect.Parameter.empty:
            raise DefinitionError("expected a value, and none is given", (name,))
    return options


class Schema(BaseModel):
    """A frozen record that refuses unknown keys and reads an empty optional key as absent."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def parse(cls, given: object) -> Self:
        """Validate `given`, raising `DefinitionError` at its first mistake."""
        with _reported():
            return cls.model_validate(given)

    @classmethod
    def _tidy(cls, given: object) -> dict[str, Any]:
        fields = cls.model_fields
        return {
            name: value
            for name, value in known_keys("key", given, fields).items()
            if value is not None or not (fields[name].default_factory or fields[name].default == ())
        }

    @model_validator(mode="before")
    @classmethod
    def _before(cls, given: object) -> object:
        return given if isinstance(given, cls) else cls._tidy(given)


def name_of(thing: object) -> str:
    """Return the name of a function or class, or of an object's class."""
    return getattr(thing, "__name__", type(thing).__name__)


@dataclass(frozen=True)
class EntryReader:
    """Reads a list of methods, metrics or models, in any of the ways that it can be written.

    That is one entry, a list of them or `{label: entry}`; a list may hold such dicts too. An entry
    with options is `{kind: entry, **options}`.

    Attributes:
        path_key: A key that may take the place of `kind`, if its value is a path to import.
    """

    kind: str
    path_key: str | None = None

    def parse(
        self, entries: object, build: Callable[[Any, dict[str, Any]], Built]
    ) -> dict[str, Built]:
        """Return `{label: build(entry, options)}`."""
        try:
            return self._built(self._flattened(entries), build)
        except DefinitionError:
            if isinstance(entries, Mapping) and self._key(entries):
                # It is no entry with options, so that key may be one of its labels.
                with suppress(DefinitionError):
                    return self._built(_labelled(entries), build)
            raise

    def load(self, entry: Any, is_path: bool) -> tuple[Any, str]:
        """Return what an entry stands for, and its label unless the user gives one."""
        if hasattr(entry, "shape") and not callable(entry):
            return entry, "given"
        return entry, entry.lower() if isinstance(entry, str) else name_of(entry)

    def _built(
        self, flat: _Flat, build: Callable[[Any, dict[str, Any]], Built]
    ) -> dict[str, Built]:
        built: dict[str, Built] = {}
        for place, label, written in flat:
            with located(f"{self.kind}s", *place):
                options = dict(written) if isinstance(written, Mapping) else {self.kind: written}
                if not (key := self._key(options)):
                    raise DefinitionError(f"expected the key {self.kind!r} beside the options")
                entry, name = self.load(options.pop(key), key.casefold() != self.kind)
                value = build(entry, options)
                label = label or name
                if label in built:
                    raise DefinitionError(
                        f"{label!r} is listed twice; name each with a dict {{label: {self.kind}}}"
                    )
                built[label] = value
        if not built:
            raise DefinitionError(f"expected at least one {self.kind}", (f"{self.kind}s",))
        return built

    def _key(self, entry: Mapping[Any, Any]) -> str | None:
        keys = {str(key).casefold(): key for key in entry}
        if self.kind not in keys and self.path_key in keys:
            # Without a dot, it is a label as any other.
            path = entry[key := keys[self.path_key]]
            return key if isinstance(path, str) and is_import_path(path) else None
        return keys.get(self.kind)

    def _flattened(self, entries: object) -> _Flat:
        """Return `(place, label, entry)` for each; the label is empty where none was given."""
        if isinstance(entries, list | tuple):
            return [
                ((position, *place), label, entry)
                for position, item in enumerate(entries)
                for place, label, entry in self._flattened(item)
            ]
        if isinstance(entries, Mapping):
            key = self._key(entries)
            if not key or isinstance(entries[key], Mapping):
                return _labelled(entries)
        return [((), "", entries)]


def _labelled(entries: Mapping[Any, Any]) -> _Flat:
    return [((str(label),), str(label), entry) for label, entry in entries.items()]


def is_import_path(name: str) -> bool:
    """Tell `module.name` or `module:name` from one of our own names."""
    return "." in name or ":" in name


def with_values(name: str, values: Mapping[str, Any]) -> str:
    """Return the label of one variant, as in `noise[sigma=2]`."""
    return f"{name}[{','.join(f'{k}={v}' for k, v in values.items())}]" if values else name
