"""Score a cell's model. Scores that an earlier run of the same weights left are not made again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.data.adapter import as_source
from xts_torch.evaluation.loop import evaluate
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.evaluation.processes import Processes
from xts_torch.plots.canvas import render
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Predictor
from xts_torch.results.integrity import Stored
from xts_torch.results.results import extremes_of
from xts_torch.results.storage import EXTREMES, FIGURE
from xts_torch.support.validity import collect_warnings, warn

_MAX_KEPT = 2**27  # values of attributions held at once, for a picture of the extremes
_FACTS = ("batch_size", "incremental", "n_classes")


@dataclass(frozen=True)
class Scored:
    """A cell's table, what its record gains, and new pictures by file name if all was scored."""

    scores: pd.DataFrame
    settings: dict[str, Any]
    pictures: dict[str, bytes | None]


def score_cell(
    plan: EvaluationPlan,
    record: dict[str, Any],
    stored: Stored | None,
    predictor: Predictor,
    test: Any,
    progress: bool,
) -> Scored:
    """Return the scores that `record` describes."""
    old_scores, old = stored or (pd.DataFrame(), {})
    if any(old.get(key, "predicted") != record[key] for key in ("n_samples", "target")):
        old = {}
    methods, metrics = (
        [
            label
            for label, options in record[kind].items()
            if old.get(kind, {}).get(label) == options
        ]
        for kind in ("methods", "metrics")
    )
    if not (methods and metrics):
        methods, metrics, old = [], [], {}
    tables = [old_scores.query("method in @methods and metric in @metrics")] if old else []
    kind, pictures = output_kind(predictor.output), {}
    settings = {key: old[key] for key in _FACTS if key in old}
    keep = not old and record["n_samples"] * len(plan.methods) * _size(test[0]) <= _MAX_KEPT
    with collect_warnings() as doubts:
        for part in (
            plan.only([label for label in plan.methods if label not in methods], plan.metrics),
            plan.only(methods, [label for label in plan.metrics if label not in metrics]),
        ):
            if part.methods and part.metrics:
                source = as_source(test)
                results, examples = evaluate(
                    part, predictor, source, Processes(), progress=progress, keep=keep
                )
                tables.append(results.scores)
                settings |= {key: results.settings[key] for key in _FACTS}
                if not old:
                    pictures = {
                        FIGURE: render(examples.plot(), "png"),
                        EXTREMES: extremes_of(results),
                    }
        scores = _in_order(pd.concat(tables), plan)
        if (n := int((scores.groupby("sample")["predicted_class"].nunique() > 1).sum())) > 0:
            warn(
                "predictions",
                f"the stored weights now predict another class for {n} sample(s), so old and new "
                "scores explain different targets there. Run the study into a new --out",
            )
    settings["references"] = plan.settings["references"]
    settings["scales"] = {k: m.scale(kind) for k, m in plan.metrics.items()}
    gone = [
        f"the method {label} failed" for label in old.get("methods", ()) if label not in methods
    ]
    standing = [line for line in old.get("warnings", ()) if not line.startswith(tuple(gone))]
    settings["warnings"] = list(dict.fromkeys([*standing, *(w.message for w in doubts.values())]))
    return Scored(scores, settings, pictures)


def _size(sample: Any) -> int:
    return int(sample["x" if isinstance(sample, dict) else 0].numel())


def _in_order(scores: pd.DataFrame, plan: EvaluationPlan) -> pd.DataFrame:
    """Sort rows as one whole run gives them."""
    places = [
        pd.Index(list(labels)).get_indexer(pd.Index(scores[name]))
        for name, labels in (("metric", plan.metrics), ("method", plan.methods))
    ]
    return scores.iloc[np.lexsort([*places, scores["sample"].to_numpy()])].reset_index(drop=True)
