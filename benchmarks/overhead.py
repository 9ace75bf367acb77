"""What the library adds: to start-up, and to an epoch of the quickstart."""

import logging
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

from lightning.pytorch import Trainer

import xts_torch as xt
from benchmarks.timing import race
from xts_torch.study.datasets import find_file
from xts_torch.study.plan import Study


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


class Timed(xt.AttributionCallback):
    def on_train_start(self, trainer, pl_module):
        self.own, self.epochs = [], []

    def on_train_epoch_start(self, trainer, pl_module):
        self.begun = time.perf_counter()

    def on_validation_epoch_end(self, trainer, pl_module):
        begun = time.perf_counter()
        super().on_validation_epoch_end(trainer, pl_module)
        self.own.append(time.perf_counter() - begun)
        self.epochs.append(time.perf_counter() - self.begun)


def callback_share(device, **options):
    study, callback = Study.read(find_file("quickstart")), Timed(**options)
    task = study.file.datasets["pulse_or_sine"]
    data = xt.SyntheticTSDataModule(
        task, n_train=study.file.splits.train, n_val=study.file.splits.val, seed=0
    )
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = Trainer(
            accelerator=device.type,
            devices=1,
            max_epochs=7,
            num_sanity_val_steps=0,
            callbacks=[callback],
            **off,
        )
        trainer.fit(xt.TimeSeriesClassifier(xt.models.FCN(1, 2)), data)
    own, epoch = (statistics.median(times) for times in (callback.own, callback.epochs))
    return f"{own * 1e3:.0f} ms", f"the epoch with it, {epoch * 1e3:.0f} ms", f"{own / epoch:.0%}"


def rows(device):
    statements = ("import xts_torch", "from xts_torch import SyntheticTSDataset, metrics")
    commands = {f"`{code}`": ("-c", code) for code in statements}
    commands["`xts --help`"] = ("-m", "xts_torch", "--help")
    floor, *ours = race(
        *(partial(python, *c) for c in [("-c", "import torch"), *commands.values()])
    )
    for work, seconds in zip(commands, ours, strict=True):
        yield (
            work,
            f"{seconds:.2f} s",
            f"`import torch`, {floor:.2f} s",
            f"{seconds - floor:+.2f} s",
        )

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    yield (
        "callback in the quickstart: saliency, AUC-PR and RMA",
        *callback_share(device, metrics=["auc_pr_norm", "rma"]),
    )
    yield "the same with the default metrics, which add `ds_donor`", *callback_share(device)
