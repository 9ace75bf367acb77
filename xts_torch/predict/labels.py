"""Match the labels of the data with the columns of a model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.cells import as_label, braces
from xts_torch.predict.outputs import Anomaly, OutputKind


@dataclass
class Labelling:
    """Which column of the model each label of the data means.

    Attributes:
        classes: The label of each column, if `y` holds positions in a list of classes.
        columns: An estimator's own columns, in the order of the data's classes.
        listed: The estimator's classes, in that order.
    """

    classes: list[Any] | None = None
    columns: list[int] | None = None
    listed: Sequence[Any] = ()
    _numbers: Tensor | None = field(default=None, init=False)  # that `y` holds for each column

    def learn(self, y: Tensor, kind: OutputKind, n_columns: int) -> None:
        """See from all `(n, k)` labels whether they are the `listed` ones, 1..K, or -1 and 1."""
        if self.classes is not None:
            return
        found = kind.read_labels(y).unique().tolist()
        listed = [as_label(label) for label in self.listed]
        if all(isinstance(label, int) for label in listed) and set(found) <= set(listed):
            self._numbers = torch.tensor(listed, device="cpu")
        elif found in ([*range(1, n_columns + 1)], [-1, 1]) and len(found) == n_columns:
            self._numbers = torch.tensor(found, device="cpu")

    def read(self, y: Tensor, names: Names, kind: OutputKind) -> Tensor:
        """Read `(n, k)` labels as the model's columns, or as its real targets."""
        if names.ranks and self.classes is not None:
            y = label_table(names, self.classes)[y.long()].where(y >= 0, -1)
        labels = kind.read_labels(y)
        if self._numbers is None:
            return labels
        matches = labels[:, None] == self._numbers
        return matches.long().argmax(1).where(matches.any(1), -1)

    def named(self, names: Names) -> Names:
        """Return the data's names, with a class for each of the model's columns."""
        if self.classes is not None:
            return dataclasses.replace(names, classes=self.classes)
        if self._numbers is not None and not names.classes:
            return dataclasses.replace(names, classes=self._numbers.tolist())
        return names


def places_among(labels: Sequence[Any], known: Sequence[Any]) -> list[int] | None:
    """Return each label's position in `known`, in any letter case; None if one is not there."""
    for spell in (str, lambda label: str(label).casefold()):
        places = {spell(as_label(label)): k for k, label in enumerate(known)}
        found = [places.get(spell(as_label(label)), -1) for label in labels]
        if -1 not in found:
            return found
    return None


def columns_of(classes: Sequence[Any], own: Sequence[Any]) -> list[int] | None:
    """Return an estimator's columns in the order of the data's `classes`. `own` labels them."""
    # One that was fitted on `y` has the positions as its labels.
    if not (classes and own) or [plain(label) for label in own] == list(range(len(own))):
        return None
    if (places := places_among(classes, own)) is None:
        raise ValueError(
            f"the estimator's classes are {braces(own)}, and the data's are {braces(classes)}, "
            "so its columns cannot be matched with them. Give both the same labels"
        )
    return list(dict.fromkeys([*places, *range(len(own))]))


def by_anomaly(*candidates: Names) -> list[Any]:
    """Return the normal class and the anomaly, from the first data that tells which is which."""
    for names in candidates:
        if len(names.classes) == len(set(names.ranks)) == 2:
            return [names.classes[names.ranks.index(rank)] for rank in sorted(names.ranks)]
    if set(candidates[0].classes) <= {0, 1}:
        return [0, 1]
    raise ValueError(
        f"the labels {braces(candidates[0].classes)} do not tell which samples are anomalies. Give "
        "the dataset two classes, as in classes=['normal', 'fault']"
    )


def model_classes(
    names: Names,
    donors: Names,
    stated: Sequence[Any],
    listed: Sequence[Any],
    kind: OutputKind,
    n_columns: int,
) -> list[Any]:
    """Return the label of each of the model's columns, for data whose `y` holds positions.

    Args:
        stated: The user's `class_names`.
        listed: An estimator's classes. They may be mere positions, so the donors' count first.
    """
    own = list(names.classes)
    if isinstance(kind, Anomaly):
        return by_anomaly(names, donors)
    if not kind.has_classes:
        return []
    # A list that holds the data's own classes; or whole numbers that leave no doubt.
    first = 0 if 0 in own else 1
    numbers = range(first, first + n_columns) if 0 in own or n_columns in own else ()
    for known in (stated, donors.classes, listed, numbers):
        if len(known) == n_columns and places_among(own, known) is not None:
            return list(known)
    if len(own) < n_columns:
        raise ValueError(
            f"the model has {n_columns} classes, and the data has only {braces(own)}. Pass the "
            "training set as donors=, or give the dataset all of them as classes="
        )
    return own


def label_table(names: Names, known: Sequence[Any]) -> Tensor:
    """Return what each position in `y` stands for: a column among `known`, or else its number."""
    values = places_among(names.classes, known) if known else names.classes
    if values is None or any(isinstance(value, str) for value in values):
        expected = f"the classes {braces(known)}" if known else "numbers as targets"
        raise ValueError(
            f"y: this model needs {expected}, and the labels are {braces(names.classes)}"
        )
    return torch.tensor(values, dtype=torch.int64 if known else torch.float64, device="cpu")
