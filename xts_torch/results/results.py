"""What `compare` and a study return: from scores to an answer."""

import html
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure
from pandas.io.formats.style import Styler
from torch import Tensor

from xts_torch.plots.scores import plot_intervals
from xts_torch.results import integrity, storage, summaries
from xts_torch.results.attributions import ATTRIBUTIONS, StoredAttributions
from xts_torch.results.columns import run_keys
from xts_torch.results.findings import Findings
from xts_torch.results.importance import Importance
from xts_torch.results.joining import joined, part_of
from xts_torch.results.leaderboard import Leaderboard, MeanRanks, warn_unranked
from xts_torch.results.migration import list_key
from xts_torch.results.record import Record
from xts_torch.results.report import pictures
from xts_torch.results.report.page import write_page
from xts_torch.results.report.terminal import overview
from xts_torch.results.setting_columns import with_settings
from xts_torch.results.styled import styled
from xts_torch.results.verdict import Verdict, verdict_of
from xts_torch.support.schema import Count, parse
from xts_torch.support.validity import warn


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
    _attributions: StoredAttributions | None = field(default=None, kw_only=True)
    _folder: Path | None = field(default=None, init=False)
    # Of joined results: by caption, what draws or reads each part's pictures.
    _parts: dict[str, Callable[[], dict[str, bytes]]] = field(default_factory=dict, init=False)

    @property
    def attributions(self) -> dict[str, Tensor]:
        """Each method's maps as they were scored, in the data's layout and the order of `sample`.

        Those of a forecast, or of labels per step, are `(N, outputs, C, T)`. It is empty unless
        `compare` was given `keep_attributions=True`.
        """
        stored = self._attributions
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
        return verdict_of(self._findings(), metric)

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
            and output. Channels and classes appear by name, if they have names.
        """
        return self._importance(method).table(by)

    def plot_importance(self, method: str | None = None) -> Figure:
        """Plot what the model looks at, by class or by output.

        This needs the maps, which `assess` keeps.

        Args:
            method: Whose maps to read; by default those of the verdict's best method.

        Returns:
            The figure. With one channel, the grey line is one series of that class.
        """
        return self._importance(method).plot()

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
        if weakness := Findings(self.scores, record).weakness:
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
        return summaries.summary(self.scores, self._record, by or ())

    def class_gaps(self) -> pd.DataFrame:
        """Compare the mean scores of each pair of true classes.

        Returns:
            One row for each method, metric, `class_a` and `class_b`. `gap` is the mean of the first
            class less that of the second. `adjusted_mean` is the mean over all samples, made worse
            by half the mean absolute gap. Sampling noise alone makes class means differ, so that
            estimate is too harsh, and its interval reaches further to the better side. If the
            classes have names, those are in `name_a` and `name_b`.
        """
        return summaries.class_gaps(self.scores, self._record)

    def correlations(self, a: str, b: str) -> pd.DataFrame:
        """Measure whether two metrics agree on which samples are explained well.

        Returns:
            For each method and true class, Spearman's `correlation` with `low, high` and `n`.
        """
        return summaries.correlations(self.scores, self._record, a, b)

    def differences(self) -> pd.DataFrame:
        """Compare each pair of methods, sample by sample.

        Returns:
            For each metric, the mean `difference` of `method_a` less `method_b`, with `low, high`
            and `n`. `p_value` is Wilcoxon's, with Holm's correction over that metric's pairs. It
            tests whether the differences lie symmetrically about 0, which skewed ones do not even
            when their mean is 0. For the mean, read the interval.
        """
        return summaries.differences(self.scores, self._record)

    def performance(self) -> pd.DataFrame:
        """Measure how well the model predicts the explained samples.

        Returns:
            `accuracy` and weighted `f1`; for a regression or a forecast `r2` and `rmse`; for
            anomalies `auroc` and `average_precision`. Each has its `_low` and `_high`. They are NaN
            without a model or labels, or if the labels are not the model's columns.
        """
        return summaries.performance(self.scores, self._record)

    def table(
        self,
        metric: str,
        rows: str | Sequence[str] = "method",
        columns: str | Sequence[str] = "dataset",
    ) -> Styler:
        """Lay out the mean scores for a paper, with the best method in bold.

        Args:
            rows: What runs down the side: one or several of `method`, `dataset`, `model`, `seed`,
                `true_class` and `predicted_class`.
            columns: What runs along the top. `method` must be here or in `rows`.

        Returns:
            A pandas `Styler`, for `.to_html()` or `.to_latex()`; the LaTeX needs the package
            booktabs. The numbers are in `.data`.
        """
        return styled(self.scores, self._record, metric, rows, columns)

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
        table = summaries.set_apart(self.summary(by="true_class"), self._record)
        return plot_intervals(table, [*varying, "method"], panels="metric", marks="true_class")

    def plot_ranks(self, metric: str) -> Figure:
        """Plot the critical-difference diagram of `ranks`.

        Returns:
            A figure in which a bar joins the methods that cannot be told apart.
        """
        return pictures.ranks_figure(self._mean_ranks(metric), metric)

    def plot_worst(self, method: str, metric: str, n: int = 6) -> Figure:
        """Plot the samples on which a method scored worst. This needs `keep_attributions=True`."""
        return pictures.plot_samples(
            self.scores, self._record, self._stored(), method, metric, parse(Count, n, "n")
        )

    def report(self, path: str | Path) -> None:
        """Write the report, one HTML file that needs no other.

        Args:
            path: The file to write. One that exists is replaced.
        """
        title = self._folder.name if self._folder else Path(path).stem
        write_page(self._findings(), Path(path), title, self._pictures())

    @classmethod
    def concat(
        cls, results: Mapping[Any, "Results"], by: Literal["dataset", "model", "seed"] = "model"
    ) -> "Results":
        """Join several results.

        Args:
            results: `{label: results}`. With `by="seed"` the labels are integers.
            by: The column of `scores` that gets the labels.

        Returns:
            The joined results. They keep the pictures for a report, but not the attributions.
        """
        if not isinstance(results, Mapping) or not results:
            raise ValueError("expected a dict {label: results} with at least one entry")
        scores, record = joined({k: (v.scores, v._record) for k, v in results.items()}, by)
        for warning in (w for w in record.warnings if w.code == "options_differ"):
            warn(**vars(warning))
        whole = cls(scores, record.settings("parts"))
        whole._parts = {str(label): part._pictures for label, part in results.items()}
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
        return type(self)(scores, self.settings | (record.settings(key) if key else {}))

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
            overwrite: Replace files of those names. Otherwise they are an error.
        """
        folder, stored = Path(folder), self._attributions
        for name in (storage.SCORES, storage.MANIFEST, *[ATTRIBUTIONS] * bool(stored)):
            if (folder / name).exists() and not overwrite:
                raise FileExistsError(
                    f"{folder / name} exists; choose another folder, or overwrite=True"
                )
        if stored:
            stored.save(folder)
        storage.write_scores(folder, self.scores)
        # Without the mark, attributions that lie there from before are never taken for these.
        settings = {k: v for k, v in self.settings.items() if k != "keep_attributions" or stored}
        settings.pop("pictures", None)
        if self._parts and (drawn := self._pictures()):
            settings["pictures"] = storage.write_pictures(folder, drawn)
        storage.write_manifest(folder, settings, self.scores)

    @classmethod
    def load(cls, folder: str | Path) -> "Results":
        """Read what `save` or a study wrote. A damaged study is refused, with the remedy.

        Args:
            folder: The folder of the results, of a study, or of one of its cells.
        """
        results = cls(*integrity.read_verified(Path(folder)))
        results._folder = Path(folder).resolve()
        if results.settings.get("keep_attributions") and (Path(folder) / ATTRIBUTIONS).exists():
            results._attributions = StoredAttributions.load(Path(folder))
        if captions := results.settings.get("pictures"):
            results._parts = {"": partial(storage.read_pictures, results._folder, captions)}
        return results

    def __repr__(self) -> str:
        verdict, tables, notes = overview(self._findings())
        lines = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes)
        shown = "\n\n".join([textwrap.fill(verdict, 100), *(table.to_string() for table in tables)])
        return "\n".join([shown, *lines])

    def _repr_html_(self) -> str:
        verdict, tables, notes = overview(self._findings())
        first, *rest = (f"<p>{html.escape(text)}</p>" for text in (verdict, *notes))
        return "".join([first, *(table.to_html() for table in tables), *rest])

    def _findings(self) -> Findings:
        return Findings(self.scores, self._record)

    def _stored(self) -> StoredAttributions:
        if self._attributions is None:
            raise ValueError("no attributions were kept; pass keep_attributions=True to compare")
        return self._attributions

    def _importance(self, method: str | None) -> Importance:
        stored, record = self._stored(), self._record
        method = method or pictures.leading(self.scores, record)
        return Importance.of(self.scores, record, stored, method)

    def _pictures(self) -> dict[str, bytes]:
        """Return the report's pictures by caption."""
        found = pictures.stored_pictures(self._folder) if self._folder else {}
        if self._attributions:
            for caption, draw in (
                (pictures.LOOKS_AT, pictures.overall),
                ("Best and worst samples", pictures.extremes),
            ):
                if picture := draw(self.scores, self._record, self._attributions):
                    found[caption] = picture
        for label, drawn in self._parts.items():
            found |= {f"{label}: " * bool(label) + caption: v for caption, v in drawn().items()}
        return found

    @property
    def _record(self) -> Record:
        return Record.of(self.scores, self.settings)  # anew each time, since both may be edited

    def _mean_ranks(self, metric: str) -> MeanRanks:
        ranks = MeanRanks.of(self.scores, self._record, metric)
        warn_unranked(ranks.unranked, metric)
        return ranks
