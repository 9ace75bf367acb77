"""Make one cell: train its network, then explain and score its test set."""

import copy
import dataclasses
import io
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from xts_torch.core.batch import Layout
from xts_torch.core.columns import RUN_KEYS, item_keys
from xts_torch.core.errors import collect_warnings
from xts_torch.core.names import Names
from xts_torch.data.reading import read
from xts_torch.evaluation.audit import audit
from xts_torch.evaluation.loop import Outcome, evaluate
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.lightning.modules import SyntheticTSDataModule
from xts_torch.plots.canvas import render
from xts_torch.predict.labels import by_anomaly
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.views import N_OUTPUTS
from xts_torch.results.grouping import in_order
from xts_torch.results.pictures import of_maps
from xts_torch.results.record import Record, Run
from xts_torch.results.storage import FIGURE
from xts_torch.study.datasets import RecordedTask
from xts_torch.study.networks import load_weights
from xts_torch.study.plan import Cell, Study
from xts_torch.study.store import Pair, Saved, Store, Trained, nested, score_keys
from xts_torch.study.training import train
from xts_torch.synthetic.dataset import SyntheticTSDataset

_MAX_KEPT = 2**27  # values of attributions held at once, for a picture of the extremes
_MEASURED = {
    "audit",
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


@dataclass(frozen=True)
class Scored:
    """A cell's scores and record, and its pictures by file name."""

    scores: pd.DataFrame
    run: Run
    pictures: dict[str, bytes]


def with_added(wanted: Run, earlier: Saved | None) -> Run:
    """Return the record with what `--add` gave the cell before. Of format 1, nothing is dropped."""
    if earlier is None:
        return wanted
    old = earlier.run
    changes: dict[str, Any] = {}
    added = [*old.methods, *old.metrics] if old.added is None else old.added
    added = [label for label in added if label not in (*wanted.methods, *wanted.metrics)]
    for kind in ("methods", "metrics", "scales"):
        changes[kind] = getattr(wanted, kind) | {
            k: v for k, v in getattr(old, kind).items() if k in added
        }
    changes["sources"] = {
        k: old.sources.get(k, {}) | wanted.sources.get(k, {}) for k in ("methods", "metrics")
    }
    changes["references"] = wanted.references + [k for k in old.references if k in added]
    return wanted.model_copy(update=changes | {"added": sorted({*added, *(wanted.added or ())})})


def score_cell(
    plan: EvaluationPlan,
    wanted: Run,
    stored: Iterable[Saved],
    redone: Collection[str],
    predictor: Predictor,
    test: Any,
    draw: bool,
) -> Scored:
    """Score what none of the `stored` results has, and what has a label in `redone`."""
    keys = score_keys(wanted)
    found: dict[Pair, Saved] = {}
    required = [(a, b) for a in plan.methods for b in plan.metrics]
    usable = {k: v for k, v in keys.items() if k not in required or not set(k) & set(redone)}
    for saved in stored:
        found = {k: saved for k, key in saved.keys.items() if usable.get(k) == key} | found
    missing: dict[tuple[str, ...], list[str]] = {}
    for method in plan.methods:
        if metrics := tuple(b for b in plan.metrics if (method, b) not in found):
            missing.setdefault(metrics, []).append(method)

    tables = []
    runs = []
    pictures: dict[str, bytes] = {}
    for saved in {id(one): one for one in found.values()}.values():
        own = [pair for pair, source in found.items() if source is saved]
        rows = pd.MultiIndex.from_frame(saved.scores[["method", "metric"]]).isin(own)
        tables.append(saved.scores[rows].drop(columns=list(RUN_KEYS)))
        others = saved.run.methods.keys() - {method for method, _ in own}
        standing = [w for w in saved.run.warning_records if w.subject not in others]
        runs.append(saved.run.model_copy(update={"warning_records": standing}))
        if all(keys.get(pair) == key for pair, key in saved.keys.items()):  # so none is outdated
            pictures = pictures or saved.pictures
    for metrics, methods in missing.items():
        new, drawn = _evaluated(plan.only(methods, metrics), predictor, test, draw and not pictures)
        tables.append(new.scores)
        runs.append(new.run)
        pictures = pictures or drawn
    scores = in_order(pd.concat(tables), wanted.methods, wanted.metrics)
    if found and (scores.groupby(item_keys(scores))["predicted_class"].nunique() > 1).any():
        # Rounding has changed a prediction, so the old scores explain another class than the new.
        return score_cell(plan, wanted, (), redone, predictor, test, draw)

    done = {pair: key for pair, key in keys.items() if pair in found or pair in required}
    labels = {label for pair in done for label in pair}
    # Memory may be free next time, so such a method is still to do.
    records = [w for run in runs for w in run.warning_records]
    lacked_memory = {w.subject for w in records if w.code.startswith("out_of_memory")}
    done = {pair: key for pair, key in done.items() if pair[0] not in lacked_memory}
    record = {
        k: v
        for run in runs
        for k, v in run.model_dump(include=_MEASURED, exclude_unset=True).items()
    }
    record |= wanted.settings | {"keys": nested(done)}
    for kind in ("methods", "metrics"):
        record[kind] = {k: v for k, v in record[kind].items() if k in labels}
    output = output_kind(predictor.output)
    record["scales"] = wanted.scales | {
        k: metric.scale(output) for k, metric in plan.metrics.items()
    }
    warnings = {
        (w.code, w.subject or w.message): w for run in runs[::-1] for w in run.warning_records
    }
    return Scored(
        scores, Run.model_validate(record | {"warning_records": [*warnings.values()]}), pictures
    )


def _evaluated(
    plan: EvaluationPlan, predictor: Predictor, test: Any, draw: bool
) -> tuple[Outcome, dict[str, bytes]]:
    options = plan.options
    size = (options.n_samples or 0) * len(plan.methods) * read(test, [0], wanted=()).x.numel()
    if output_kind(predictor.output).has_positions:  # at most so many outputs
        size *= len(options.outputs) if isinstance(options.outputs, tuple) else N_OUTPUTS
    keep = draw and size <= _MAX_KEPT and options.outputs != "all"
    plan.options = replace(options, keep_attributions=keep)
    new = evaluate(plan, predictor, test)
    pictures = {FIGURE: render(new.examples.plot(), "png")} if draw else {}
    if new.attributions:
        pictures |= of_maps(new.scores, Record.of(new.scores, new.run.settings), new.attributions)
    return new, pictures


def make_cell(
    study: Study,
    cell: Cell,
    store: Store,
    earlier: Saved | None,
    device: torch.device,
    progress: bool,
) -> tuple[Scored, Trained, bool]:
    """Do what the store lacks. Return the results, their weights, and whether those were stored."""
    info = study.file.info[cell.dataset]
    architecture = study.file.models[cell.model]
    wanted = study.record(cell)
    trained = stored = store.find(wanted, earlier.run.weights if earlier else None)
    with private_generators(cell.seed, device):
        network = architecture.build(info)
        predictor = architecture.predictor(network, info.output)
        epochs = {"epochs": 0, "best_epoch": 0}
        if path := stored.path if stored else architecture.weights:
            load_weights(network, path)
        else:
            data = _training_data(study, cell, predictor)
            epochs = train(predictor, data, study.file.training[cell.model], device, progress)
    if trained is None:
        torch.save(network.cpu().state_dict(), weights := io.BytesIO())
        trained = store.add_weights(wanted, weights.getvalue(), epochs)
    network.to(device)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    facts = {"weights": trained.folder.name, "device": name, **trained.epochs}
    wanted = with_added(wanted, earlier).model_copy(update=facts)
    own = [earlier] if earlier and earlier.run.weights == wanted.weights else []
    plan = study.evaluation(cell)
    test = study.split(cell, study.scored)
    plan.options = dataclasses.replace(plan.options, progress=progress)
    with collect_warnings() as found:
        sources = [*own, *trained.saved()]
        made = score_cell(plan, wanted, sources, study.redone, predictor, test, study.draws)
        run = made.run
        # One list of metrics serves all data sets, so it is enough that some have decoys.
        if any("decoy_mask" in other.fields for other in study.file.info.values()):
            found.pop(("no_decoy", ""), None)
            run.warning_records = [w for w in run.warning_records if w.code != "no_decoy"]
        # A stored audit may lack the score of the references.
        is_due = study.scored == "test" and (not run.audit or run.audit.shortcut is None)
        has_twins = isinstance(test, SyntheticTSDataset) and "twin" in info.fields
        if is_due and has_twins and plan.options.domain == "time":
            run.audit = audit(test, predictor if predictor.output != "anomaly" else None)
    scores = made.scores.assign(**vars(cell))
    return dataclasses.replace(made, scores=scores), trained, stored is not None


def _training_data(study: Study, cell: Cell, predictor: Predictor) -> list[Any]:
    """Return what `Trainer.fit` takes after the module."""
    task = study.file.datasets[cell.dataset]
    size = study.file.training[cell.model].batch_size
    if not isinstance(task, RecordedTask):
        splits = {f"n_{name}": n for name, n in study.file.splits}
        # A Predictor that knows its model's layout takes (N, C, T).
        source: Any = task.changed(data_format="channels_first") if predictor.data_format else task
        module = SyntheticTSDataModule(
            source,
            batch_size=size,
            seed=study.split(cell, "train").seed,
            return_mask=False,
            resample=study.file.training[cell.model].resample,
            **splits,
        )
        return [module]
    data = copy.copy(task.train)
    if predictor.output == "anomaly":  # whose label 1 is the anomaly
        data = data.with_classes(by_anomaly(Names.of(data)))
    if predictor.data_format:
        data.layout = Layout()
    return dataclasses.replace(task, train=data).loaders(size, cell.seed)
