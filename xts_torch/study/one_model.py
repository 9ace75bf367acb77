"""The model of `xts assess`: the user's own, or one of ours that is trained first."""

import sys
from argparse import Namespace
from pathlib import Path

from torch import nn

from xts_torch.core.errors import choose
from xts_torch.core.tensors import usable_device
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.predict.isolation import private_generators
from xts_torch.predict.predictor import Predictor, as_predictor
from xts_torch.study.imports import import_name
from xts_torch.study.networks import MODELS, parse_models
from xts_torch.study.plan import Training
from xts_torch.study.tasks import DatasetInfo, RecordedTask
from xts_torch.study.training import train

_BATCH_SIZE, _N_STEPS = 16, 1500  # however small the training set is


def load_or_train(
    args: Namespace, test: RecordedTSDataset, donors: RecordedTSDataset | None
) -> tuple[Predictor, RecordedTSDataset, RecordedTSDataset | None]:
    """Return the model, and the two sets padded as it needs them."""
    if {".", ":"} & set(args.model):
        found = import_name(args.model, Path())
        is_model = isinstance(found, nn.Module) or not callable(found)
        try:
            return as_predictor(found if is_model else found(), args.output), test, donors
        except TypeError as error:
            raise ValueError(
                f"--model: expected a function that returns the model ({error})"
            ) from None
    name = choose("model", args.model, MODELS)
    if donors is None:
        raise ValueError(f"--model {name} is trained on the file of --donors, so give that too")
    task, device = RecordedTask.of(donors, test), usable_device(args.device or "cpu")
    info, epochs = DatasetInfo.of(task), max(3, min(500, _N_STEPS * _BATCH_SIZE // len(donors)))
    settings = Training(max_epochs=args.epochs or epochs, learning_rate=3e-3, patience=None)
    with private_generators(args.seed, device):
        architecture = parse_models(name, Path())[name]
        model = architecture.predictor(architecture.build(info), info.output)
        loaders = task.loaders(_BATCH_SIZE, args.seed)
        train(model, loaders, settings, device, progress=sys.stderr.isatty())
    return model, task.test, task.train
