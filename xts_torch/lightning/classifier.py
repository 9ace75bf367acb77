"""A plain LightningModule around any network."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from xts_torch.predict.outputs import kind_for_labels
from xts_torch.predict.predictor import as_predictor, wanted_extras


class TimeSeriesClassifier(LightningModule):
    """Trains a network with AdamW, on batches `(x, y)`, `(x, y, mask)` or dicts with `length`.

    The loss is the cross-entropy, or the squared error if `y` is real. It logs `train_loss`,
    `val_loss` and `test_loss`, and for classes `train_accuracy` and so on.

    Args:
        network: From series to logits. A single logit is a two-class model.
        restart_period: If given, cosine annealing with warm restarts: the first period has this
            many epochs, and each further one twice as many.
        output: `forecast`, `per_step` or `anomaly`, for a network of that kind; see `Predictor`. A
            forecast has the squared error, and the others have the cross-entropy.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        learning_rate: float = 1e-3,
        weight_decay: float = 1e-3,
        restart_period: int | None = None,
        output: str | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="network")
        if "_instantiator" in self.hparams:  # LightningCLI gives the network's recipe, so keep it
            self.save_hyperparameters()
        self.network = network
        predictor = as_predictor(network, output)
        self._length_names = wanted_extras(predictor, {"length": None})
        self._output = predictor.output

    def forward(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        """Run the network.

        Args:
            length: Each series' own number of steps. The network gets it if it has such an
                argument.
        """
        extras = {} if length is None else dict.fromkeys(self._length_names, length)
        outputs: Tensor = self.network(x, **extras)
        return outputs

    def training_step(self, batch: Any) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Any) -> Tensor:
        return self._step(batch, "test")

    def predict_step(self, batch: Any) -> Tensor:
        return self._outputs(batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = self.hparams
        optimizer = torch.optim.AdamW(
            self.parameters(), options["learning_rate"], weight_decay=options["weight_decay"]
        )
        if options["restart_period"] is None:
            return optimizer
        annealing = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts
        return [optimizer], [annealing(optimizer, options["restart_period"], T_mult=2)]

    def _outputs(self, batch: Any) -> Tensor:
        if not isinstance(batch, Mapping):
            return self(batch[0])  # type: ignore[no-any-return]
        extras = {"length": batch["length"]} if "length" in batch else {}
        return self(batch["x"], **extras)  # type: ignore[no-any-return]

    def _step(self, batch: Any, stage: str) -> Tensor:
        y = batch["y"] if isinstance(batch, Mapping) else batch[1]
        kind = kind_for_labels(y, self._output)
        if kind.has_positions and isinstance(batch, Mapping) and "length" in batch:
            positions = torch.arange(y.shape[-1], device=y.device).expand_as(y)
            y = y.where(kind.is_defined(positions, batch["length"][:, None]), kind.unknown)
        values = kind.losses(kind.arranged(self._outputs(batch), y.shape[-1]), y, self.class_loss)
        named = {f"{stage}_{name}": value for name, value in values.items()}
        self.log_dict(named, on_step=False, on_epoch=True, batch_size=len(y), sync_dist=True)
        return values["loss"]

    def class_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the mean cross-entropy of logits `(N, classes)`. Override it for another loss."""
        return nn.functional.cross_entropy(logits, y)
