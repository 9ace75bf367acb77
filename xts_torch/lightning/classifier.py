"""A plain LightningModule around any network."""

from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn


class TimeSeriesClassifier(LightningModule):
    """Trains a network with cross-entropy and AdamW, on batches `(x, y)` or `(x, y, mask)`.

    It logs `train_loss`, `val_loss` and `test_loss`, and `train_accuracy` and so on.

    Args:
        network: From series to logits. A single logit is a two-class model.
        restart_period: If given, cosine annealing with warm restarts: the first period has this
            many epochs, and each further one twice as many.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        learning_rate: float = 1e-3,
        weight_decay: float = 1e-3,
        restart_period: int | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="network")
        if "_instantiator" in self.hparams:  # LightningCLI gives the network's recipe, so keep it
            self.save_hyperparameters()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x)
        return logits

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self._step(batch, "test")

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.forward(batch[0])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = self.hparams
        optimizer = torch.optim.AdamW(
            self.parameters(), options["learning_rate"], weight_decay=options["weight_decay"]
        )
        if options["restart_period"] is None:
            return optimizer
        annealing = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts
        return [optimizer], [annealing(optimizer, options["restart_period"], T_mult=2)]

    def _step(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        x, y = batch[0], batch[1]
        logits = self(x).reshape(len(x), -1)
        if logits.shape[1] == 1:
            logits = nn.functional.pad(logits, (1, 0))  # softmax(0, z) is the sigmoid of z
        loss = nn.functional.cross_entropy(logits, y)
        accuracy = (logits.argmax(1) == y).float().mean()
        values = {f"{stage}_loss": loss, f"{stage}_accuracy": accuracy}
        self.log_dict(values, on_step=False, on_epoch=True, batch_size=len(x), sync_dist=True)
        return loss
