"""The samples that `validation_step` sees, and the same ones in every epoch."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from xts_torch.batch import Batch
from xts_torch.data.adapter import as_batch, as_source, fetch, named_columns
from xts_torch.data.loaders import LoaderSource, StreamSource, has_rows, sampled_rows
from xts_torch.data.source import Source
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.evaluation.processes import Processes
from xts_torch.predict.isolation import isolated
from xts_torch.predict.outputs import OutputKind
from xts_torch.predict.seeding import private_generators
from xts_torch.support.validity import warn

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MAX_HELD = 100_000  # samples of a stream to choose from
_HOST = torch.device("cpu")


class ValidationSamples:
    """Finds a callback's samples: in what it was `given`, or else in the Trainer's loader."""

    def __init__(self, given: Any, plan: EvaluationPlan) -> None:
        self._given, self._plan = _pinned(given), plan
        self.begin("fit")

    def begin(self, stage: str) -> None:
        """Forget the samples of an earlier run."""
        self._stage = stage
        self._rows: dict[int, Sequence[int]] = {}  # by the dataset's size
        self._held: list[Any] = []
        self._room = 0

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
        if loader is None or not (
            has_rows(loader) or trainer.evaluating or trainer.enable_validation
        ):
            raise ValueError(
                "there is no validation set to explain; pass AttributionCallback a dataset"
            )
        return loader

    def see(self, trainer: Trainer, batch: Any, index: int) -> None:
        """Keep the first run's batches of a stream, which cannot be asked for them again."""
        if index == 0:
            streams = self._given is None and not self._held and not has_rows(self.find(trainer))
            first = self._plan.select in (None, "first")
            self._room = streams * ((first and self._plan.n_samples) or _MAX_HELD)
        if self._room > 0:
            self._held.append(tree_map_only(Tensor, lambda t: t.to(_HOST, copy=True), batch))
            sizes = (len(t) for t in tree_leaves(batch) if isinstance(t, Tensor) and t.ndim)
            self._room -= next(sizes, self._room)

    @contextmanager
    def source(
        self,
        trainer: Trainer,
        module: LightningModule,
        processes: Processes,
        data_format: str | None,
        kind: OutputKind,
    ) -> Iterator[tuple[Source, Sequence[int] | None]]:
        """Yield the samples, and the rows that a sampler picks. What the hooks do is undone."""
        owners = (module, getattr(trainer, "datamodule", None))
        hooked = any(_overrides(owner, hook) for owner in owners if owner for hook in _HOOKS)
        with ExitStack() as stack:
            stack.enter_context(private_generators(self._plan.seed, module.device))
            if hooked:  # they may ask whether this is training, as for an augmentation
                stack.enter_context(isolated(None)).adopt(module)
                if trainer.training:
                    stack.callback(setattr, trainer, "training", True)
                    trainer.validating = True

            def transfer(batch: Any) -> Any:
                batch = trainer.precision_plugin.convert_input(batch)
                batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
                return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

            found = self.find(trainer)
            if has_rows(found):
                dataset = _pinned(found.dataset, 0)  # which a resampled set and a resumed run keep
                rows = self._sampled_rows(found, processes, module.device)
                source = as_source(dataset, data_format)
                if hooked or found.collate_fn is not default_collate:
                    source = _collated(found, dataset, source, rows, transfer, kind)
                yield source, rows
            elif self._given is None:
                shards = processes.gather(lambda: self._held, module.device)
                yield _from_stream(shards, data_format, kind), None
            else:
                source = as_source(found, data_format)
                if hooked:
                    _warn_skipped_hooks(found, transfer)
                yield source, None

    def _sampled_rows(
        self, loader: Any, processes: Processes, device: torch.device
    ) -> Sequence[int]:
        """Draw the sampler once, so that the samples stay the same."""
        if (n := len(loader.dataset)) not in self._rows:
            shards: list[Any] = processes.gather(lambda: sampled_rows(loader), device)
            self._rows[n] = range(n) if None in shards else sorted(set().union(*shards))
        return self._rows[n]


def _pinned(dataset: Any, epoch: int | None = None) -> Any:
    """Return a dataset that keeps its samples when the original moves on with `set_epoch`."""
    if isinstance(dataset, SyntheticTSDataset):
        dataset = dataset.to(dataset.device)
        dataset.set_epoch(dataset.epoch if epoch is None else epoch)
    return dataset


def _collated(
    loader: Any, dataset: Any, plain: Source, rows: Sequence[int], transfer: Any, kind: OutputKind
) -> Source:
    """Return the samples as `validation_step` gets them, if those can be read."""
    size = getattr(loader.batch_sampler, "batch_size", None) or 32
    source = LoaderSource(
        dataset, plain, rows, size, lambda some: transfer(loader.collate_fn(some))
    )
    try:
        source.read([rows[0]], kind)
    except (ValueError, TypeError) as error:
        warn(
            "collated",
            "the batches that validation_step gets cannot be read, so the dataset's own "
            f"samples are explained, without collate_fn and the batch-transfer hooks ({error})",
        )
        return plain
    return source


def _overrides(owner: object, hook: str) -> bool:
    return getattr(getattr(owner, hook), "__qualname__", "") != f"DataHooks.{hook}"


def _warn_skipped_hooks(dataset: Any, transfer: Any) -> None:
    rows = list(range(min(2, len(dataset))))
    try:
        changed = named_columns(transfer(default_collate(fetch(dataset, rows))))["x"].cpu().float()
    except Exception:  # the hooks were written for other batches than these
        return
    given = named_columns(default_collate(fetch(dataset, rows)))["x"].cpu().float()
    if changed.shape != given.shape or not torch.allclose(changed, given, rtol=1e-2):
        warn(
            "hooks",
            "the batch-transfer hooks change what validation_step sees, and the dataset given to "
            "AttributionCallback is explained as it is. To have them applied, give it a DataLoader",
        )


def _from_stream(shards: list[list[Any]], data_format: str | None, kind: OutputKind) -> Source:
    """Interleave the ranks' samples. Ranks that all read the whole stream count once."""
    streams: list[list[Batch]] = []
    for shard in filter(None, shards):
        samples = []
        for columns in (named_columns(collated, kind) for collated in shard):
            batch, layout = as_batch(columns, list(range(len(columns["x"]))), data_format, kind)
            samples += [batch[row : row + 1] for row in range(len(batch))]
        if not streams or not torch.equal(samples[0].x, streams[0][0].x):
            streams.append(samples)
    mixed = (sample for turn in itertools.zip_longest(*streams) for sample in turn if sample)
    held = [dataclasses.replace(one, ids=torch.tensor([k])) for k, one in enumerate(mixed)]
    return StreamSource(held, layout)
