"""What `compare` and a study return: from scores to an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure
from pandas.io.formats.style import Styler
from torch import Tensor

from xts_torch.results import integrity, storage
from xts_torch.results.attributions import ATTRIBUTIONS, StoredAttributions
from xts_torch.results.joining import joined, part_of
from xts_torch.results.leaderboard import MeanRanks, leaderboard, unranked_sentence
from xts_torch.results.report.page import write_page
from xts_torch.results.report.pictures import (
    extremes,
    plot_samples,
    ranks_figure,
    stored_pictures,
)
from xts_torch.results.scores import Scores
from xts_torch.results.setting_columns import with_settings
from xts_torch.results.styled import styled
from xts_torch.support.schema import Count, parse
from xts_torch.support.validity import warn


@dataclass(eq=False, repr=False)
class Results(Scores):
    """The outcome of `compare` or of a study.

    `low` and `high` are the ends of a seeded 95% interval. In a study's results, `dataset`,
    `model` and `seed` are further groups of every table but `leaderboard`, `table` and `ranks`,
    which pool them.

    Attributes:
        scores: One row per sample, method and metric, with the columns `sample`, `true_class`,
            `predicted_class`, `method`, `metric` and `value`. An undefined value is NaN.
            A regression adds `true_value` and `predicted_value`, and its classes are 0.
        settings: Each option that shaped a score, and under `warnings` each doubt about them.
    """

    _kept: StoredAttributions | None = field(default=None, init=False)
    _folder: Path | None = field(default=None, init=False)

    @property
    def attributions(self) -> dict[str, Tensor]:
        """Each method's maps as they were scored, in the data's layout and the order of `sample`.

        It is empty unless `compare` was given `keep_attributions=True`.
        """
        if self._kept is None:
            return {}
        return {k: self._kept.layout.from_standard(maps) for k, maps in self._kept.maps.items()}

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """Return one row a method, best first; by default under the first metric.

        The columns are `method, mean, low, high, rank, reference` and `beats_references`: whether
        the interval of its paired lead over every reference lies above 0 (missing, if there is no
        reference). Data sets and models weigh equally. The replicates behind an interval are the
        seeds where there are several, and otherwise the samples. A method that lacks a data set or
        model which others have is not ranked.
        """
        return leaderboard(self, metric)

    def table(
        self,
        metric: str,
        rows: str | Sequence[str] = "method",
        columns: str | Sequence[str] = "dataset",
    ) -> Styler:
        """Return the means with the best method in bold, for `.to_latex()` or `.to_html()`.

        `rows` and `columns` name `method` and any of `dataset`, `model`, `seed`, `true_class` and
        `predicted_class`. The numbers are in `.data`. The LaTeX needs the package booktabs.
        """
        return styled(self, metric, rows, columns)

    def ranks(self, metric: str) -> pd.DataFrame:
        """Return each method's `mean_rank` over the data sets, best first.

        `statistic` and `p_value` are Friedman's test of all methods. Methods that share a number
        in `groups` do not differ at 5% in Wilcoxon's test with Holm's correction. It takes six
        data sets to tell two methods apart, and more for more methods.
        """
        return self._ranking(metric).table

    def plot_ranks(self, metric: str) -> Figure:
        """Plot the critical-difference diagram of `ranks`: a bar joins each group."""
        return ranks_figure(self._ranking(metric), metric)

    def plot_worst(self, method: str, metric: str, n: int = 6) -> Figure:
        """Plot the `n` samples on which a method scored worst. This needs kept attributions."""
        if self._kept is None:
            raise ValueError("no attributions were kept; pass keep_attributions=True to compare")
        return plot_samples(self, self._kept, method, metric, n_worst=parse(Count, n, "n"))

    def report(self, path: str | Path) -> None:
        """Write the report, one HTML file that needs no other."""
        pictures = stored_pictures(self._folder) if self._folder else {}
        if picture := extremes_of(self):
            pictures = {"Best and worst samples": picture}
        write_page(
            self, Path(path), self._folder.name if self._folder else Path(path).stem, pictures
        )

    @classmethod
    def concat(
        cls, results: Mapping[Any, "Results"], by: Literal["dataset", "model", "seed"] = "model"
    ) -> "Results":
        """Join results; each one's label goes into the column `by`. Attributions stay behind."""
        return cls(*joined(results, by))

    def only(
        self,
        *,
        dataset: str | Sequence[str] | None = None,
        model: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> "Results":
        """Return a study's results for some of its cells. A sweep's name stands for all its own."""
        return type(self)(*part_of(self, {"dataset": dataset, "model": model, "seed": seed}))

    def with_settings(self, table: pd.DataFrame, *names: str) -> pd.DataFrame:
        """Return one of these results' tables with a column for each named setting.

        A parameter of `vary` leaves the data sets' labels. An option of the methods, such as
        `baseline`, is missing where a method has none, and a label gives way to the method's own
        name wherever the rows can still be told apart.
        """
        return with_settings(self, table, names)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `scores.csv`, `manifest.json` and, if they were kept, `attributions.pt`."""
        folder = Path(folder)
        for name in (storage.SCORES, storage.MANIFEST, *[ATTRIBUTIONS] * bool(self._kept)):
            if (folder / name).exists() and not overwrite:
                raise FileExistsError(
                    f"{folder / name} exists; choose another folder, or overwrite=True"
                )
        if self._kept:
            self._kept.save(folder)
        storage.write_scores(folder, self.scores)
        # Without the mark, attributions that lie there from before are never taken for these.
        settings = {
            k: v for k, v in self.settings.items() if k != "keep_attributions" or self._kept
        }
        storage.write_manifest(folder, settings, self.scores)

    @classmethod
    def load(cls, folder: str | Path) -> "Results":
        """Read what `save` or `xts run` wrote. A damaged study is refused, with the remedy."""
        results = cls(*integrity.read_verified(Path(folder)))
        results._folder = Path(folder).resolve()
        if results.settings.get("keep_attributions") and (Path(folder) / ATTRIBUTIONS).exists():
            results._kept = StoredAttributions.load(Path(folder))
        return results

    def _ranking(self, metric: str) -> MeanRanks:
        ranking = MeanRanks.of(self, metric)
        if ranking.unranked:
            warn("unranked", unranked_sentence(ranking.unranked, metric))
        return ranking


def keeping(results: Results, kept: StoredAttributions) -> None:
    """Give results their attributions."""
    results._kept, results.settings["keep_attributions"] = kept, True


def extremes_of(results: Results) -> bytes | None:
    """Return a picture of the best and the worst samples, if attributions were kept."""
    return extremes(results, results._kept) if results._kept else None
