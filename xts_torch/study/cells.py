"""Make one cell: train its network, then explain and score its test set."""

import copy
import dataclasses
import io
from typing import Any

import torch

from xts_torch.core.batch import Layout
from xts_torch.core.errors import collect_warnings
from xts_torch.core.names import Names
from xts_torch.evaluation.audit import audit
from xts_torch.lightning.datamodule import SyntheticTSDataModule
from xts_torch.predict.isolation import private_generators
from xts_torch.predict.predictor import Predictor, by_anomaly
from xts_torch.study.networks import load_weights
from xts_torch.study.plan import Cell, Study
from xts_torch.study.scoring import Scored, score_cell, with_added
from xts_torch.study.store import Saved, Store, Trained
from xts_torch.study.tasks import RecordedTask
from xts_torch.study.training import train
from xts_torch.synthetic.dataset import SyntheticTSDataset


def make_cell(
    study: Study,
    cell: Cell,
    store: Store,
    earlier: Saved | None,
    device: torch.device,
    progress: bool,
) -> tuple[Scored, Trained, bool]:
    """Do what the store lacks. Return the results, their weights, and whether those were stored."""
    info, architecture, wanted = (
        study.info[cell.dataset],
        study.models[cell.model],
        study.record(cell),
    )
    trained = stored = store.find(wanted, earlier.run.weights if earlier else None)
    with private_generators(cell.seed, device):
        network = architecture.build(info)
        predictor = architecture.predictor(network, info.output)
        epochs = {"epochs": 0, "best_epoch": 0}
        if path := stored.path if stored else architecture.weights:
            load_weights(network, path)
        else:
            data = _training_data(study, cell, predictor)
            epochs = train(predictor, data, study.training[cell.model], device, progress)
    if trained is None:
        torch.save(network.cpu().state_dict(), weights := io.BytesIO())
        trained = store.add_weights(wanted, weights.getvalue(), epochs)
    network.to(device)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    facts = {"weights": trained.folder.name, "device": name, **trained.epochs}
    wanted = with_added(wanted, earlier).model_copy(update=facts)
    own = [earlier] if earlier and earlier.run.weights == wanted.weights else []
    plan, test = study.evaluation(cell), study.split(cell, study.scored)
    plan.options = dataclasses.replace(plan.options, progress=progress)
    with collect_warnings() as found:
        sources = [*own, *trained.saved()]
        made = score_cell(plan, wanted, sources, study.redone, predictor, test, study.draws)
        run = made.run
        # One list of metrics serves all data sets, so it is enough that some have decoys.
        if any("decoy_mask" in other.fields for other in study.info.values()):
            found.pop(("no_decoy", ""), None)
            run.warning_records = [w for w in run.warning_records if w.code != "no_decoy"]
        # The first release did not measure the shortcut.
        is_due = study.scored == "test" and (not run.audit or run.audit.shortcut is None)
        has_twins = isinstance(test, SyntheticTSDataset) and "twin" in info.fields
        if is_due and has_twins and plan.options.domain == "time":
            run.audit = audit(test, predictor if predictor.output != "anomaly" else None)
    scores = made.scores.assign(**vars(cell))
    return dataclasses.replace(made, scores=scores), trained, stored is not None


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
