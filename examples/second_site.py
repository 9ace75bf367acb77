"""Train with both callbacks, fail at a second site, name the cause, and mend it.

A faulty motor knocks. The second site's sensor has an offset, so healthy motors look faulty there.
"""

import warnings

import torch
from lightning.pytorch import Trainer
from torch.utils.data import ConcatDataset, DataLoader

from xts_torch import (
    AttributionCallback,
    RecordedTSDataset,
    RelianceCallback,
    Shuffled,
    TimeSeriesClassifier,
    diagnose,
)
from xts_torch.models import FCN

# Batches are made faster than workers could pass them on; the other is between Lightning and torch.
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")

N_STEPS = 96
CLASSES = ["healthy", "faulty"]


def motors(n, offset=0.0):
    """Return `n` recordings, with a mask on each knock."""
    y = torch.arange(n) % 2
    distance = torch.arange(N_STEPS) - torch.randint(8, N_STEPS - 8, (n, 1))
    knock = 3 * torch.exp(-(distance**2) / 18) * y[:, None]
    x = torch.randn(n, N_STEPS) + knock + offset
    labels = [CLASSES[k] for k in y]
    return RecordedTSDataset(
        x, labels, mask=knock > 0.3, classes=CLASSES, channel_names=["vibration"]
    )


def trained_on(data, validation, *callbacks):
    model = TimeSeriesClassifier(FCN(n_channels=1, n_classes=2), learning_rate=3e-3)
    trainer = Trainer(
        max_epochs=6,
        devices=1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(data, 32, shuffle=True), DataLoader(validation, 128))
    return model.cpu().eval()


def accuracy(model, data):
    return (model(data["x"]).argmax(1) == data["y"]).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    train = motors(960)
    validation = motors(128)
    new = motors(200, offset=1.5)

    maps = AttributionCallback(metrics=["auc_pr_norm"])
    reliance = RelianceCallback()
    model = trained_on(train, validation, maps, reliance)
    watched = reliance.history.pivot_table("share", "epoch", "part")
    watched["AUC-PR of saliency"] = maps.history.groupby("epoch")["value"].mean()
    print(watched.round(2))
    print(f"\nAccuracy is {accuracy(model, validation):.2f} at the first site.")
    print(f"At the second site it is {accuracy(model, new):.2f}.\n")

    diagnosis = diagnose(model, new, compared_with=train)
    print(diagnosis)

    # The new series only lend that part, so their labels are never used.
    cause = diagnosis.findings[0].region
    mended = trained_on(Shuffled(train, cause, donors=ConcatDataset([train, new])), validation)
    print(f"\nAfter training with both sites, accuracy there is now {accuracy(mended, new):.2f}.")
