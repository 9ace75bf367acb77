"""The samples that the network gets in `validation_step`, and the same ones in every epoch."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from xts_torch.core.batch import Batch
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import layout_of, read_collated
from xts_torch.lightning.keeping import MOST_SEEN, Keeper, interleaved, kept_samples
from xts_torch.lightning.watching import Call, StepWatcher, as_given, calls_of
from xts_torch.predict.isolation import isolated
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.processes import Processes
from xts_torch.predict.randomness import private_generators
from xts_torch.synthetic.dataset import SyntheticTSDataset


class _ReachedError(Exception):
    """Ends a step once the network is called, before it logs or counts anything."""


class ValidationSamples:
    """Finds a callback's samples: in the Trainer's loader, or in the data that it was `given`."""

    def __init__(self, given: Any, options: Options) -> None:
        self._given = given
        self._pinned = _pinned(given)
        self._options = options
        self.begin("fit", None)

    def begin(self, stage: str, network: Model | None) -> None:
        """Forget the samples of an earlier run."""
        self._stage = stage
        self._watcher = StepWatcher(network, self._options)
        self._keeper = Keeper(self._options)
        self._error: Exception | None = None
        self._kept: Any = None
        self._is_changed = False  # by the step, which may do so differently in each epoch
        self._sums: list[float] = []  # of this run's batches
        self._first_sums: list[float] = []
        self._batch: Batch | None = None

    def _loaders(self, trainer: Trainer) -> list[Any]:
        found = trainer.test_dataloaders if self._stage == "test" else trainer.val_dataloaders
        return [] if found is None else [*_flattened(found)]

    def _place(self, trainer: Trainer) -> int | None:
        """Return the number of the Trainer's loader that serves the samples, if one does."""
        if self._given is None:
            return 0
        # Under DDP, Lightning builds a loader anew, round the same dataset.
        is_shared = trainer.world_size > 1 and isinstance(self._given, DataLoader)
        for place, loader in enumerate(self._loaders(trainer)):
            own = self._given.dataset if is_shared else self._given
            if loader is self._given or getattr(loader, "dataset", None) is own:
                return place
        return None

    def source(self, trainer: Trainer) -> Any:
        """Return the dataset or the loader to explain."""
        if self._given is not None:
            return self._pinned
        loaders = self._loaders(trainer)
        datamodule = getattr(trainer, "datamodule", None)
        if not loaders and datamodule:
            with suppress(MisconfigurationException):
                loaders = [*_flattened(datamodule.val_dataloader())]
        if not loaders:
            raise ValueError("there is no validation set to explain; pass the callback a dataset")
        return loaders[0]

    def before_step(self, trainer: Trainer, collated: Any, place: int) -> None:
        """Note a batch that `validation_step` is about to get from the loader of that number."""
        own = self._place(trainer)
        is_wanted = self._kept is None or self._is_changed
        # Of other data than the samples, one batch shows what the step does.
        most = MOST_SEEN if own is not None else 1
        if is_wanted and place == (own or 0) and self._keeper.n_seen < most and not self._error:
            try:
                self._batch = self._read(collated, self._loaders(trainer)[place])
            except Exception as error:
                self._error = error
                return
            self._watcher.start()

    def stop_watching(self) -> None:
        self._watcher.stop()

    def after_step(self) -> None:
        """Keep what the network got in that step."""
        self._watcher.stop()
        batch = self._batch
        self._batch = None
        if batch is not None:
            try:
                given = self._watcher.given(batch)
            except Exception as error:
                self._error = error
                return
            self._is_changed |= not given.x.equal(batch.x)
            self._sums.append(float(batch.x.nansum()))
            self._keeper.add(given)

    def dataset(self, trainer: Trainer, processes: Processes) -> Any:
        """Return the samples, as something that `compare` reads. Every rank has to call this."""
        keeper = self._keeper
        self._keeper = Keeper(self._options)
        sums = self._sums
        self._sums = []
        error = self._error
        self._error = None
        place = self._place(trainer)
        device = trainer.lightning_module.device

        def shard() -> tuple[list[Batch], bool, bool]:
            if error and self._given is None:
                raise error
            return keeper.chosen(keeper.batches), sums == self._first_sums, bool(error)

        shards, are_as_before, failed = zip(*processes.gather(shard, device), strict=True)
        is_repeatable = self._given is not None and not isinstance(self._given, DataLoader)
        if place is not None and any(shards) and not any(failed):
            if self._kept is None or all(are_as_before):
                loader = self._loaders(trainer)[place]
                self._kept = kept_samples(keeper.chosen(interleaved([*shards], loader)), loader)
                self._first_sums = sums
        elif self._kept is None or (self._is_changed and is_repeatable):
            seen = shards[0][0] if shards[0] and not any(failed) else None
            self._kept = self._passed_on(trainer, seen, takes_step=not any(failed))
        return self._kept

    def _read(self, collated: Any, loader: Any, first_id: int | None = None) -> Batch:
        layout = layout_of(getattr(loader, "dataset", None), self._options.data_format)
        first_id = self._keeper.n_seen if first_id is None else first_id
        batch = read_collated(collated, first_id, layout.stated_format).to(HOST)
        return dataclasses.replace(batch, x=batch.x.clone())  # which the step may edit

    def _passed_on(self, trainer: Trainer, seen: Batch | None, takes_step: bool) -> Any:
        """Return data that no validation loop serves, as the network would be given it.

        Args:
            seen: What the network got for some of the Trainer's own samples.
        """
        source = self.source(trainer)
        is_loader = isinstance(source, DataLoader) or self._given is None
        loader = source if is_loader else DataLoader(source, 64)
        keeper = Keeper(self._options)
        with _without_trace(trainer, self._options.seed):
            for number, collated in enumerate(loader):
                plain = None if is_loader or number else self._read(collated, loader, 0)
                try:
                    given = self._stepped(trainer, collated, loader, keeper.n_seen, takes_step)
                except Exception:
                    if plain is None:
                        raise
                    return source  # the hooks were written for other batches than these
                if plain is not None and _is_ready(plain, given, seen):
                    return source
                keeper.add(given)
                if keeper.n_seen >= MOST_SEEN:
                    break
        return kept_samples(keeper.chosen(keeper.batches), loader)

    def _stepped(
        self, trainer: Trainer, collated: Any, loader: Any, first_id: int, takes_step: bool
    ) -> Batch:
        """Send a batch through the hooks, and through the step as far as the network."""
        module = trainer.lightning_module
        entry = self._watcher.entry
        collated = trainer.precision_plugin.convert_input(collated)
        collated = module._on_before_batch_transfer(collated, dataloader_idx=0)
        collated = trainer.strategy.batch_to_device(collated, dataloader_idx=0)
        batch = self._read(collated, loader, first_id)
        if entry is None or not takes_step:
            return batch
        calls: list[Call] = []

        def reach(call: Call) -> None:
            calls.append(call)
            raise _ReachedError

        step = module.test_step if self._stage == "test" else module.validation_step
        numbers = [0] * (len(inspect.signature(step).parameters) - 1)  # of the batch and the loader
        with suppress(_ReachedError), calls_of(entry, reach):
            step(collated, *numbers[:2])
        return as_given(batch, calls)


def _flattened(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, Mapping | Sequence):
        for one in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flattened(one)
    else:
        yield loaders


@contextmanager
def _without_trace(trainer: Trainer, seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(private_generators(seed, trainer.lightning_module.device))
        stack.enter_context(isolated(None)).adopt(trainer.lightning_module)
        if trainer.training:  # the hooks may ask, as for an augmentation
            stack.callback(setattr, trainer, "training", True)
            trainer.validating = True
        yield


def _is_ready(plain: Batch, given: Batch, seen: Batch | None) -> bool:
    """Tell whether series need no preparing: it changes nothing, or it was done already."""
    if plain.x.equal(given.x) and plain.extras.keys() == given.extras.keys():
        return plain.y is None or (given.y is not None and plain.y.equal(given.y))
    if seen is None or not plain.x.shape[1] == given.x.shape[1] == seen.x.shape[1]:
        return False
    spread, mean = torch.std_mean(seen.x, (0, 2))

    def distance(batch: Batch) -> float:
        own_spread, own_mean = torch.std_mean(batch.x.to(seen.x), (0, 2))
        terms = (own_mean - mean).abs() / spread + (own_spread / spread).log().abs()
        return float(terms.nan_to_num(0).mean())

    return distance(given) > 2 * distance(plain) + 0.3


def _pinned(dataset: Any) -> Any:
    """Return a dataset that keeps its samples when the original moves on with `set_epoch`."""
    if isinstance(dataset, SyntheticTSDataset):
        return dataset.to(dataset.device)
    return dataset
