"""Watch the quality of explanations while a model trains."""

import dataclasses
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.figure import Figure

from xts_torch.core.errors import NonFiniteError, collect_warnings
from xts_torch.core.schema import Count, Entries, parse
from xts_torch.evaluation.loop import Processes, evaluate
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.lightning.validation import ValidationSamples
from xts_torch.plots.scores import plot_history
from xts_torch.predict.isolation import Weights, copy_weights, weights_as
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.results.columns import COLUMNS, stacked
from xts_torch.results.migration import scores_from_v1
from xts_torch.results.results import Results

FORMAT_VERSION = 2
HISTORY_COLUMNS = (*COLUMNS, "epoch", "step", "stage")
_DEFAULT_IN_KEY = ["auc_pr_norm", "rma", "ds_zero"]  # stands for the default metrics, for good


def to_state(history: pd.DataFrame) -> dict[str, Any]:
    """Encode a history. A column of text becomes its distinct names and a code for each row."""
    columns, names = {}, {}
    for name in history.columns:
        values = history[name].to_numpy()
        if values.dtype.kind not in "if":
            values, distinct = pd.factorize(values)
            names[name] = [str(label) for label in distinct]
        columns[name] = torch.tensor(values, device="cpu")
    return {"format_version": FORMAT_VERSION, "columns": columns, "names": names}


def from_state(state: dict[str, Any]) -> pd.DataFrame:
    """Decode what `to_state` gave."""
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            "this checkpoint's AttributionCallback is from a later xts_torch; upgrade it"
        )
    history = pd.DataFrame(
        {name: values.cpu().numpy() for name, values in state["columns"].items()}
    )
    for name, labels in state["names"].items():
        history[name] = history[name].map(dict(enumerate(labels)))
    if state["format_version"] == 1 and len(history):
        return scores_from_v1(history, {"metrics": {"faithfulness": {"metric": "faithfulness"}}})
    return history


def _is_mlflow(logger: object) -> bool:
    # By name, as the class exists in both of Lightning's packages.
    return any(base.__name__ == "MLFlowLogger" for base in type(logger).__mro__)


def log_scores(
    trainer: Trainer, module: LightningModule, overall: dict[str, float], by_class: dict[str, float]
) -> None:
    """Log both under their keys. MLflow alone gets `key_class_0` for `key/class_0`.

    Its file store makes a file of each key, which cannot be another key's folder too.
    """
    translate = any(map(_is_mlflow, trainer.loggers))
    # Every rank holds all scores, so syncing changes nothing; it only quiets Lightning.
    module.log_dict(overall, sync_dist=True, reduce_fx="max")
    module.log_dict(by_class, sync_dist=True, reduce_fx="max", logger=False if translate else None)
    if translate and trainer.is_global_zero:
        flat = {"_".join(key.rsplit("/", 1)): value for key, value in by_class.items()}
        step = trainer.fit_loop.epoch_loop._batches_that_stepped  # Lightning's own for the others
        for logger in trainer.loggers:
            logger.log_metrics(flat if _is_mlflow(logger) else by_class, step)


def log_picture(trainer: Trainer, key: str, draw: Callable[[], Figure]) -> None:
    """Draw a figure for each logger that takes one. A failure is only a warning."""
    step = trainer.global_step
    for logger in trainer.loggers:
        try:
            writer: Any = getattr(logger, "experiment", None)
            if hasattr(logger, "log_image"):
                logger.log_image(key=key, images=[draw()], step=step)
            elif _is_mlflow(logger):
                writer.log_figure(logger.version, draw(), f"{key}/step_{step}.png")
            elif hasattr(writer, "add_figure"):
                writer.add_figure(key, draw(), step, close=False)
        except Exception as error:
            warnings.warn(
                f"{type(logger).__name__} did not take the example attributions ({error!r}). "
                "log_figures=False turns them off",
                stacklevel=1,
            )


class AttributionCallback(Callback):
    """Scores attributions after each validation run, without changing the training by one bit.

    It logs `xai/{method}/{metric}` and `xai/{method}/{metric}/class_{c}`, for the same samples
    every time. With no validation loop it runs at the end of each training epoch. It also runs
    under `trainer.validate` and `trainer.test`.

    Args:
        dataset: A dataset or a DataLoader. By default the validation loader, or the test loader
            under `trainer.test`. The samples are explained as `validation_step` would get them.
        methods: As for `compare`, and so are `metrics`.
        n_samples: How many samples to explain, which are the same in every epoch. None takes all.
        every_n_epochs: How often to run during `fit`. While a score is monitored, as by
            `EarlyStopping`, it is made after every validation.
        network: What to explain in a module without `forward`: an attribute's name such as
            `"model.backbone"`, or the network itself.
        prefix: Replaces `xai` in the keys, to tell two callbacks apart.
        log_figures: Send example attributions to the loggers that take images.
        **options: Any other keyword of `compare`.

    Attributes:
        results: The `Results` of the latest run, or None.
    """

    def __init__(
        self,
        dataset: Any = None,
        methods: Entries = ("saliency",),
        metrics: Entries | None = None,
        n_samples: int | None = 128,
        every_n_epochs: int = 1,
        *,
        network: str | Model | None = None,
        prefix: str = "xai",
        log_figures: bool = True,
        **options: Any,
    ) -> None:
        given = Options(n_samples=n_samples, **options)
        quiet = dataclasses.replace(given, progress=bool(given.progress))
        self._evaluation = EvaluationPlan(methods, metrics, quiet)
        self._evaluation.donors_by_label = True  # early on, a model may know only one answer
        self.results: Results | None = None
        self._warned: set[tuple[str, str]] = set()
        self._samples = ValidationSamples(dataset, given)
        self._every_n_epochs: int = parse(Count, every_n_epochs, "every_n_epochs")
        self._network, self._prefix, self._log_figures = network, prefix, log_figures
        self._history = pd.DataFrame()
        self._taken: set[str] = set()
        self._stage = "fit"
        self._validated: Weights = []

    @property
    def history(self) -> pd.DataFrame:
        """Every score so far: the columns of `Results.scores`, with `epoch`, `step` and `stage`."""
        return self._history if len(self._history) else pd.DataFrame(columns=HISTORY_COLUMNS)

    def plot(self) -> Figure:
        """Plot each method's mean score against the epoch."""
        fitted = self.history[self.history["stage"] == "fit"]
        if fitted.empty:
            raise ValueError("nothing to plot: the callback has not yet run in trainer.fit")
        return plot_history(fitted)

    @property
    def state_key(self) -> str:
        settings = self._evaluation.settings
        names = {kind: list(settings[kind]) for kind in ("methods", "metrics")}
        names["metrics"] = _DEFAULT_IN_KEY if self._evaluation.default_metrics else names["metrics"]
        sizes = {"n_samples": settings["n_samples"], "every_n_epochs": self._every_n_epochs}
        # Checkpoints file the history under this key, so its form is a stored format.
        return f"AttributionCallback{ {'prefix': self._prefix, **names, **sizes}!r}"

    def state_dict(self) -> dict[str, Any]:
        return to_state(self._history)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Version 0.1 listed its `ceiling` among the methods of the key.
        states = checkpoint.get("callbacks", {})
        for key in [key for key in states if key.replace(", 'ceiling']", "]") == self.state_key]:
            states.setdefault(self.state_key, states[key])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `trainer.test(ckpt_path="best")` must not cut the history back to the best epoch.
        if self._stage == "fit" or self._history.empty:
            self._history = from_state(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = str(getattr(stage, "value", stage))
        self._find_network(pl_module)
        self._samples.begin(self._stage)
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        earlier = [
            c for c in callbacks[: callbacks.index(self)] if isinstance(c, AttributionCallback)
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
            self._samples.find(trainer)  # fail now, not after an epoch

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
        if dataloader_idx == 0 and not trainer.sanity_checking:
            self._samples.see(trainer, batch)
            if batch_idx == 0 and self._is_due(trainer):
                self._validated = copy_weights(pl_module)

    on_test_batch_start = on_validation_batch_start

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
        return any(key.rsplit("/class_", 1)[0] in self._keys() for key in monitored)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validated, self._validated = self._validated, []
        plan = self._evaluation.only(self._evaluation.methods, self._evaluation.metrics)
        shared = plan.options.distributed and trainer.world_size > 1
        plan.options = dataclasses.replace(plan.options, distributed=shared)
        try:
            processes = Processes.current() if shared else Processes()
            dataset = self._samples.dataset(trainer, pl_module, processes)
            if not self._is_due(trainer):
                return
            # A warning is raised once a run, and not once an epoch.
            with collect_warnings(known=self._warned) as found, weights_as(validated):
                outcome = evaluate(plan, self._find_network(pl_module), dataset)
            self._warned |= found.keys()
        except NonFiniteError as error:  # a diverged model is not this callback's to stop
            warnings.warn(
                f"no explanation scores in epoch {trainer.current_epoch}: {error}", stacklevel=1
            )
            return
        self.results = outcome.results
        scores = outcome.scores.assign(
            epoch=trainer.current_epoch, step=trainer.global_step, stage=self._stage
        )
        self._history = stacked([self._history, scores])
        log_scores(trainer, pl_module, *self._means(scores))
        if self._log_figures and trainer.is_global_zero:
            log_picture(trainer, f"{self._prefix}/attributions", outcome.examples.plot)

    def _keys(self) -> set[str]:
        settings = self._evaluation.settings
        return {f"{self._prefix}/{a}/{b}" for a in settings["methods"] for b in settings["metrics"]}

    def _means(self, scores: pd.DataFrame) -> tuple[dict[str, float], dict[str, float]]:
        """Return the means by key: over all samples, and by class."""
        overall, by_class = {}, {}
        for (method, metric), part in scores.groupby(["method", "metric"], sort=False):
            if (key := f"{self._prefix}/{method}/{metric}") not in self._taken:
                defined = part.dropna(subset="value")  # one NaN would trip EarlyStopping
                if len(defined):
                    overall[key] = float(defined["value"].mean())
                labelled = defined[defined["true_class"] >= 0]
                for label, mean in labelled.groupby("true_class")["value"].mean().items():
                    by_class[f"{key}/class_{label}"] = float(mean)
        return overall, by_class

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
                f"as in AttributionCallback(network={child!r})"
            )
        return pl_module
