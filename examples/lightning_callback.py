"""Watch the quality of explanations, epoch by epoch, in a Lightning run."""

import warnings

import torch
from lightning.pytorch import Trainer

from xts_torch import AttributionCallback, SyntheticTSDataModule, TimeSeriesClassifier, load_preset
from xts_torch.models import FCN

# Batches are made faster than workers could pass them on; the other is between Lightning and torch.
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")

torch.manual_seed(0)
task = load_preset("amplitude_sine").clone(normalization="background")
callback = AttributionCallback(methods=["saliency", "random"], metrics=["auc_pr_norm", "rma"])
trainer = Trainer(
    max_epochs=4,
    devices=1,
    callbacks=[callback],
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
)
data = SyntheticTSDataModule(task, n_train=640, seed=0, resample=True)
trainer.fit(TimeSeriesClassifier(FCN(1, 2), learning_rate=3e-3), data)

print(callback.history.pivot_table("value", "epoch", ["metric", "method"]).round(3))
