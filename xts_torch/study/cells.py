"""Make one cell: train its network, then explain and score its test set. Nothing is written."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from xts_torch.batch import Layout
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.evaluation.audit import audit
from xts_torch.lightning.datamodule import SyntheticTSDataModule
from xts_torch.predict.labels import by_anomaly
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.seeding import private_generators
from xts_torch.results.integrity import Stored
from xts_torch.results.record import Run
from xts_torch.results.storage import WEIGHTS
from xts_torch.study.networks import load_weights
from xts_torch.study.plan import Cell, Study
from xts_torch.study.scoring import Pictures, score_cell
from xts_torch.study.tasks import RecordedTask
from xts_torch.study.training import train
from xts_torch.support.names import Names
from xts_torch.support.validity import collect_warnings


@dataclass(frozen=True)
class Earlier:
    """What an earlier run of a cell left, and the folder that holds it."""

    folder: Path
    stored: Stored


@dataclass(frozen=True)
class FinishedCell:
    """A cell's scores, record, trained network and pictures. `remark` says how it was made."""

    scores: pd.DataFrame
    run: Run
    network: nn.Module
    pictures: Pictures
    remark: str


def make_cell(
    study: Study,
    cell: Cell,
    device: torch.device,
    progress: bool,
    earlier: Earlier | None = None,
    draw: bool = False,
    trained: FinishedCell | None = None,
) -> FinishedCell:
    """Train and score a cell, or do only what `earlier` lacks. If asked, `draw` its pictures.

    `trained` is the same cell of the study's tuning, whose network then serves again.
    """
    info, architecture, remark = study.info[cell.dataset], study.models[cell.model], ""
    if earlier and not (architecture.weights or (earlier.folder / WEIGHTS).exists()):
        earlier, remark = None, f"; trained and scored anew, since {WEIGHTS} was gone"
    stored = _still_valid(study, earlier.stored) if earlier else None
    with private_generators(cell.seed, device):
        network = architecture.build(info)
        predictor = architecture.predictor(network, info.output)
        epochs = {"epochs": 0, "best_epoch": 0}
        if architecture.weights:
            load_weights(network, architecture.weights)
        elif trained:
            network.load_state_dict(trained.network.state_dict())
            epochs = trained.run.model_dump(include=set(epochs))
        elif earlier:
            load_weights(network, earlier.folder / WEIGHTS)
            epochs = earlier.stored[1].model_dump(include=set(epochs))
            remark = ", on the stored weights"
        else:
            data = _training_data(study, cell, predictor)
            epochs = train(predictor, data, study.training[cell.model], device, progress)
    network.to(device)

    record: dict[str, Any] = vars(cell) | study.settings(cell) | epochs
    record |= {"v1_defaults": True} if study.v1_defaults else {}
    record["position"] = [
        list(study.datasets).index(cell.dataset),
        list(study.models).index(cell.model),
    ]
    record["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    record |= {"sweep": study.sweeps[cell.dataset]} if cell.dataset in study.sweeps else {}
    # A score of unknown code, from before hashes were stored, stays one of unknown code.
    old = stored[1] if stored else Run()
    record["sources"] = {
        kind: {
            k: v
            for k, v in hashes.items()
            if k not in getattr(old, kind) or k in old.sources.get(kind, ())
        }
        for kind, hashes in study.sources.items()
    }
    plan, test = study.evaluation(cell), study.split(cell, study.scored)
    with collect_warnings() as found:
        scores, gained, pictures = score_cell(
            plan, Run(**record), stored, predictor, test, progress, draw
        )
        # One list of metrics serves all data sets, so it is enough that some have decoys.
        if any("decoy_mask" in other.fields for other in study.info.values()):
            found.pop(("no_decoy", ""), None)
            gained["warning_records"] = [
                w for w in gained["warning_records"] if w.code != "no_decoy"
            ]
        audited = old.audit
        # The first release did not measure the shortcut.
        is_due = study.scored == "test" and (not audited or audited.shortcut is None)
        if (
            isinstance(test, SyntheticTSDataset)
            and is_due
            and "twin" in info.fields
            and plan.options.domain == "time"
        ):
            audited = audit(test, predictor if predictor.output != "anomaly" else None)
    run = Run(**record | gained, audit=audited)
    return FinishedCell(scores.assign(**vars(cell)), run, network.cpu(), pictures, remark)


def _still_valid(study: Study, stored: Stored) -> Stored:
    """Strike the outdated methods and metrics from a record, so that they are scored again."""
    scores, run = stored
    outdated = study.outdated(run)
    valid = {
        kind: {
            label: options for label, options in getattr(run, kind).items() if label not in outdated
        }
        for kind in ("methods", "metrics")
    }
    return scores, run.model_copy(update=valid)


def _training_data(study: Study, cell: Cell, predictor: Predictor) -> list[Any]:
    """Return what `Trainer.fit` takes after the module."""
    task, size = study.datasets[cell.dataset], study.training[cell.model].batch_size
    if not isinstance(task, RecordedTask):
        splits = {f"n_{name}": n for name, n in study.splits}
        # A Predictor that knows its model's layout takes (N, C, T).
        source: Any = task.changed(data_format="channels_first") if predictor.data_format else task
        module = SyntheticTSDataModule(
            source,
            batch_size=size,
            seed=study.split(cell, "train").seed,
            return_mask=False,
            resample=study.training[cell.model].resample,
            **splits,
        )
        return [module]
    data = copy.copy(task.train)
    if predictor.output == "anomaly":  # whose label 1 is the anomaly
        data = data.with_classes(by_anomaly(Names.of(data)))
    if predictor.data_format:
        data.layout = Layout()
    return dataclasses.replace(task, train=data).loaders(size, cell.seed)
