"""A plain LightningModule around any network, and the loaders of a synthetic task."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from xts_torch.core.schema import Count, Index, parse
from xts_torch.core.streams import digest
from xts_torch.predict.outputs import kind_for_labels
from xts_torch.predict.predictor import as_predictor, wanted_extras
from xts_torch.synthetic.builder import TimeSeriesBuilder
from xts_torch.synthetic.dataset import SyntheticTSDataset

_Request = tuple[int, list[int]]  # an epoch of the data, and rows in it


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


class SyntheticTSDataModule(LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """Serves three independent splits of a task, to a Trainer from either of Lightning's packages.

    What a training step sees depends only on the seed and on the number of batches before it, so a
    resumed run goes on with the data that an unbroken one would see.

    Args:
        source: A builder, or the name of a preset.
        n_train: Samples per epoch, over all ranks; by default the builder's `n_samples`.
        batch_size: Samples in a batch, on each rank.
        seed: By default the builder's, or else drawn. Checkpoints keep it.
        num_workers: Worker processes for each loader. With samples made on a GPU, keep it at 0.
        return_mask: If False, batches are `(x, y)`.
        resample: Give new training samples in each epoch. None repeats across epochs or ranks.
        on_device: Make the samples on the trainer's device, not on the CPU.

    Attributes:
        datasets: The `train`, `val` and `test` sets.
    """

    def __init__(
        self,
        source: TimeSeriesBuilder | str,
        *,
        n_train: int | None = None,
        n_val: int = 300,
        n_test: int = 300,
        batch_size: int = 64,
        seed: int | None = None,
        num_workers: int = 0,
        return_mask: bool = True,
        resample: bool = False,
        on_device: bool = False,
    ) -> None:
        super().__init__()
        train = SyntheticTSDataset(source, n_train, seed=seed, return_mask=return_mask)
        self.datasets = train.splits(train=len(train), val=n_val, test=n_test)
        self.batch_size: int = parse(Count, batch_size, "batch_size")
        self.num_workers: int = parse(Index, num_workers, "num_workers")
        self.resample = resample
        self.on_device = on_device

    def setup(self, stage: str) -> None:
        if self.trainer is not None:  # without a given seed, each rank has drawn its own
            self.load_state_dict(self.trainer.strategy.broadcast(self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.datasets["train"].seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for dataset in self.datasets.values():
            dataset.seed = state_dict["seed"]

    def train_dataloader(self) -> DataLoader[Any]:
        requests = _Requests(self)
        batches = _Batches(self._placed("train"))
        return DataLoader(batches, batch_size=None, sampler=requests, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._placed("val"), self.batch_size, num_workers=self.num_workers)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._placed("test"), self.batch_size, num_workers=self.num_workers)

    def _placed(self, split: str) -> SyntheticTSDataset:
        if self.on_device and self.trainer is not None:
            return self.datasets[split].to(self.trainer.strategy.root_device)
        return self.datasets[split]


class _Batches(Dataset[Any]):
    """Answers requests. They carry the epoch, so prefetching cannot race with a change of it."""

    def __init__(self, dataset: SyntheticTSDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, request: _Request) -> Any:
        epoch, rows = request
        return self.dataset.samples(rows, epoch)


class _Requests(DistributedSampler[_Request]):
    """This rank's training batches. Being a `DistributedSampler`, Lightning leaves it in place."""

    def __init__(self, module: SyntheticTSDataModule) -> None:
        self.module = module
        self.train = module.datasets["train"]
        trainer = module.trainer
        count, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        # Padding would repeat samples, so what does not divide among the ranks is left out.
        super().__init__(self.train, count, rank, drop_last=True)

    def __len__(self) -> int:
        return math.ceil(self.num_samples / self.module.batch_size)

    def __iter__(self) -> Iterator[_Request]:
        # On a resume Lightning starts iterating before it calls set_epoch; its count is right.
        trainer = self.module.trainer
        fitting = trainer is not None and trainer.state.fn == "fit" and not trainer.state.finished
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress if trainer and fitting else None
        done = progress.total.processed if progress else self.epoch * len(self)
        order = None
        for number in range(done, done + len(self)):
            epoch, slot = divmod(number, len(self))
            size = self.module.batch_size * self.num_replicas
            rows = range(
                self.rank + slot * size, min((slot + 1) * size, self.total_size), self.num_replicas
            )
            if self.module.resample:  # new samples come in a random order already
                yield epoch, list(rows)
            else:
                order = self._shuffled(epoch) if order is None or slot == 0 else order
                yield 0, order[list(rows)].tolist()

    def _shuffled(self, epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(digest(self.train.seed, epoch) % 2**32)
        return torch.randperm(len(self.train), generator=generator, device="cpu")
