"""The settings that a study's methods `tune`, and the choice among them."""

import itertools
from collections.abc import Mapping
from typing import Any

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import with_values
from xts_torch.results.leaderboard import means_by, rows_of_metric
from xts_torch.results.record import Record
from xts_torch.results.results import Results

Setting = dict[str, Any]
_MOST = 200  # settings of one method


class Grids:
    """A study's methods, and the settings that some of them are to try.

    Attributes:
        candidates: By a method's label, each of its settings under a label of its own.
    """

    def __init__(self, methods: Mapping[str, Setting]) -> None:
        self._entries = {label: dict(entry) for label, entry in methods.items()}
        self.candidates: dict[str, dict[str, Setting]] = {}
        for label, entry in self._entries.items():
            if key := next((key for key in entry if str(key).casefold() == "tune"), None):
                with located("methods", label, key):
                    settings = _settings(entry.pop(key), entry)
                self.candidates[label] = {with_values(label, one): one for one in settings}

    def trials(self) -> dict[str, Setting]:
        """Return every setting as a method of its own."""
        return {
            name: self._entries[label] | options
            for label, grid in self.candidates.items()
            for name, options in grid.items()
        }

    def methods(self, chosen: Mapping[str, Setting]) -> dict[str, Setting]:
        """Return the study's methods. Until one is chosen, a method has its first setting."""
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


def _settings(tune: Any, beside: Setting) -> list[Setting]:
    """Return each combination of values, for one block of options or a list of such."""
    settings: list[Setting] = []
    grids = tune if isinstance(tune, list) and tune else [tune]
    for grid in grids:
        if not isinstance(grid, Mapping) or not grid or [] in grid.values():
            raise DefinitionError("expected options with values to try, as in {window: [1, 5]}")
        if fixed := {k.casefold() for k in beside} & {k.casefold() for k in grid}:
            raise DefinitionError(f"{min(fixed)} is also given beside tune; keep one of them")
        values = itertools.product(*(v if isinstance(v, list) else [v] for v in grid.values()))
        settings += (dict(zip(grid, v, strict=True)) for v in itertools.islice(values, _MOST + 1))
    if len(settings) > _MOST:
        raise DefinitionError(f"expected at most {_MOST} settings")
    return settings
