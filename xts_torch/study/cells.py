"""Make one cell: train its network, explain the test set, and store what came of it."""

import dataclasses
import shutil
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from xts_torch.batch import Layout
from xts_torch.data.recorded.dataset import RecordedTSDataset
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.evaluation.audit import audit
from xts_torch.evaluation.selection import stratified
from xts_torch.lightning.datamodule import SyntheticTSDataModule
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.seeding import private_generators
from xts_torch.results.integrity import read_cell
from xts_torch.results.results import Results
from xts_torch.results.storage import EXTREMES, FIGURE, WEIGHTS
from xts_torch.study.folder import StudyFolder
from xts_torch.study.networks import load_weights
from xts_torch.study.plan import Cell, Study
from xts_torch.study.scoring import score_cell
from xts_torch.study.tasks import RecordedTask
from xts_torch.study.training import train
from xts_torch.support.validity import collect_warnings


def run_cell(
    study: Study, cell: Cell, folder: StudyFolder, device: torch.device, progress: bool
) -> str:
    """Do what a cell still lacks, and write its folder; return a remark on how."""
    info, architecture = study.info[cell.dataset], study.models[cell.model]
    earlier, remark = folder.earlier(study, cell), ""
    if earlier and not (architecture.weights or (earlier / WEIGHTS).exists()):
        earlier, remark = None, f"; trained and scored anew, since {WEIGHTS} was gone"
    stored = read_cell(earlier) if earlier else None
    with private_generators(cell.seed, device):
        network = architecture.build(info.n_channels, info.n_outputs)
        predictor = architecture.predictor(network, info.output)
        epochs = {"epochs": 0, "best_epoch": 0}
        if architecture.weights:
            load_weights(network, architecture.weights)
        elif earlier and stored:
            load_weights(network, earlier / WEIGHTS)
            epochs, remark = {key: stored[1][key] for key in epochs}, ", on the stored weights"
        else:
            data = _training_data(study, cell, predictor)
            epochs = train(predictor, data, study.training[cell.model], device, progress)
    network.to(device)

    record = vars(cell) | study.settings(cell) | epochs
    record["position"] = [
        list(study.datasets).index(cell.dataset),
        list(study.models).index(cell.model),
    ]
    record["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    record |= {"sweep": study.sweeps[cell.dataset]} if cell.dataset in study.sweeps else {}
    test = study.split(cell, "test")
    with collect_warnings():
        scored = score_cell(study.evaluation(cell), record, stored, predictor, test, progress)
        audited = stored[1]["audit"] if stored else None
        # Format 1 did not measure the shortcut.
        if isinstance(test, SyntheticTSDataset) and "shortcut" not in (audited or ()):
            audited = dataclasses.asdict(audit(test, predictor))
    record |= scored.settings | {"audit": audited}

    with folder.replacing(cell) as draft:
        Results(scored.scores.assign(**vars(cell)), record).save(draft)
        torch.save(network.cpu().state_dict(), draft / WEIGHTS)
        for name in (FIGURE, EXTREMES):
            if picture := scored.pictures.get(name):
                (draft / name).write_bytes(picture)
            elif not scored.pictures and earlier and (earlier / name).exists():
                shutil.copy(earlier / name, draft)
    return remark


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
    data = task.train
    if predictor.data_format:
        data = RecordedTSDataset(dataclasses.replace(data.as_source(), layout=Layout()), None)
    order = np.random.RandomState(cell.seed % 2**32).permutation(len(data))
    # The training part is the one that is chosen, so that it has every class.
    n_train = len(data) - max(1, round(task.val * len(data)))
    rows = order[stratified(data["y"].numpy()[order], n_train)]
    parts = (Subset(data, part.tolist()) for part in (rows, np.setdiff1d(order, rows)))
    return [DataLoader(part, size, shuffle=k == 0) for k, part in enumerate(parts)]
