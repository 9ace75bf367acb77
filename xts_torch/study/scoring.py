"""Score a cell's model. Scores that an earlier run of the same weights left are not made again."""

import operator
from dataclasses import replace
from typing import Any

import pandas as pd

from xts_torch.data.reading import read
from xts_torch.evaluation.loop import evaluate
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.plots.canvas import render
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Predictor
from xts_torch.results.columns import in_order, item_keys
from xts_torch.results.integrity import Stored
from xts_torch.results.migration import current
from xts_torch.results.record import Record, Run
from xts_torch.results.report.pictures import extremes, overall
from xts_torch.results.storage import EXTREMES, FIGURE, IMPORTANCE
from xts_torch.support.validity import collect_warnings

Pictures = dict[str, bytes | None]  # by file name

_MAX_KEPT = 2**27  # values of attributions held at once, for a picture of the extremes
_MEASURED = {
    "batch_size",
    "incremental",
    "incremental_stopped_by",
    "n_classes",
    "notes",
    "output",
    "spectrum_of",
    "class_names",
    "channel_names",
    "sampling_rate",
}


def score_cell(
    plan: EvaluationPlan,
    wanted: Run,
    stored: Stored | None,
    predictor: Predictor,
    test: Any,
    progress: bool,
    draw: bool,
) -> tuple[pd.DataFrame, dict[str, Any], Pictures]:
    """Return the `wanted` scores, what the record gains, and pictures if everything was scored."""
    old_scores, old = stored or (pd.DataFrame(), Run())
    methods = [k for k, options in wanted.methods.items() if old.methods.get(k) == options]
    metrics = [k for k, options in wanted.metrics.items() if old.metrics.get(k) == options]
    explained = operator.attrgetter("n_samples", "select", "target", "outputs", "domain")
    if not (methods and metrics) or explained(old) != explained(wanted):
        methods, metrics, old = [], [], Run()
    # What is no longer computed stays as it was stored.
    retired = {
        kind: {k: v for k, v in stored.items() if k not in current(stored)}
        for kind, stored in (("methods", old.methods), ("metrics", old.metrics))
    }
    kept = {"method": [*methods, *retired["methods"]], "metric": [*metrics, *retired["metrics"]]}
    tables = [old_scores[old_scores[list(kept)].isin(kept).all(axis=1)]] if methods else []
    measured, pictures = old.model_dump(include=_MEASURED, exclude_unset=True), Pictures()
    size = (wanted.n_samples or 0) * len(plan.methods) * read(test, [0], wanted=()).x.numel()
    if output_kind(predictor.output).has_positions:  # at most so many outputs
        size *= len(plan.options.outputs) if isinstance(plan.options.outputs, tuple) else 6
    draw = draw and not methods
    with collect_warnings() as found:
        for part in (
            plan.only([label for label in plan.methods if label not in methods], plan.metrics),
            plan.only(methods, [label for label in plan.metrics if label not in metrics]),
        ):
            if part.methods and part.metrics:
                keep = draw and size <= _MAX_KEPT and plan.options.outputs != "all"
                part.options = replace(part.options, progress=progress, keep_attributions=keep)
                new = evaluate(part, predictor, test)
                tables.append(new.scores)
                measured |= new.run.model_dump(include=_MEASURED, exclude_unset=True)
                if draw:
                    pictures[FIGURE] = render(new.examples.plot(), "png")
                if new.attributions:
                    record = Record.of(new.scores, new.run.settings)
                    pictures[EXTREMES] = extremes(new.scores, record, new.attributions)
                    pictures[IMPORTANCE] = overall(new.scores, record, new.attributions)
        scores = in_order(pd.concat(tables), plan.methods, plan.metrics)
    if (scores.groupby(item_keys(scores))["predicted_class"].nunique() > 1).any():
        # Rounding has changed a prediction, so the old scores explain another class than the new.
        return score_cell(plan, wanted, None, predictor, test, progress, draw)
    redone = plan.methods.keys() - methods
    standing = [
        w
        for w in old.warning_records
        if w.subject not in redone and (w.code != "failed" or w.subject in methods)
    ]
    failed = {w.subject for w in standing if w.code == "failed"}  # perhaps in earlier words
    added = [w for w in found.values() if w.code != "failed" or w.subject not in failed]
    kind = output_kind(predictor.output)
    gained = {
        "methods": wanted.methods | retired["methods"],
        "metrics": wanted.metrics | retired["metrics"],
        "references": plan.settings["references"],
        "scales": {label: metric.scale(kind) for label, metric in plan.metrics.items()},
        "warning_records": [*{w.message: w for w in (*standing, *added)}.values()],
    }
    return scores, measured | gained, pictures
