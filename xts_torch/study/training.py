"""Train a network, and keep the weights of its best epoch."""

import copy
import logging
import math
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torchmetrics.functional.classification import multiclass_f1_score
from tqdm.auto import tqdm

from xts_torch.core.errors import choose
from xts_torch.core.schema import Count, NonNegative, Positive, Schema, any_case, is_import_path
from xts_torch.core.tensors import usable_device
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.lightning.modules import TimeSeriesClassifier
from xts_torch.predict.predictor import Predictor, as_predictor
from xts_torch.predict.randomness import private_generators
from xts_torch.study.datasets import DatasetInfo, RecordedTask
from xts_torch.study.networks import MODELS, parse_models
from xts_torch.study.own_code import import_name

_Loss = Literal["cross_entropy", "poly1"]
_Monitor = Literal["loss", "macro_f1"]
_BATCH_SIZE, _N_STEPS = 16, 1500  # however small the training set is
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class Training(Schema):
    """How each model is trained."""

    max_epochs: Count = 100
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: NonNegative = 1e-3
    restart_period: Count | None = None
    patience: Count | None = 10
    min_delta: NonNegative = 0.0
    resample: bool = False
    loss: Annotated[_Loss, any_case("loss", _Loss)] = "cross_entropy"
    monitor: Annotated[_Monitor, any_case("monitor", _Monitor)] = "loss"

    def to_config(self) -> dict[str, Any]:
        """Write the keys of format 1, and later ones only where they are used."""
        later = {name: type(self).model_fields[name].default for name in ("loss", "monitor")}
        return {name: value for name, value in self if (name, value) not in later.items()}


class _StudyClassifier(TimeSeriesClassifier):
    """Adds what published protocols ask for: the Poly-1 loss, and validation by macro-F1."""

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(
            network,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            restart_period=settings.restart_period,
        )
        self.settings = settings
        self._answers: list[torch.Tensor] = []

    def class_loss(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if not self.training:
            self._answers.append(torch.stack([y, logits.argmax(1)]).cpu())
        loss = super().class_loss(logits, y)
        if self.settings.loss == "poly1":
            return loss + 1 - logits.softmax(1).gather(1, y[:, None]).mean()
        return loss

    def on_validation_epoch_end(self) -> None:
        error = float(self.trainer.callback_metrics["val_loss"])
        if self.settings.monitor == "macro_f1" and self._answers and math.isfinite(error):
            true, said = torch.cat(self._answers, 1)
            n_classes = 1 + max(1, int(true.max()), int(said.max()))
            error = 1 - float(multiclass_f1_score(said, true, n_classes, average="macro"))
        self.log("val_error", error)
        self._answers.clear()


class _BestEpoch(Callback):
    """Keeps the first weights with the lowest validation error, and moves the progress bar."""

    def __init__(self, network: nn.Module, bar: "tqdm[Any]") -> None:
        self.network = network
        self.bar = bar
        self.error = math.inf
        self.epoch = 0
        self.weights: dict[str, Any] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        error = float(trainer.callback_metrics["val_error"])
        if error < self.error:
            self.error = error
            self.epoch = trainer.current_epoch + 1
            self.weights = copy.deepcopy(self.network.state_dict())
        trainer.should_stop |= error == 0  # no later epoch can be better
        self.bar.set_postfix(val_error=f"{error:.3f}", refresh=False)
        self.bar.update()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's advice: a study's user does not hold the Trainer, so cannot act on it."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        for name in _LOGGERS:
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def train(
    network: nn.Module, data: list[Any], settings: Training, device: torch.device, progress: bool
) -> dict[str, int]:
    """Leave `network` on `device` with its best weights; return `epochs` and `best_epoch`."""
    module = _StudyClassifier(network, settings)
    bar = tqdm(
        total=settings.max_epochs, desc="training", unit="epoch", leave=False, disable=not progress
    )
    best = _BestEpoch(network, bar)
    patience = settings.patience or settings.max_epochs
    with _quiet(), bar:
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            strategy=SingleDeviceStrategy(device),
            max_epochs=settings.max_epochs,
            callbacks=[best, EarlyStopping("val_error", settings.min_delta, patience)],
            plugins=[LightningEnvironment()],  # under torchrun too, each cell trains alone
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        try:
            trainer.fit(module, *data)
        except SystemExit:  # Lightning's answer to Ctrl-C and SIGTERM, the latter with status 0
            raise KeyboardInterrupt from None
    if best.weights is None:
        raise ValueError("the validation loss was never finite; try a lower learning_rate")
    network.load_state_dict(best.weights)
    network.to(device)
    return {"epochs": trainer.current_epoch, "best_epoch": best.epoch}


def load_or_train(
    args: Namespace, test: RecordedTSDataset, donors: RecordedTSDataset | None
) -> tuple[Predictor, RecordedTSDataset, RecordedTSDataset | None]:
    """Return the model, and the two sets padded as it needs them."""
    if is_import_path(args.model):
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
    task = RecordedTask.of(donors, test)
    device = usable_device(args.device or "cpu")
    info = DatasetInfo.of(task)
    epochs = max(3, min(500, _N_STEPS * _BATCH_SIZE // len(donors)))
    settings = Training(max_epochs=args.epochs or epochs, learning_rate=3e-3, patience=None)
    with private_generators(args.seed, device):
        architecture = parse_models(name, Path())[name]
        model = architecture.predictor(architecture.build(info), info.output)
        loaders = task.loaders(_BATCH_SIZE, args.seed)
        train(model, loaders, settings, device, progress=sys.stderr.isatty())
    return model, task.test, task.train
