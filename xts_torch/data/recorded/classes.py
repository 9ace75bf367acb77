"""From labels of any kind to positions in a list of classes, or to real targets."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.data.recorded.raw import RawSeries, as_number
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import plain

Label = int | float | str


def _label(given: Any) -> Label:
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


def encode_rows(raw: RawSeries, classes: Sequence[Any] | None) -> tuple[Tensor, list[Any]]:
    """Do as `encode`, also for a label at each step, and for a forecast's real targets."""
    given = np.asarray(plain(raw.labels), dtype=object)
    if given.ndim != 2 or len(given) != len(raw.x) or given.shape[1] == 1:
        return encode(raw, classes)
    each = np.broadcast_to(0, given.size)  # one series for each value
    y, found = encode(RawSeries(each, given.ravel()), classes)
    if found and given.shape[1] != raw.x.shape[-1]:
        raise DefinitionError(
            f"expected a label for each of {len(raw.x)} series or for each of their steps, got "
            f"{given.shape}. For a forecast of whole numbers, pass classes=[]"
        )
    return y.view(given.shape), found


def encode(raw: RawSeries, classes: Sequence[Any] | None) -> tuple[Tensor, list[Any]]:
    """Return `y` and the classes; real targets have none."""
    given = np.asarray(plain(raw.labels), dtype=object)
    if given.shape not in ((len(raw.x),), (len(raw.x), 1)):
        raise DefinitionError(
            f"expected a label for each of {len(raw.x)} series, got {given.shape}"
        )
    spelled = {raw: _label(raw) for raw in dict.fromkeys(given.ravel())}
    labels = [spelled[raw] for raw in given.ravel()]

    def refuse(wrong: Any, problem: str) -> None:
        if (row := next((k for k, label in enumerate(labels) if wrong(label)), None)) is not None:
            raise DefinitionError(f"{raw.where(row)}: {problem.format(labels[row])}")

    refuse(lambda v: isinstance(v, float) and not math.isfinite(v), "the label is missing; add it")
    distinct = list(dict.fromkeys(spelled.values()))
    numeric = not any(isinstance(label, str) for label in distinct)
    fractional = numeric and not raw.declared and any(isinstance(v, float) for v in distinct)
    if len(classes) == 0 if classes is not None else raw.regression or fractional:
        refuse(lambda v: isinstance(v, str), "expected a number as the target, got {!r}")
        return torch.tensor(labels, dtype=torch.float32, device="cpu"), []
    if raw.lines is not None:
        refuse(_has_decimal_comma, "the label {!r} has a comma; write decimal points")

    declared = [_label(label) for label in (raw.declared if classes is None else classes)]
    if len(set(declared)) < len(declared) and classes is not None:
        raise DefinitionError("a class is listed twice", ("classes",))
    folded = {str(label).casefold(): label for label in declared}
    known = {v: v if v in declared else folded.get(str(v).casefold(), v) for v in distinct}
    if classes is None:
        if declared:
            refuse(
                lambda v: known[v] not in declared,
                f"the label {{!r}} is not among those of @classLabel, {_braces(declared)}. Is the "
                "line cut short? Correct the label, or add it there",
            )
        found = sorted(set(known.values()), key=None if numeric else str)
        cased = {str(v).casefold(): v for v in reversed(known.values()) if v not in declared}
        if raw.lines is not None:
            refuse(
                lambda v: cased.get(str(v).casefold(), v) != v,
                "the label {!r} differs from another in letter case alone; spell them alike, or "
                "list the classes in classes=",
            )
    else:
        found = declared
        refuse(
            lambda v: known[v] not in found,
            f"the label {{!r}} is not among the classes, {_braces(found)}. Correct it, drop that "
            "case, or add the class to the training set",
        )
    positions = {label: found.index(known[label]) for label in distinct}
    return torch.tensor([positions[label] for label in labels], device="cpu"), found


def columns_of(classes: Sequence[Any], own: Sequence[Any]) -> list[int] | None:
    """Return an estimator's columns in the order of the data's `classes`. `own` labels them."""
    # One that was fitted on `y` has the positions as its labels.
    if not (classes and own) or [plain(label) for label in own] == list(range(len(own))):
        return None
    theirs = [str(_label(label)).casefold() for label in own]
    ours = [str(_label(label)).casefold() for label in classes]
    if len(set(theirs)) < len(theirs):
        theirs, ours = ([str(_label(label)) for label in labels] for labels in (own, classes))
    if not set(ours) <= set(theirs):
        raise ValueError(
            f"the estimator's classes are {_braces(own)}, and the data's are {_braces(classes)}, "
            "so its columns cannot be matched with them. Give both the same labels"
        )
    return [theirs.index(label) for label in dict.fromkeys([*ours, *theirs])]


def _has_decimal_comma(label: Label) -> bool:
    return (
        isinstance(label, str) and "," in label and as_number(label.replace(",", ".")) is not None
    )


def _braces(labels: Sequence[Label]) -> str:
    return ", ".join(map(str, labels[:20])).replace("{", "{{").replace("}", "}}")
