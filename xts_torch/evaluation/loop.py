"""The one explain-and-score loop, behind `compare`, the callback and studies."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from xts_torch.batch import Batch
from xts_torch.data.recorded.classes import columns_of
from xts_torch.data.source import Source
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.evaluation.processes import Processes
from xts_torch.evaluation.scorer import Scorer
from xts_torch.evaluation.selection import select_rows, warn_missing_classes
from xts_torch.evaluation.shards import join_shards, notes_of, warn_of_counts
from xts_torch.metrics.registry import Metric
from xts_torch.predict.donors import DonorPool, pool_source, read_pool
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Predictor, estimator_classes
from xts_torch.predict.prepared import PreparedModel, prepare_model
from xts_torch.predict.probes import probe, spread_rows
from xts_torch.predict.seeding import private_generators
from xts_torch.predict.untrained import has_weights
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.examples import Examples
from xts_torch.results.record import Run, name_settings
from xts_torch.results.storage import as_json
from xts_torch.support.devices import require_memory
from xts_torch.support.entries import name_of
from xts_torch.support.validity import collect_warnings

_HOST = torch.device("cpu")
_ROW_BYTES = 100  # of the score table, while it is built
_LACKING = {
    "mask": "masks, and the samples have none",
    "decoy_mask": "the masks of decoys, and the samples have none",
    "twin": "the twins of a SyntheticTSDataset",
}


@dataclass(frozen=True)
class Outcome:
    """The score table of one run, its record, and maps for pictures."""

    scores: pd.DataFrame
    run: Run
    examples: Examples
    attributions: StoredAttributions | None


def evaluate(
    plan: EvaluationPlan,
    predictor: Predictor,
    source: Source,
    processes: Processes,
    *,
    eligible: Sequence[int] | None = None,
    device: torch.device | None = None,
    progress: bool | None = False,
    keep: bool = False,
) -> Outcome:
    """Explain and score a dataset, each rank taking a part of it; `keep` the attributions."""
    eligible = range(len(source)) if eligible is None else eligible
    n, kind = min(len(eligible), plan.n_samples or len(eligible)), output_kind(predictor.output)
    select = plan.select or ("stratified" if source.is_recorded else "first")  # files come sorted
    n_bytes = n * len(plan.methods) * len(plan.metrics) * _ROW_BYTES
    require_memory(n_bytes, _HOST, f"the scores of {n:,} samples", "Explain fewer with n_samples=")
    with collect_warnings() as found, ExitStack() as stack:
        with private_generators(plan.seed, _HOST):  # a user's dataset may draw from them
            rows = select_rows(source, eligible, kind, n, select, plan.seed)
            wants_twin = plan.view.in_frequency or any(
                "twin" in m.needs for m in plan.metrics.values()
            )
            first = source.read([rows[k] for k in spread_rows(n)], kind, wants_twin)[0]
        prepare = partial(
            prepare_model, predictor, source.layout, first, plan.seed, plan.batch_size, device
        )
        # What cannot work is refused before the model runs, unless it must show its outputs first.
        early = stack.enter_context(prepare()) if kind.has_positions and plan.has_model else None
        view = plan.view.fitted(kind, early.n_positions if early else _n_positions(first))
        _, n_channels, n_steps = first.x.shape
        explainers, metrics = plan.fitted(source.layout, len(source), n_channels, n_steps, view)
        metrics = _usable(metrics, view.apply(first), plan.default_metrics)
        model = early or stack.enter_context(prepare())
        processes.copy_first_buffers(model.parts)
        model.columns = columns_of(source.names.classes, estimator_classes(predictor))
        if any(explainer.batch_size for explainer in explainers.values()):
            model.wide_rows = 0  # the user has set a cap
        if plan.has_model:
            probe(model, first)

        if not has_weights(model):
            explainers.pop(plan.added.get("untrained", ""), None)
        names = source.names.replaced(n_channels, **plan.names)
        if view.in_frequency:
            names = dataclasses.replace(names, spectrum_of=n_steps)
        if (
            model.kind.has_classes
            and plan.has_model
            and plan.names["class_names"] is not None
            and len(names.classes) < model.n_targets
        ):
            raise ValueError(
                f"class_names: expected one for each of the model's {model.n_targets} classes"
            )
        pool = None
        if any(e.uses_donors for e in explainers.values()) or any(
            "donors" in m.needs for m in metrics.values()
        ):
            given = None if plan.donors is None else pool_source(plan.donors, source.layout)
            series = (
                read_pool(source, plan.seed, eligible)
                if given is None
                else read_pool(given, plan.seed)
            )
            pool = DonorPool(model, series, first, plan.seed, plan.n_donors)
        scorer = Scorer(
            plan,
            model,
            source.to(model.device),
            explainers,
            metrics,
            wants_twin,
            keep,
            Examples(names),
            pool,
            view,
        )
        scorer.prepare_adapter_models(first)
        # Where the other samples shape a result, blocks must not depend on the number of ranks.
        batch_dependent = any(
            explainer.method.batching == "batch_dependent" for explainer in explainers.values()
        )
        size = model.rows if batch_dependent else min(model.rows, -(-8 * model.rows // view.n_rows))
        n_blocks = max(math.ceil(n / size), 1 if batch_dependent else min(n, processes.count))
        blocks = np.array_split(rows, n_blocks)[processes.rank :: processes.count]
        shards = processes.gather(
            lambda: scorer.score(blocks, progress if processes.rank == 0 else False, found),
            model.device,
        )
        scores = join_shards(shards, list(explainers), list(metrics), model.kind)
        warn_of_counts(shards, metrics)

        labels = scores[model.kind.columns[0]].to_numpy()[:: len(explainers) * len(metrics)]
        for label in {label for shard in shards for label in shard.unsuitable}:
            del explainers[label]
        scores = scores[scores["method"].isin(list(explainers))].reset_index(drop=True)
        if plan.has_model:
            model.kind.check_labels(labels, model.n_targets)
        if kind.has_classes and not view.outputs and select == "first" and n < len(eligible):
            warn_missing_classes(source, eligible, kind, labels)
        settings = plan.settings | _facts(model, source, n, select)
        settings |= {} if plan.has_model else {"model": None, "n_classes": 0}
        settings["scales"] = {k: m.scale(model.kind) for k, m in metrics.items()}
        for key, used in (("methods", explainers), ("metrics", metrics)):
            settings[key] = {label: settings[key][label] for label in used}
        settings["incremental"] = any(shard.incremental for shard in shards)
        if not settings["incremental"] and (reason := max(shard.stopped_by for shard in shards)):
            settings["incremental_stopped_by"] = reason
        settings["references"] = [k for k in settings["references"] if k in explainers]
        settings |= name_settings(names)
        if notes := notes_of(shards, names):
            settings["notes"] = notes
        if pool and plan.donors is not None:
            settings["donors"] = as_json(given and given.describe())
        settings |= {"keep_attributions": True} if keep else {}
        run = Run(**settings, warning_records=list(found.values()))
    parts = [part for shard in shards for part in shard.attributions]
    return Outcome(scores, run, scorer.examples, StoredAttributions.join(parts) if keep else None)


def _n_positions(batch: Batch) -> int:
    """Without a model, the labels or the masks tell how many horizons or steps there are."""
    columns = ((batch.y, 2), (batch.mask, 4))
    return max((c.shape[1] for c, ndim in columns if c is not None and c.ndim == ndim), default=1)


def _usable(metrics: dict[str, Metric], first: Batch, are_defaults: bool) -> dict[str, Metric]:
    lacking = {need for need in _LACKING if getattr(first, need) is None}
    for label, metric in metrics.items():
        if (unmet := metric.needs & lacking) and not are_defaults:
            cure = ". In frequency, recorded samples need a frequency_mask" * (
                first.signal is not None
            )
            raise ValueError(f"the metric {label} needs {_LACKING[min(unmet)]}{cure}")
    usable = {k: metric for k, metric in metrics.items() if not metric.needs & lacking}
    if not usable:
        raise ValueError(f"without a model, the default metrics need {_LACKING['mask']}")
    return usable


def _facts(model: PreparedModel, source: Source, n: int, select: str) -> dict[str, Any]:
    return {
        "n_samples": n,
        "select": select,
        "output": model.kind.name,
        "n_classes": model.n_targets,
        "batch_size": model.rows,
        "data_format": source.layout.data_format,
        "device": model.device.type,
        "model": name_of(model.predictor.model),
        "dataset": as_json(source.describe()),
    }
