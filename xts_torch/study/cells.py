"""Make one cell: train its network, explain the test set, and store what came of it."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from xts_torch.data.dataset import SyntheticTSDataset
from xts_torch.data.reading import Reader
from xts_torch.data.recorded import channels_first
from xts_torch.evaluation.leaks import audit
from xts_torch.evaluation.loop import evaluate
from xts_torch.evaluation.ranks import Ranks
from xts_torch.evaluation.results import Results
from xts_torch.evaluation.selection import stratified
from xts_torch.evaluation.storage import WEIGHTS
from xts_torch.lightning.datamodule import SyntheticTSDataModule
from xts_torch.plots.canvas import render
from xts_torch.predict.generators import private_generators
from xts_torch.predict.predictor import Predictor
from xts_torch.study.folder import FIGURE, StudyFolder
from xts_torch.study.networks import load_weights
from xts_torch.study.plan import Cell, Study
from xts_torch.study.tasks import Archive
from xts_torch.study.training import train
from xts_torch.support.doubts import gathering_doubts
from xts_torch.support.files import atomic

_KEPT = (
    "batch_size",
    "incremental",
    "n_classes",
    "references",
    "warnings",
)  # of an evaluation's settings


def run_cell(
    study: Study, cell: Cell, folder: StudyFolder, device: torch.device, progress: bool
) -> None:
    """Do all of a cell's work, and write its folder."""
    facts, architecture = study.facts[cell.dataset], study.models[cell.model]
    with private_generators(cell.seed, device):
        network = architecture.build(facts.n_channels, facts.n_outputs)
        predictor = architecture.predictor(network, facts.regression)
        if architecture.weights:
            load_weights(network, architecture.weights)
            epochs = {"epochs": 0, "best_epoch": 0}
        else:
            epochs = train(
                predictor,
                _training_data(study, cell, predictor),
                study.training[cell.model],
                device,
                progress,
            )
    network.to(device)

    test = study.split(cell, "test")
    with gathering_doubts():
        reader = Reader(test, None, facts.regression)
        results, examples = evaluate(
            study.evaluation(cell), predictor, reader, Ranks(), progress=progress
        )
        audited = audit(test, predictor) if isinstance(test, SyntheticTSDataset) else None

    record = vars(cell) | study.settings(cell) | epochs
    record["position"] = [
        list(study.datasets).index(cell.dataset),
        list(study.models).index(cell.model),
    ]
    record["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    record |= {name: results.settings[name] for name in _KEPT}
    record["audit"] = audited and dataclasses.asdict(audited)
    picture = render(examples.plot(), "png")
    with folder.exclusive(), atomic(folder.cell_path(cell)) as draft:
        Results(results.scores.assign(**vars(cell)), record).save(draft)
        torch.save(network.cpu().state_dict(), draft / WEIGHTS)
        (draft / FIGURE).write_bytes(picture)


def _training_data(study: Study, cell: Cell, predictor: Predictor) -> list[Any]:
    """Return what `Trainer.fit` takes after the module."""
    task, size = study.datasets[cell.dataset], study.training[cell.model].batch_size
    if not isinstance(task, Archive):
        splits = {f"n_{name}": n for name, n in study.splits}
        module = SyntheticTSDataModule(
            # A Predictor that knows its model's layout takes (N, C, T).
            task.clone(data_format=predictor.data_format and "channels_first"),
            batch_size=size,
            seed=study.split(cell, "train").seed,
            return_mask=False,
            resample=study.training[cell.model].resample,
            **splits,
        )
        return [module]
    data = channels_first(task.train) if predictor.data_format else task.train
    order = np.random.RandomState(cell.seed % 2**32).permutation(len(data))
    # The training part is the one that is chosen, so that it has every class.
    n_train = len(data) - max(1, round(task.val * len(data)))
    rows = order[stratified(data["y"].numpy()[order], n_train, not data.classes)]
    parts = (Subset(data, part.tolist()) for part in (rows, np.setdiff1d(order, rows)))
    return [DataLoader(part, size, shuffle=k == 0) for k, part in enumerate(parts)]
