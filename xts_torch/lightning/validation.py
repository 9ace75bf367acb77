"""The samples that `validation_step` sees, and the same ones in every epoch."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from xts_torch.core.batch import MASKS, TWINS, Batch
from xts_torch.core.streams import digest
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import KeptSamples, is_ours, read, read_collated
from xts_torch.evaluation.loop import Processes
from xts_torch.predict.donors import LARGEST_POOL
from xts_torch.predict.isolation import isolated
from xts_torch.predict.options import Options
from xts_torch.predict.randomness import private_generators
from xts_torch.synthetic.dataset import SyntheticTSDataset

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MOST_SEEN = 100_000  # samples to choose from


class ValidationSamples:
    """Finds a callback's samples: in what it was `given`, or else in the Trainer's loader.

    If nothing stands between a dataset and `validation_step`, the dataset itself is read.
    Otherwise the batches of the first run are kept.
    """

    def __init__(self, given: Any, options: Options) -> None:
        self._given, self._options = _pinned(given), options
        self.begin("fit")

    def begin(self, stage: str) -> None:
        """Forget the samples of an earlier run."""
        self._stage, self._n_seen = stage, 0
        self._seen: list[Batch] = []
        self._kept: KeptSamples | None = None

    def find(self, trainer: Trainer) -> Any:
        """Return the dataset or the loader to explain."""
        if self._given is not None:
            return self._given
        loader = trainer.test_dataloaders if self._stage == "test" else trainer.val_dataloaders
        datamodule = getattr(trainer, "datamodule", None)
        if loader is None and datamodule and _overrides(datamodule, "val_dataloader"):
            loader = datamodule.val_dataloader()
        while isinstance(loader, Mapping | Sequence) and loader:
            loader = next(iter(loader.values() if isinstance(loader, Mapping) else loader))
        if loader is None:
            raise ValueError(
                "there is no validation set to explain; pass AttributionCallback a dataset"
            )
        return loader

    def see(self, trainer: Trainer, collated: Any) -> None:
        """Note a batch that `validation_step` is about to get."""
        is_wanted = self._given is None and self._kept is None and self._n_seen < _MOST_SEEN
        if is_wanted and (_has_hooks(trainer) or not _is_plain(self.find(trainer))):
            self._keep(collated)

    def dataset(self, trainer: Trainer, module: LightningModule, processes: Processes) -> Any:
        """Return the samples, as something that `compare` reads."""
        found = self.find(trainer)
        is_dataset = self._given is not None and not isinstance(found, DataLoader)
        if not _has_hooks(trainer) and (is_dataset or _is_plain(found)):
            # Epoch 0 is the one that a resampled set and a resumed run have in common.
            return found if is_dataset else _pinned(found.dataset, 0)
        if self._kept is None:
            loader = DataLoader(found, 64) if is_dataset else found
            if not self._seen:  # no validation loop has shown us these
                with suppress(Exception) if is_dataset else ExitStack():
                    self._pass_hooks(loader, trainer, module)
                if not self._seen:  # the hooks were written for other batches than this dataset's
                    return found
            shards = processes.gather(lambda: self._chosen(self._seen), module.device)
            seen = [one for one in _interleaved(shards) if int(one.ids) < _n_unpadded(loader)]
            samples = sorted(self._chosen(seen), key=lambda one: int(one.ids))
            self._kept, self._seen = KeptSamples(_with_truth(samples, loader)), []
        return self._kept

    def _keep(self, collated: Any) -> None:
        batch = read_collated(collated, self._n_seen, self._options.data_format).to(HOST)
        self._seen += [batch[row[None]] for row in torch.arange(len(batch), device=HOST)]
        self._n_seen += len(batch)
        if len(self._seen) > 2 * self._room:
            self._seen = self._chosen(self._seen)

    @property
    def _room(self) -> int:
        return max(self._options.n_samples or _MOST_SEEN, LARGEST_POOL)

    def _chosen(self, samples: list[Batch]) -> list[Batch]:
        """Return enough samples to explain and to serve as donors, with one of every class."""
        if self._options.select != "first":
            samples = sorted(samples, key=lambda one: digest(self._options.seed, int(one.ids)))
        labels = [one.y for one in samples]
        has_class = [y is not None and y.numel() == 1 and not y.is_floating_point() for y in labels]
        firsts = {
            int(y): k for k, y in reversed([*enumerate(labels)]) if y is not None and has_class[k]
        }
        places = {*range(min(self._room, len(samples))), *[*firsts.values()][: self._room // 2]}
        return [samples[k] for k in sorted(places)]

    def _pass_hooks(self, loader: Any, trainer: Trainer, module: LightningModule) -> None:
        """Send a loader's batches through the hooks, as validation would. That leaves no trace."""
        with ExitStack() as stack:
            stack.enter_context(private_generators(self._options.seed, module.device))
            stack.enter_context(isolated(None)).adopt(module)
            if trainer.training:  # the hooks may ask, as for an augmentation
                stack.callback(setattr, trainer, "training", True)
                trainer.validating = True
            for batch in loader:
                batch = trainer.precision_plugin.convert_input(batch)
                batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
                self._keep(trainer.strategy.batch_to_device(batch, dataloader_idx=0))
                if self._n_seen >= _MOST_SEEN:
                    break


def _pinned(dataset: Any, epoch: int | None = None) -> Any:
    """Return a dataset that keeps its samples when the original moves on with `set_epoch`."""
    if isinstance(dataset, SyntheticTSDataset):
        dataset = dataset.to(dataset.device)
        dataset.set_epoch(dataset.epoch if epoch is None else epoch)
    return dataset


def _overrides(owner: object, hook: str) -> bool:
    return getattr(getattr(owner, hook), "__qualname__", "") != f"DataHooks.{hook}"


def _has_hooks(trainer: Trainer) -> bool:
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return any(_overrides(owner, hook) for owner in owners if owner for hook in _HOOKS)


def _whole_sampler(loader: Any) -> Any:
    """Return a loader's sampler if that gives every row of its dataset; otherwise None."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or isinstance(loader.dataset, IterableDataset):
        return None
    sampler: Any = batches.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    if shuffles or type(sampler) is SequentialSampler:
        return sampler if len(sampler) == len(loader.dataset) else None
    return sampler if type(sampler) is DistributedSampler else None


def _n_unpadded(loader: Any) -> float:
    """Count a loader's samples, without those that its sampler repeats to even out the ranks."""
    sampler: Any = getattr(loader, "sampler", None)
    is_padded = isinstance(sampler, DistributedSampler)
    return len(sampler.dataset) if is_padded else math.inf


def _is_plain(loader: Any) -> bool:
    return _whole_sampler(loader) is not None and loader.collate_fn is default_collate


def _interleaved(shards: list[list[Batch]]) -> list[Batch]:
    """Number the ranks' samples in turn. One that several ranks have seen counts once."""
    owners: dict[bytes, int] = {}
    shards = [
        [one for one in shard if owners.setdefault(one.x.numpy().tobytes(), rank) == rank]
        for rank, shard in enumerate(shards)
    ]
    shards = [shard for shard in shards if shard]
    return [
        dataclasses.replace(one, ids=one.ids * len(shards) + rank)
        for rank, shard in enumerate(shards)
        for one in shard
    ]


def _with_truth(samples: list[Batch], loader: Any) -> Iterator[Batch]:
    """Add what one of our datasets knows of samples that came in its order.

    Its masks fit while a sample keeps its shape and label, and its twins while it keeps its values.
    """
    sampler = _whole_sampler(loader)
    shuffles = type(sampler) is RandomSampler or getattr(sampler, "shuffle", False)
    if sampler is None or shuffles or not is_ours(loader.dataset):
        yield from samples
        return
    rows = [int(one.ids) % len(loader.dataset) for one in samples]
    own = read(loader.dataset, rows, wanted=("y", *MASKS, *TWINS)).to(HOST)
    fits = {one.x.shape[1:] for one in samples} == {own.x.shape[1:]}
    seen = Batch.join(samples) if fits else own
    fits &= own.y is None or (seen.y is not None and torch.equal(seen.y.double(), own.y.double()))
    has_values = fits and torch.allclose(seen.x, own.x.to(seen.x), rtol=1e-2)
    names = [*(MASKS if fits else ()), *(TWINS if has_values else ())]
    for k, one in enumerate(samples):
        truth = {
            name: getattr(own[k : k + 1], name) for name in names if getattr(one, name) is None
        }
        yield dataclasses.replace(one, **truth, names=own.names)
