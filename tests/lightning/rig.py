"""A small training set-up that is sensitive to any disturbance."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import cnn, dataset

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, **options):
    return Trainer(
        callbacks=list(callbacks), **QUIET | {"accelerator": "cpu", "max_epochs": 2} | options
    )


def loader(n=12, **options):
    """Batches of plain (x, y)."""
    return DataLoader(TensorDataset(*dataset(n)[:][:2]), 4, **options)


class Headless(LightningModule):
    """Has dropout, a live and a frozen BatchNorm, and no `forward`. Notes what it trains on."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.BatchNorm1d(1).eval(), cnn())
        self.seen = []

    def training_step(self, batch):
        self.seen += batch[0].flatten(1).tolist()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.net(batch[0])

    def test_step(self, batch):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Module(Headless):
    def forward(self, x):
        return self.net(x)
