"""What `compare` and a study return: from scores to an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from xts_torch.core.columns import RUN_KEYS, choose_columns, run_keys
from xts_torch.core.errors import warn
from xts_torch.core.files import atomic, current
from xts_torch.core.schema import Count, Index, parse
from xts_torch.diagnosis.result import Diagnosis
from xts_torch.plots.rendering import as_html, as_page, as_text
from xts_torch.plots.scores import plot_intervals
from xts_torch.results import pictures, report, statistics, storage
from xts_torch.results.analysis import Analysis
from xts_torch.results.attributions import (
    ByRun,
    Importance,
    StoredAttributions,
    attributions_file,
    read_attributions,
)
from xts_torch.results.leaderboard import Leaderboard, MeanRanks, warn_unranked
from xts_torch.results.migration import list_key
from xts_torch.results.paper import PaperTable
from xts_torch.results.record import Record, joined, part_of
from xts_torch.results.settings_columns import with_settings
from xts_torch.results.tables import MeansTable
from xts_torch.results.verdict import Verdict, verdict_of


@dataclass(eq=False, repr=False)
class Results:
    """The outcome of `compare` or of a study.

    In every table, `low` and `high` are the ends of a seeded 95% interval. A study's results have
    the further columns `dataset`, `model` and `seed`. `leaderboard`, `table` and `ranks` pool over
    these, and the other tables keep them apart.

    Args:
        scores: One row for each sample, method and metric, with the columns `sample`, `true_class`,
            `predicted_class`, `method`, `metric` and `value`. An undefined value is NaN.
            A regression adds `true_value` and `predicted_value`, and its classes are 0. With
            a forecast or labels per step, `output` is the horizon or step that was explained.
            Overlapping windows have a `block`, and intervals treat each block as one sample.
        settings: Each option that shaped a score. `warnings` lists the messages of the warnings.
    """

    scores: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)
    _maps: ByRun = field(default_factory=dict, kw_only=True)
    _drawn: dict[str, bytes] = field(default_factory=dict, kw_only=True)  # pictures, by caption
    _diagnosis: Diagnosis | None = field(default=None, kw_only=True)
    _title: str = field(default="", kw_only=True)

    @property
    def diagnosis(self) -> Diagnosis | None:
        """What the model relies on, if `assess` had enough series to find that out."""
        stored = self.settings.get("diagnosis")
        return self._diagnosis or (Diagnosis.from_settings(stored, self._drawn) if stored else None)

    @property
    def attributions(self) -> dict[str, Tensor]:
        """Each method's maps as they were scored, in the data's layout and the order of `sample`.

        Those of a forecast, or of labels per step, are `(N, outputs, C, T)`. It is empty unless
        `compare` was given `keep_attributions=True`.
        """
        stored = self._one_run()[1] if self._maps else None
        return {label: stored.as_given(label) for label in stored.maps} if stored else {}

    def verdict(self, metric: str | None = None) -> Verdict:
        """Say which method to trust.

        Args:
            metric: The metric's label; by default the first that can speak for a method. Runtime,
                sparseness and the like cannot, since a map that ignores the model can win them.

        Returns:
            A `Verdict`. Among methods that are tied, its `best` is one whose map says what each
            point adds to the answer, and not a gradient.
        """
        return verdict_of(self._analysis(), metric)

    def importance(
        self, method: str | None = None, by: str | Sequence[str] = "channel"
    ) -> pd.DataFrame:
        """Tell what the model looks at. This needs the maps, which `assess` keeps.

        Each sample's absolute map is scaled to sum to 1, and the samples are averaged. A gradient
        is first multiplied by its channel's standard deviation, and a segment counts once.

        Args:
            method: Whose maps to read; by default those of the verdict's best method.
            by: One or several of `"channel"`, `"step"`, `"class"`, `"output"` and `"frequency"`.
                The class is the one that was explained.

        Returns:
            A table with those columns and `share, low, high`. The shares sum to 1 within each class
            and output. Channels and classes appear by name, if they have names. Joined results
            have a part for each run.
        """
        tables = []
        for labels, (scores, stored) in self._runs().items():
            table = self._importance(method, scores, stored).table(by)
            tables.append(pd.DataFrame(dict(labels), table.index).join(table) if labels else table)
        return pd.concat(tables, ignore_index=True)

    def plot_importance(self, method: str | None = None) -> Figure:
        """Plot what the model looks at, by class or by output.

        This needs the maps, which `assess` keeps.

        Args:
            method: Whose maps to read; by default those of the verdict's best method.

        Returns:
            The figure. With one channel, the grey line is one series of that class.
        """
        return self._importance(method, *self._one_run()).plot()

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """Rank the methods by their mean score.

        Data sets and models weigh equally. An interval is over the seeds where there are several,
        and otherwise over the samples. A method that lacks a data set, a model or a seed which
        others have is not ranked. That gives a `ValidityWarning`, and so does a weak model.

        Args:
            metric: The metric's label; by default the first.

        Returns:
            One row for each method, best first, with `method, mean, low, high, rank, reference` and
            `beats_references`. That is true if the interval of the method's paired lead over every
            reference lies above 0, and the lead is over 0.01. It is missing if there are no
            references.
        """
        board = Leaderboard(self.scores, record := self._record, metric)
        warn_unranked(board.unranked, board.metric)
        if weakness := Analysis(self.scores, record).weakness:
            warn("weak_model", f"weak model: {weakness}")
        return board.table

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Average the scores of each method under each metric.

        Args:
            by: Further columns of `scores` to group by, such as `"true_class"`.

        Returns:
            A table with `mean, low, high`, the number `n` of defined scores, and `n_undefined`. If
            it has `true_class` and the classes have names, those are in `class_name`.
        """
        return statistics.summary(self.scores, self._record, by or ())

    def class_gaps(self) -> pd.DataFrame:
        """Compare the mean scores of each pair of true classes.

        Returns:
            One row for each method, metric, `class_a` and `class_b`. `gap` is the mean of the first
            class less that of the second. `adjusted_mean` is the mean over all samples, made worse
            by half the mean absolute gap. Sampling noise alone makes class means differ, so that
            estimate is too harsh, and its interval reaches further to the better side. If the
            classes have names, those are in `name_a` and `name_b`.
        """
        return statistics.class_gaps(self.scores, self._record)

    def correlations(self, a: str, b: str) -> pd.DataFrame:
        """Measure whether two metrics agree on which samples are explained well.

        Returns:
            For each method and true class, Spearman's `correlation` with `low, high` and `n`.
        """
        return statistics.correlations(self.scores, self._record, a, b)

    def differences(self) -> pd.DataFrame:
        """Compare each pair of methods, sample by sample.

        Returns:
            For each metric, the mean `difference` of `method_a` less `method_b`, with `low, high`
            and `n`. `p_value` is Wilcoxon's, with Holm's correction over that metric's pairs. It
            tests whether the differences lie symmetrically about 0, which skewed ones do not even
            when their mean is 0. For the mean, read the interval.
        """
        return statistics.differences(self.scores, self._record)

    def performance(self) -> pd.DataFrame:
        """Measure how well the model predicts the explained samples.

        Returns:
            `accuracy` and weighted `f1`; for a regression or a forecast `r2` and `rmse`; for
            anomalies `auroc` and `average_precision`. Each has its `_low` and `_high`. They are NaN
            without a model or labels, or if the labels are not the model's columns.
        """
        return statistics.performance(self.scores, self._record)

    def table(
        self,
        metric: str | Sequence[str] | None = None,
        rows: str | Sequence[str] = "method",
        columns: str | Sequence[str] | None = None,
        *,
        places: int = 3,
    ) -> PaperTable:
        """Lay out the mean scores and their intervals for a paper.

        The best method is bold. A dagger marks a method that is tied with it: the interval of their
        paired difference includes 0. Means and intervals are those of `leaderboard`.

        Args:
            metric: One label or several; by default all but `runtime`.
            rows: What runs down the side: one or several of `method`, `metric`, `dataset`, `model`,
                `seed`, `true_class` and `predicted_class`.
            columns: What runs along the top. By default that is the metrics or, if you name only
                one, the data sets. `method` must be here or in `rows`.
            places: The number of decimal places.

        Returns:
            A table for `.to_frame()`, `.to_markdown()`, `.to_latex()` or `.to_html()`. The means
            are in `.data`.
        """
        named = [metric] if isinstance(metric, str) else metric
        metrics = named or self._analysis().metrics or [self.scores["metric"].iloc[0]]
        if columns is None:
            columns = "dataset" if isinstance(metric, str) else ()
        means = MeansTable.of(self.scores, self._record, metrics, rows, columns)
        return PaperTable.of(means.with_intervals(), parse(Index, places, "places"))

    def ranks(self, metric: str) -> pd.DataFrame:
        """Rank the methods on each data set, and average their ranks.

        It takes six data sets to tell two methods apart, and more for more methods.

        Returns:
            Each method's `mean_rank`, best first. `statistic` and `p_value` are Friedman's test of
            all methods. Methods that share a number in `groups` do not differ at 5% in Wilcoxon's
            test with Holm's correction.
        """
        return self._mean_ranks(metric).table

    def plot(self) -> Figure:
        """Plot the scores by method and class, with their intervals."""
        varying = [name for name in run_keys(self.scores) if self.scores[name].nunique() > 1]
        table = statistics.set_apart(self.summary(by="true_class"), self._record)
        return plot_intervals(table, [*varying, "method"], panels="metric", marks="true_class")

    def plot_ranks(self, metric: str) -> Figure:
        """Plot the critical-difference diagram of `ranks`.

        Returns:
            A figure in which a bar joins the methods that cannot be told apart.
        """
        return pictures.ranks_figure(self._mean_ranks(metric), metric)

    def plot_worst(self, method: str, metric: str, n: int = 6) -> Figure:
        """Plot the samples on which a method scored worst. This needs `keep_attributions=True`."""
        scores, stored = self._one_run()
        n = parse(Count, n, "n")
        return pictures.plot_worst(scores, self._record, stored, method, metric, n)

    def report(self, path: str | Path) -> None:
        """Write the report, one HTML file that needs no other.

        Args:
            path: The file to write. One that exists is replaced.
        """
        with atomic(Path(path)) as draft:
            draft.write_bytes(self.page(self._title or Path(path).stem))

    def page(self, title: str) -> bytes:
        """Internal: return the report."""
        return as_page(title, report.sections(self._analysis(), self._pictures()))

    @classmethod
    def concat(
        cls, results: Mapping[Any, "Results"], by: Literal["dataset", "model", "seed"] = "model"
    ) -> "Results":
        """Join several results.

        Args:
            results: `{label: results}`. With `by="seed"` the labels are integers.
            by: The column of `scores` that gets the labels.

        Returns:
            The joined results, with their maps. A label must mean the same options in all of them.
        """
        if not isinstance(results, Mapping) or not results:
            raise ValueError("expected a dict {label: results} with at least one entry")
        scores, record = joined({k: (v.scores, v._record) for k, v in results.items()}, by)
        whole = cls(scores, record.settings("parts"))
        [column] = choose_columns(by, RUN_KEYS)
        for label, part in zip(scores[column].unique().tolist(), results.values(), strict=True):
            whole._maps |= {
                tuple({**dict(k), column: label}.items()): v for k, v in part._maps.items()
            }
            whole._drawn |= {f"{label}: {k}": v for k, v in part._kept_pictures().items()}
        return whole

    def only(
        self,
        *,
        dataset: str | Sequence[str] | None = None,
        model: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> "Results":
        """Select a part of a study's results, or of joined ones.

        Args:
            dataset: One label or several. A sweep's name stands for all of its data sets.
        """
        wanted = {"dataset": dataset, "model": model, "seed": seed}
        scores, record = part_of(self.scores, self._record, wanted)
        key = list_key(self.settings)
        maps = {labels: own for labels, own in self._maps.items() if len(_rows_of(scores, labels))}
        return type(self)(scores, self.settings | (record.settings(key) if key else {}), _maps=maps)

    def with_settings(self, table: pd.DataFrame, *names: str) -> pd.DataFrame:
        """Turn settings that are part of a label into columns of their own.

        Args:
            table: One of these results' tables, such as `summary()`.
            *names: Options of the methods, such as `baseline`, or parameters of a sweep.

        Returns:
            The table with a column for each name, which is empty where a method has no such option.
            A sweep's parameter is taken out of the data sets' labels. A method's label gives way to
            its plain name wherever the rows can still be told apart.
        """
        return with_settings(self._record, table, names)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `scores.csv`, `manifest.json` and, if the maps were kept, `attributions.pt`.

        Args:
            overwrite: Replace the results that the folder holds. Otherwise they are an error. A
                file of one of those names that we did not write is renamed, and kept.
        """
        files = self.files()
        for path in (Path(folder, name) for name in files):
            if path.exists() and not overwrite:
                raise FileExistsError(f"{path} exists; choose another folder, or overwrite=True")
        storage.write(Path(folder), files)

    def files(self, **others: bytes) -> dict[str, bytes]:
        """Internal: return the files that `save` writes, by name."""
        settings = {
            k: v for k, v in self.settings.items() if k not in ("keep_attributions", "pictures")
        }
        if self._maps:  # without the mark, maps that lie there from before are never read
            settings["keep_attributions"] = True
            others[storage.ATTRIBUTIONS] = attributions_file(self._maps)
        if drawn := self._kept_pictures():
            settings["pictures"] = list(drawn)
            others |= {f"{storage.PICTURES}/{k}.png": png for k, png in enumerate(drawn.values())}
        return storage.files_of(self.scores, settings, others)

    @classmethod
    def load(cls, folder: str | Path) -> "Results":
        """Read what `save` or a study wrote. A table that has lost rows is refused.

        Args:
            folder: The folder of the results, of a study, or of one of its cells.
        """
        scores, settings = storage.read(folder := Path(folder))
        drawn = pictures.read_pictures(folder, settings)
        maps = current(folder, storage.ATTRIBUTIONS)
        kept = (
            read_attributions(maps) if settings.get("keep_attributions") and maps.exists() else {}
        )
        return cls(scores, settings, _maps=kept, _drawn=drawn, _title=folder.resolve().name)

    def __repr__(self) -> str:
        return as_text(report.first_sections(self._analysis(), {}))

    def _repr_html_(self) -> str:
        return as_html(report.first_sections(self._analysis(), self._kept_pictures()))

    def _analysis(self) -> Analysis:
        return Analysis(self.scores, self._record)

    def _runs(self) -> dict[Any, tuple[pd.DataFrame, StoredAttributions]]:
        """Return the scores and the maps of each run that has maps."""
        if not self._maps:
            raise ValueError("no attributions were kept; pass keep_attributions=True to compare")
        return {labels: (_rows_of(self.scores, labels), own) for labels, own in self._maps.items()}

    def _one_run(self) -> tuple[pd.DataFrame, StoredAttributions]:
        if len(runs := self._runs()) > 1:
            raise ValueError("these results hold the maps of several runs; pick one with only()")
        return next(iter(runs.values()))

    def _importance(
        self, method: str | None, scores: pd.DataFrame, stored: StoredAttributions
    ) -> Importance:
        record = self._record
        method = method or pictures.leading(Analysis(scores, record))
        return Importance.of(scores, record, stored, method)

    def _kept_pictures(self) -> dict[str, bytes]:
        """Return, by caption, the pictures that cannot be drawn from the maps."""
        return self._drawn | (self._diagnosis.pictures if self._diagnosis else {})

    def _pictures(self) -> dict[str, bytes]:
        found = self._kept_pictures()
        for labels, stored in self._maps.items():
            prefix = "".join(f"{label}: " for _, label in labels)
            drawn = pictures.of_maps(_rows_of(self.scores, labels), self._record, stored)
            found |= {prefix + pictures.CAPTIONS[name]: png for name, png in drawn.items()}
        return found

    @property
    def _record(self) -> Record:
        return Record.of(self.scores, self.settings)  # anew each time, since both may be edited

    def _mean_ranks(self, metric: str) -> MeanRanks:
        ranks = MeanRanks.of(self.scores, self._record, metric)
        warn_unranked(ranks.unranked, metric)
        return ranks


def _rows_of(scores: pd.DataFrame, labels: Sequence[tuple[str, Any]]) -> pd.DataFrame:
    for column, label in labels:
        scores = scores[scores[column] == label]
    return scores
