"""What both callbacks share: when they run, on which samples, and what they keep."""

import dataclasses
import warnings
from operator import attrgetter
from typing import Any

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer

from xts_torch.core.errors import NonFiniteError, collect_warnings
from xts_torch.core.schema import Count, parse
from xts_torch.lightning.history import from_state, to_state
from xts_torch.lightning.logs import log_scores
from xts_torch.lightning.validation import ValidationSamples
from xts_torch.predict.isolation import Weights, copy_weights, weights_as
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.processes import Processes
from xts_torch.results.grouping import stacked

Means = dict[str, float]  # by key


class MeasuringCallback(Callback):
    """Measures the network after each validation run, and leaves the training as it was."""

    def __init__(
        self,
        dataset: Any,
        every_n_epochs: int,
        network: str | Model | None,
        prefix: str,
        options: Options,
    ) -> None:
        self._every_n_epochs: int = parse(Count, every_n_epochs, "every_n_epochs")
        self._network = network
        self._prefix = prefix
        self._options = dataclasses.replace(options, progress=bool(options.progress))
        self._samples = ValidationSamples(dataset, options)
        self._history = pd.DataFrame()
        self._warned: set[tuple[str, str]] = set()
        self._taken: set[str] = set()
        self._stage = "fit"
        self._validated: Weights = []

    def _measure(self, network: Model, dataset: Any, options: Options) -> pd.DataFrame:
        """Return this run's rows of the history."""
        raise NotImplementedError

    def _means(self, rows: pd.DataFrame) -> tuple[Means, Means]:
        """Return what to log: over all samples, and by class."""
        raise NotImplementedError

    def _keys(self) -> set[str]:
        """Return the keys that are known before it runs."""
        raise NotImplementedError

    def _owns(self, key: str) -> bool:
        return key.rsplit("/class_", 1)[0] in self._keys()

    def _log_pictures(self, trainer: Trainer) -> None:
        """Send the loggers any pictures of the latest run."""

    def _fitted(self) -> pd.DataFrame:
        """Return the history of `trainer.fit`."""
        if self._history.empty or not (is_fit := self._history["stage"] == "fit").any():
            raise ValueError("nothing to plot: the callback has not yet run in trainer.fit")
        return self._history[is_fit]

    def state_dict(self) -> dict[str, Any]:
        return to_state(self._history)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `trainer.test(ckpt_path="best")` must not cut the history back to the best epoch.
        if self._stage == "fit" or self._history.empty:
            self._history = from_state(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = str(getattr(stage, "value", stage))
        self._samples.begin(self._stage, self._find_network(pl_module))
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        earlier = [
            c for c in callbacks[: callbacks.index(self)] if isinstance(c, MeasuringCallback)
        ]
        self._taken = self._keys() & {key for other in earlier for key in other._keys()}
        if self._taken:
            warnings.warn(
                f"two callbacks have the key {min(self._taken)}, and only the first logs it. "
                "Give one of them a prefix=",
                stacklevel=1,
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._samples.source(trainer)  # fail now, not after an epoch

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._evaluate(trainer, pl_module)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not trainer.sanity_checking and self._is_due(trainer):
            self._validated = self._validated or copy_weights(pl_module)
            self._samples.before_step(trainer, batch, dataloader_idx)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._samples.after_step()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_exception(self, *args: Any) -> None:
        self._samples.stop_watching()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._evaluate(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module)

    def _is_due(self, trainer: Trainer) -> bool:
        if self._stage != "fit" or (trainer.current_epoch + 1) % self._every_n_epochs == 0:
            return True
        # Lightning would hand a monitor the last score again, as if it were new.
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        monitored = (str(getattr(watcher, "monitor", "")) for watcher in watchers)
        return any(map(self._owns, monitored))

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validated = self._validated
        self._validated = []
        if not self._is_due(trainer):
            return
        is_shared = self._options.distributed and trainer.world_size > 1
        options = dataclasses.replace(self._options, distributed=is_shared)
        try:
            dataset = self._samples.dataset(
                trainer, Processes.current() if is_shared else Processes()
            )
            # A warning is raised once a run, and not once an epoch.
            with collect_warnings(known=self._warned) as found, weights_as(validated):
                rows = self._measure(self._find_network(pl_module), dataset, options)
            self._warned |= found.keys()
        except Exception as error:  # nothing that goes wrong here may end the training
            if self._stage != "fit" and not isinstance(error, NonFiniteError):
                raise
            name = type(self).__name__
            epoch = trainer.current_epoch
            warnings.warn(f"{name} has no scores in epoch {epoch}: {error}", stacklevel=1)
            return
        if rows.empty:
            return
        rows = rows.assign(epoch=trainer.current_epoch, step=trainer.global_step, stage=self._stage)
        self._history = stacked([self._history, rows])
        overall, by_class = (
            {k: v for k, v in means.items() if k.rsplit("/class_", 1)[0] not in self._taken}
            for means in self._means(rows)
        )
        log_scores(trainer, pl_module, overall, by_class)
        self._log_pictures(trainer)

    def _find_network(self, pl_module: LightningModule) -> Model:
        if isinstance(self._network, str):
            network: Model = attrgetter(self._network)(pl_module)
            return network
        if self._network is not None:
            return self._network
        if type(pl_module).forward.__qualname__ == "LightningModule.forward":
            child = next((name for name, _ in pl_module.named_children()), "model")
            raise ValueError(
                f"{type(pl_module).__name__} has no forward method. Name the network to explain, "
                f"as in {type(self).__name__}(network={child!r})"
            )
        return pl_module
