"""From labels of any kind to positions in a list of classes, or to real targets."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.recorded.recording import Array, Recording
from xts_torch.data.recorded.text import as_number

Label = int | float | str


class ClassList(list[Any]):
    """A dataset's `classes`. Passed on as `classes=`, their order does not name an anomaly."""

    ranks: Sequence[int] = ()

    def __reduce__(self) -> Any:
        return list, (list(self),)  # so that a user's checkpoint needs none of our types


def as_label(given: Any) -> Label:
    """Spell a label one way, so that `2`, `"2"` and `2.0e+00` are the same class."""
    value = plain(given)
    value = value.decode() if isinstance(value, bytes) else value
    value = unicodedata.normalize("NFKC", value) if isinstance(value, str) else value
    number = as_number(value) if isinstance(value, str) else value
    if isinstance(value, str) and (number is None or (math.isnan(number) and value.strip())):
        return value.strip() if value.strip().casefold() not in ("nan", "?") else math.nan
    if not isinstance(number, int | float):
        return math.nan if number is None else str(number)
    return int(number) if math.isfinite(number) and number == int(number) else number


def braces(labels: Sequence[Any]) -> str:
    """List the first labels, for an error."""
    return ", ".join(map(str, labels[:20]))


def encode(
    codes: Array,
    distinct: Array,
    classes: Sequence[Any] | None,
    where: Callable[[int], str],
    declared: Sequence[str] = (),
) -> tuple[Array, Names]:
    """Return the labels `distinct[codes]` as positions in the classes, or as real targets.

    Args:
        classes: Those that the user gave. An empty list means real targets.
        declared: Those that a file's header lists.
    """
    is_real = distinct.dtype.kind == "f" and np.isfinite(distinct).all() and (distinct % 1).any()
    if is_real and not declared and (classes is None or not len(classes)):
        return distinct.astype(np.float32)[codes], Names()
    labels = [as_label(label) for label in distinct]

    def require(holds: Callable[[Any], bool], problem: str) -> None:
        if wrong := [k for k, label in enumerate(labels) if not holds(label)]:
            row = int(np.isin(codes, wrong).argmax())
            raise DefinitionError(f"{where(row)}: the label {labels[codes[row]]!r} {problem}")

    require(lambda v: isinstance(v, str) or math.isfinite(v), "stands for a missing one; add it")
    numeric = not any(isinstance(label, str) for label in labels)
    fractional = numeric and not declared and any(isinstance(v, float) for v in labels)
    if fractional if classes is None else not len(classes):
        require(lambda v: not isinstance(v, str), "is no number, and classes=[] asks for targets")
        return np.array(labels, np.float32)[codes], Names()

    listed = [as_label(label) for label in (declared if classes is None else classes)]
    if len(known := set(listed)) < len(listed) and classes is not None:
        raise DefinitionError("a class is listed twice", ("classes",))
    folded = {str(label).casefold(): label for label in listed}
    labels = [v if v in known else folded.get(str(v).casefold(), v) for v in labels]
    if listed:
        source = "those of @classLabel" if classes is None else "the classes"
        require(known.__contains__, f"is not among {source}, {braces(listed)}. Correct or add it")
    else:
        require(
            lambda v: not re.fullmatch(r"-?\d+,\d+", str(v)), "has a comma; write decimal points"
        )
    found = sorted(set(labels), key=None if numeric else str) if classes is None else listed
    places = {label: place for place, label in enumerate(found)}
    y = np.array([places[label] for label in labels], np.min_scalar_type(-len(found)))[codes]
    ranks = _ranks(found, y) if classes is None else getattr(classes, "ranks", range(len(found)))
    return y, Names(found, ranks=list(ranks))


def require_one_spelling(y: Array, names: Names, where: Callable[[int], str]) -> None:
    """Refuse typed labels that differ in letter case alone: they may be one class, or two."""
    spellings: dict[str, Any] = {}
    for place, label in enumerate(names.classes):
        if (other := spellings.setdefault(str(label).casefold(), label)) != label:
            raise DefinitionError(
                f"{where(int((y == place).argmax()))}: the label {label!r} differs from {other!r} "
                "in letter case alone; spell them alike, or list the classes in classes="
            )


def _ranks(classes: list[Label], y: Array) -> list[int]:
    """Rank classes from normal to anomalous: 0 and 1 as they are, and others by their rarity."""
    if {str(label).casefold() for label in classes} in ({"0", "1"}, {"false", "true"}):
        return [0, 1]
    counts = sum(
        np.bincount(y[k : k + 2**16], minlength=len(classes)) for k in range(0, len(y), 2**16)
    )
    return [*map(int, np.unique(-counts, return_inverse=True)[1])]


def with_labels(
    recording: Recording,
    given: Any,
    classes: Sequence[Any] | None,
    where: Callable[[int], str] = "sample {}".format,
    declared: Sequence[str] = (),
) -> Recording:
    """Give whole series a label each, a label for each step, or a forecast's targets."""
    if given is None:
        return recording
    if classes is None and getattr(getattr(given, "dtype", None), "ordered", False):
        classes = list(given.dtype.categories)
    labels, n = np.asarray(plain(given), dtype=object), len(recording)
    if labels.ndim not in (1, 2) or len(labels) != n:
        raise DefinitionError(f"expected a label for each of {n} series, got {labels.shape}")
    width, n_steps = labels.size // n, recording.lengths.max()
    if classes is None and 1 < width < n_steps:
        classes = []
    numbers: dict[Any, int] = {}
    codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels.ravel()])
    distinct = np.fromiter(numbers, object, len(numbers))
    y, names = encode(codes, distinct, classes, lambda k: where(k // width), declared)
    names = dataclasses.replace(recording.names, classes=names.classes, ranks=names.ranks)
    if width == 1 or not names.classes:
        return recording.changed(
            by_sample={"y": y.reshape(n, width) if width > 1 else y}, names=names
        )
    if width < n_steps:
        raise DefinitionError(f"expected a label for each of {n_steps} steps, got {width}")
    steps = y.reshape(n, width)[np.arange(width) < recording.lengths[:, None]]
    return recording.changed(by_step={**recording.by_step, "y": steps}, names=names)
