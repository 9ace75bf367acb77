"""What only a study's methods can have: maps from `.npy` files, and settings to `tune`."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import parse_entries, with_values
from xts_torch.results.leaderboard import means_by, rows_of_metric
from xts_torch.results.record import Record
from xts_torch.results.results import Results

Setting = dict[str, Any]
_MOST = 200  # settings of one method


def with_maps(entries: Any, folder: Path, labelled: bool = False) -> Any:
    """Put each file's array in its place. Without a label, it is named after the file."""
    if isinstance(entries, list):
        found = []
        for position, entry in enumerate(entries):
            with located(position):
                found.append(with_maps(entry, folder))
        return found
    block = entries if isinstance(entries, Mapping) else {"method": entries}
    key = next((key for key in block if key.casefold() == "method"), None)
    if key is None:
        named = {}
        for label, entry in block.items():
            with located(label):
                named[label] = with_maps(entry, folder, labelled=True)
        return named
    if not (isinstance(name := block[key], str) and name.casefold().endswith(".npy")):
        return entries
    path = folder / Path(name).expanduser()
    entry = {**block, key: _load(path)}
    return entry if labelled else {path.stem: entry}


def _load(path: Path) -> Any:
    if not path.is_file():
        raise DefinitionError(f"there is no file {path}")
    try:
        return np.asarray(np.load(path, allow_pickle=False), np.float64)
    except (ValueError, EOFError, TypeError):
        raise DefinitionError(
            f"{path} is not an array of numbers, as numpy.save writes it"
        ) from None


class Grids:
    """A study's methods, and the settings that some of them are to try.

    Attributes:
        candidates: By a method's label, each of its settings under a label of its own.
    """

    def __init__(self, methods: Any) -> None:
        self._given, parsed = methods, parse_entries(methods, "method", _split)
        self._entries = {label: entry for label, (entry, _) in parsed.items()}
        self.candidates = {
            label: {with_values(label, options): options for options in grid}
            for label, (_, grid) in parsed.items()
            if grid
        }

    def trials(self) -> dict[str, Setting]:
        """Return every setting as a method of its own."""
        return {
            name: self._entries[label] | options
            for label, grid in self.candidates.items()
            for name, options in grid.items()
        }

    def methods(self, chosen: Mapping[str, Setting]) -> Any:
        """Return the study's methods. Until one is chosen, a method has its first setting."""
        if not self.candidates:
            return self._given
        first = {label: next(iter(grid.values())) for label, grid in self.candidates.items()}
        return {k: entry | (first | {**chosen}).get(k, {}) for k, entry in self._entries.items()}

    def choose(self, trials: Results, metric: str) -> dict[str, dict[str, Setting]]:
        """Return, for each model, the setting of each method that is best over all its cells.

        A choice for each data set would let a map that never sees the model win a pair of tasks.
        """
        sign = Record.of(trials.scores, trials.settings).scale(metric).sign
        chosen: dict[str, dict[str, Setting]] = {}
        for model, rows in rows_of_metric(trials.scores, metric).groupby("model"):
            if rows["value"].notna().any():
                means = (sign * means_by(rows, ["model", "method"])).droplevel("model").dropna()
                chosen[str(model)] = {
                    label: grid[max(scored, key=means.__getitem__)]
                    for label, grid in self.candidates.items()
                    if (scored := [name for name in grid if name in means])
                }
        return chosen


def _split(method: Any, options: Setting) -> tuple[Setting, list[Setting]]:
    """Return an entry without its `tune`, and the settings that this lists."""
    key = next((key for key in options if str(key).casefold() == "tune"), None)
    if key is None:
        return {"method": method, **options}, []
    given, settings = options.pop(key), list[Setting]()
    with located(key):
        for grid in given if isinstance(given, list) and given else [given]:
            if not isinstance(grid, Mapping) or not grid or [] in grid.values():
                raise DefinitionError("expected options with values to try, as in {window: [1, 5]}")
            if fixed := {k.casefold() for k in options} & {k.casefold() for k in grid}:
                raise DefinitionError(f"{min(fixed)} is also given beside tune; keep one of them")
            values = itertools.product(*(v if isinstance(v, list) else [v] for v in grid.values()))
            settings += (
                dict(zip(grid, v, strict=True)) for v in itertools.islice(values, _MOST + 1)
            )
        if len(settings) > _MOST:
            raise DefinitionError(f"expected at most {_MOST} settings")
    return {"method": method, **options}, settings
