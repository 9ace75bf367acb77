"""A study's data sets: a definition, or a pair of files. Both answer the same questions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch.utils.data import DataLoader, Subset

from xts_torch.core.batch import MASKS
from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import Positive
from xts_torch.data.layout import TableLayout
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.evaluation.selection import stratified
from xts_torch.predict.options import View
from xts_torch.predict.outputs import kind_for_labels
from xts_torch.synthetic.definition import Definition


class _Files(TableLayout):
    train: str
    test: str
    val: Annotated[Positive, Field(lt=1)] = 0.2
    classes: Any = None
    normalization: str = "none"
    missing: str = "error"
    data_format: str | None = None
    channel_names: Any = None
    sampling_rate: Any = None


@dataclass(frozen=True)
class RecordedTask:
    """Recorded data. `val` is the share of `train` that is set aside for validation."""

    train: RecordedTSDataset
    test: RecordedTSDataset
    val: float

    @classmethod
    def parse(cls, entry: Any, folder: Path) -> "RecordedTask":
        files = _Files.parse(
            {"channels" if k.casefold() == "columns" else k: v for k, v in entry.items()}
        )
        options = files.model_dump(exclude={"train", "test", "val"}, exclude_unset=True)
        sets: list[RecordedTSDataset] = []
        for key in ("train", "test"):
            if not (path := folder / Path(getattr(files, key)).expanduser()).is_file():
                raise DefinitionError(f"there is no file {path}", (key,))
            sets.append(RecordedTSDataset.from_file(path, **options))
            options["classes"] = sets[0].classes
        return cls.of(sets[0], sets[1], files.val)

    @classmethod
    def of(
        cls, train: RecordedTSDataset, test: RecordedTSDataset, val: float = 0.2
    ) -> "RecordedTask":
        """Check that the two sets fit each other."""
        if "y" not in train:
            raise DefinitionError("expected the column of the labels", ("label",))
        with located("test"):
            if train.n_channels != test.n_channels:
                raise DefinitionError(
                    f"expected {train.n_channels} channel(s), got {test.n_channels}"
                )
        if train.n_timesteps != test.n_timesteps:  # a model may need one T
            longest = max(train.n_timesteps, test.n_timesteps)
            train, test = train.padded_to(longest), test.padded_to(longest)
        return cls(train, test.with_classes(train.classes), val)

    def divided(self, seed: int) -> list[Any]:
        """Return the part of `train` that is trained on, and the part for validation."""
        if self.train.cutting.window:  # a random split of windows may leak
            return list(self.train.splits(train=1 - self.val, val=self.val).values())
        order = np.random.RandomState(seed % 2**32).permutation(n := len(self.train))
        # The training part is the one that is chosen, so that it has every class.
        n_train, y = n - max(1, round(self.val * n)), self.train["y"].numpy()
        rows = order[stratified(y[order], n_train)] if y.ndim == 1 else order[:n_train]
        return [Subset(self.train, part.tolist()) for part in (rows, np.setdiff1d(order, rows))]

    def loaders(self, size: int, seed: int) -> list[Any]:
        """Return a training loader, and one for validation."""
        return [DataLoader(part, size, shuffle=k == 0) for k, part in enumerate(self.divided(seed))]


Task = Definition | RecordedTask


@dataclass(frozen=True)
class DatasetInfo:
    """What a study has to know of a data set before it trains.

    Attributes:
        n_outputs: The classes, the horizons of a forecast, or 1 for a regression.
        output: The kind of output that fits its labels.
        fields: What its samples have, such as `mask`.
        n_test: The size of the test set, unless the study's `splits` decide.
        definition: All that shapes the samples; files count by their content.
    """

    n_channels: int
    n_steps: int
    n_outputs: int
    output: str
    data_format: str
    fields: frozenset[str]
    n_test: int | None
    definition: dict[str, Any]

    def fields_in(self, view: View) -> frozenset[str]:
        """Return the `fields` that there are in the domain that is explained."""
        if not view.in_frequency or "twin" in self.fields:
            return self.fields
        return self.fields - {*MASKS} | {*["mask"] * ("frequency_mask" in self.fields)}

    @classmethod
    def of(cls, task: Task) -> "DatasetInfo":
        if isinstance(task, RecordedTask):
            test = task.test
            hashes = {k: getattr(task, k).sha256() for k in ("train", "test")}
            definition = {"sha256": hashes, "val": task.val, "classes": test.classes}
            y, fields = test.columns(["y"], [0])["y"], test.fields
            size = (test.n_channels, test.n_timesteps, len(test.classes) or y.numel())
            by_position = "forecast" if y.is_floating_point() else "per_step"
            output = kind_for_labels(y).name if y.ndim == 1 else by_position
            return cls(*size, output, test.data_format, fields, len(test), definition)
        definition = _without_paths(task.to_config())
        del definition["n_samples"]  # the splits decide
        size = (task.n_dimensions, task.n_timesteps, task.n_outputs)
        return cls(*size, task.output, task.data_format, task.fields, None, definition)


def _without_paths(config: Any) -> Any:
    """Know recordings by their hash alone, so that a study's folder can move."""
    if isinstance(config, list):
        return [_without_paths(item) for item in config]
    if not isinstance(config, dict):
        return config
    hashed = "sha256" in config
    return {k: _without_paths(v) for k, v in config.items() if not (hashed and k == "path")}
