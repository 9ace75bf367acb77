"""The one explain-and-score loop, behind `compare`, the callback and studies."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xts_torch.core.batch import TWINS, Batch
from xts_torch.core.errors import collect_warnings
from xts_torch.core.schema import name_of
from xts_torch.core.streams import digest
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.data.reading import (
    LABELLED,
    describe,
    overlap_blocks,
    read,
    read_labels,
    require_dataset,
    runs_of_one_shape,
)
from xts_torch.diagnosis.diagnose import diagnosed
from xts_torch.diagnosis.result import Diagnosis
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.evaluation.scorer import (
    Scorer,
    failed_throughout,
    join_shards,
    left_out_of,
    notes_of,
    require_scores,
    warn_of_shards,
)
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.predictor import Model, precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import prepared, spread_rows
from xts_torch.predict.processes import Processes
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.untrained import has_weights
from xts_torch.results.attributions import Examples, StoredAttributions
from xts_torch.results.record import Run, name_settings
from xts_torch.results.results import Results
from xts_torch.results.storage import as_json

_POOL = 100_000  # labels that a stratified choice reads at most
_ROW_BYTES = 100  # of the score table, while it is built
_LACKING = {
    "mask": "masks, and the samples have none",
    "decoy_mask": "the masks of decoys, and the samples have none",
    "twin": "the twins of a SyntheticTSDataset",
}


def select_rows(dataset: Any, model: PreparedModel, n: int) -> list[int]:
    """Return `n` rows in their order, and let the model match its classes with their labels."""
    select = model.options.select
    rows = np.arange(n)
    if n < len(dataset) and select != "first":
        rng = np.random.default_rng(digest(model.options.seed, "select") % 2**64)
        size = n if select == "random" else min(len(dataset), max(n, _POOL))
        rows = rng.choice(len(dataset), size, replace=False)
    if (y := read_labels(dataset, rows.tolist())) is not None:
        model.match_classes(y)
        if len(rows) > n:
            rows = rows[stratified(model.kind.strata(model.labels(y, len(y))).numpy(), n)]
    elif model.options.target == "true":
        raise ValueError("target='true' needs labels, and the samples have none")
    return sorted(rows[:n].tolist())


def stratified(labels: NDArray[Any], n: int) -> NDArray[np.intp]:
    """Return `n` positions among shuffled labels: each class's share, or across the targets."""
    if labels.dtype.kind == "f":
        middles = ((np.arange(n) + 0.5) * len(labels) / n).astype(np.int64)
        return np.asarray(np.argsort(labels, kind="stable")[middles])
    # Each class gets one sample first, and further ones by its share (Sainte-Lague's rule).
    turn = np.empty(len(labels))
    for label in np.unique(labels):
        picks = np.arange(count := np.count_nonzero(labels == label))
        turn[labels == label] = np.where(picks, (picks + 0.5) / count, -count)
    return np.argsort(turn, kind="stable")[:n]


@dataclass(frozen=True)
class Outcome:
    """The score table of one run, its record, and maps for pictures."""

    scores: pd.DataFrame
    run: Run
    examples: Examples
    attributions: StoredAttributions | None
    diagnosis: Diagnosis | None = None

    @property
    def results(self) -> Results:
        return Results(
            self.scores,
            self.run.settings,
            _maps={(): self.attributions} if self.attributions else {},
            _diagnosis=self.diagnosis,
        )


def evaluate(
    plan: EvaluationPlan, given: Model | None, dataset: Any, diagnose: bool = False
) -> Outcome:
    """Explain and score a dataset. Under `torch.distributed`, each rank takes a part of it."""
    options = plan.options
    if given is None:
        plan = plan.without_model()
    require_dataset(dataset)
    n = min(len(dataset), options.n_samples or len(dataset))
    n_bytes = n * len(plan.methods) * len(plan.metrics) * _ROW_BYTES
    require_memory(n_bytes, HOST, f"the scores of {n:,} samples", "Explain fewer with n_samples=")
    processes = Processes.current() if options.distributed else Processes()
    wants_twin = options.view.in_frequency or any("twin" in m.needs for m in plan.metrics.values())

    def read_rows(rows: list[int]) -> list[Batch]:
        wanted = (*LABELLED, *(TWINS if wants_twin else ()), *precision_for(given))
        runs = runs_of_one_shape(dataset, rows)
        return [read(dataset, run, options.data_format, wanted) for run in runs]

    settings = plan.settings  # the record has the options as given
    with private_generators(options.seed, HOST):  # a user's dataset may draw from them
        first = max(read_rows(spread_rows(len(dataset))), key=lambda batch: batch.x.shape[-1])
        plan = plan.fitted(first, dataset)
    with collect_warnings() as found, prepared(given, first, options) as model:
        processes.copy_first_buffers(model.traits.parts)
        plan.fit_maps(first, len(dataset), model.view)
        plan = _usable(plan, model, first)
        rows = select_rows(dataset, model, n)
        names = model.user_names()
        if any(explainer.batch_size for explainer in plan.methods.values()):
            model = dataclasses.replace(model, may_widen=False)
        pool = DonorPool(model, dataset, first, plan.donors_by_label) if plan.pool_fills else None
        scorer = Scorer(plan, model, pool, Examples(names))
        blocks = _blocks(rows, plan, model, processes.count)[processes.rank :: processes.count]
        batches = (batch for block in blocks for batch in read_rows(block.tolist()))
        progress = options.progress if processes.rank == 0 else False
        shards = processes.gather(
            lambda: scorer.score(batches, sum(map(len, blocks)), progress, found), model.device
        )
        require_scores(shards, scorer.failures)
        scores = join_shards(shards, list(plan.methods), list(plan.metrics), model.kind)
        left_out = left_out_of(shards, plan)
        warn_of_shards(shards, plan.metrics, left_out)
        if blocks_of := overlap_blocks(dataset, rows):
            scores["block"] = scores["sample"].map(blocks_of)

        if left_out:
            scores = scores[~scores["method"].isin(list(left_out))].reset_index(drop=True)
        for key, used in (
            ("methods", plan.methods.keys() - left_out.keys()),
            ("metrics", plan.metrics),
        ):
            settings[key] = {label: v for label, v in settings[key].items() if label in used}
        settings["references"] = [k for k in settings["references"] if k in settings["methods"]]
        settings |= {"n_samples": n} | _facts(model, dataset, first) | name_settings(names)
        settings["scales"] = {k: metric.scale(model.kind) for k, metric in plan.metrics.items()}
        settings["incremental"] = any(shard.incremental for shard in shards)
        if not settings["incremental"] and (reason := max(shard.stopped_by for shard in shards)):
            settings["incremental_stopped_by"] = reason
        notes = [*plan.notes, *notes_of(shards, left_out, names, model)]
        diagnosis = None
        if diagnose:
            try:
                diagnosis = diagnosed(model, dataset, first)
                settings["diagnosis"] = as_json(diagnosis.settings)
            except Exception as error:  # the scores must not be lost with it
                notes.append(f"The model was not diagnosed: {error}.")
        if notes:
            settings["notes"] = notes
        if pool and options.donors is not None:
            is_array = hasattr(options.donors, "shape")
            settings["donors"] = as_json(options.donors if is_array else describe(options.donors))
        run = Run(**settings, warning_records=list(found.values()))
    parts = [part for shard in shards for part in shard.attributions]
    maps = StoredAttributions.join(parts).without(failed_throughout(shards)) if parts else None
    return Outcome(scores, run, scorer.examples, maps, diagnosis)


def _usable(plan: EvaluationPlan, model: PreparedModel, first: Batch) -> EvaluationPlan:
    """Drop the defaults that these samples or this model cannot serve; refuse any other metric."""
    first = model.view.apply(dataclasses.replace(first, y=None))
    lacking = {need for need in _LACKING if getattr(first, need) is None}
    for label, metric in plan.metrics.items():
        if (unmet := metric.needs & lacking) and not plan.default_metrics:
            cure = ". In frequency, recorded samples need a frequency_mask"
            raise ValueError(
                f"the metric {label} needs {_LACKING[min(unmet)]}"
                + (cure if model.view.in_frequency else "")
            )
    metrics = [label for label, metric in plan.metrics.items() if not metric.needs & lacking]
    if not metrics:
        raise ValueError(f"without a model, the default metrics need {_LACKING['mask']}")
    methods = [
        label
        for label, explainer in plan.methods.items()
        if label not in plan.optional or explainer.name != "untrained" or has_weights(model)
    ]
    return plan.only(methods, metrics)


def _blocks(
    rows: list[int], plan: EvaluationPlan, model: PreparedModel, n_ranks: int
) -> list[NDArray[np.int64]]:
    """Cut the rows into the blocks that are explained together."""
    if any(explainer.method.batching == "batch_dependent" for explainer in plan.methods.values()):
        # The other samples shape a map, so they follow neither the data's order nor the ranks.
        mixed = np.random.default_rng(digest(plan.options.seed, "blocks") % 2**64).permutation(rows)
        return [
            np.sort(block) for block in np.array_split(mixed, math.ceil(len(rows) / model.rows))
        ]
    size = min(model.rows, math.ceil(8 * model.rows / model.view.n_rows))
    return np.array_split(rows, max(math.ceil(len(rows) / size), min(len(rows), n_ranks)))


def _facts(model: PreparedModel, dataset: Any, first: Batch) -> dict[str, Any]:
    return {
        "output": model.kind.name,
        "n_classes": model.n_targets if model.exists else 0,
        "batch_size": model.rows,
        "data_format": first.layout.data_format,
        "device": model.device.type,
        "model": name_of(model.predictor.model) if model.exists else None,
        "dataset": as_json(describe(dataset)),
    } | ({"keep_attributions": True} if model.options.keep_attributions else {})
