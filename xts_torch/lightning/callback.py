"""Watch the quality of explanations while a model trains."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure

from xts_torch.core.columns import COLUMNS
from xts_torch.core.schema import Entries
from xts_torch.evaluation.loop import evaluate
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.lightning.base import Means, MeasuringCallback
from xts_torch.lightning.logs import log_picture
from xts_torch.plots.scores import plot_history
from xts_torch.predict.options import Domain, Options, Select, Sign, Target
from xts_torch.predict.predictor import Model
from xts_torch.predict.views import Outputs
from xts_torch.results import migration
from xts_torch.results.attributions import Examples
from xts_torch.results.results import Results

HISTORY_COLUMNS = (*COLUMNS, "epoch", "step", "stage")
_DEFAULT_IN_KEY = ["auc_pr_norm", "rma", "ds_zero"]  # stands for the default metrics, for good


class AttributionCallback(MeasuringCallback):
    """Scores attributions after each validation run, without changing the training by one bit.

    It logs `xai/{method}/{metric}` and `xai/{method}/{metric}/class_{c}`, for the same samples
    every time. With no validation loop it runs at the end of each training epoch. It also runs
    under `trainer.validate` and `trainer.test`. `compare` describes the keywords that are not
    listed here.

    Args:
        dataset: A dataset or a DataLoader. By default the validation loader, or the test loader
            under `trainer.test`. The series are explained as `validation_step` gives them to the
            network.
        methods: As for `compare`, and so are `metrics`.
        n_samples: How many samples to explain, which are the same in every epoch. None takes all.
        every_n_epochs: How often to run during `fit`. While a score is monitored, as by
            `EarlyStopping`, it is made after every validation.
        network: What to explain in a module without `forward`: an attribute's name such as
            `"model.backbone"`, or the network itself.
        prefix: Replaces `xai` in the keys, to tell two callbacks apart.
        log_figures: Send example attributions to the loggers that take images.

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
        select: Select = Options.select,
        target: Target = Options.target,
        references: bool = Options.references,
        sign: Sign = Options.sign,
        donors: Any = None,
        n_donors: int = Options.n_donors,
        keep_attributions: bool = Options.keep_attributions,
        batch_size: int | None = None,
        seed: int = Options.seed,
        device: str | torch.device | None = None,
        output: str | None = None,
        outputs: Outputs = None,
        domain: Domain = Options.domain,
        data_format: str | None = None,
        class_names: Sequence[str] | None = None,
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
        progress: bool | None = None,
        distributed: bool = Options.distributed,
    ) -> None:
        super().__init__(dataset, every_n_epochs, network, prefix, Options.among(locals()))
        self._evaluation = EvaluationPlan(methods, metrics, self._options)
        self._evaluation.donors_by_label = True  # early on, a model may know only one answer
        self._log_figures = log_figures
        self._examples: Examples | None = None
        self.results: Results | None = None

    @property
    def history(self) -> pd.DataFrame:
        """Every score so far: the columns of `Results.scores`, with `epoch`, `step` and `stage`."""
        return self._history if len(self._history) else pd.DataFrame(columns=HISTORY_COLUMNS)

    def plot(self) -> Figure:
        """Plot each method's mean score against the epoch."""
        return plot_history(self._fitted())

    @property
    def state_key(self) -> str:
        settings = self._evaluation.settings
        names = {kind: list(settings[kind]) for kind in ("methods", "metrics")}
        names["metrics"] = _DEFAULT_IN_KEY if self._evaluation.default_metrics else names["metrics"]
        sizes = {"n_samples": settings["n_samples"], "every_n_epochs": self._every_n_epochs}
        # Checkpoints file the history under this key, so its form is a stored format.
        return f"AttributionCallback{ {'prefix': self._prefix, **names, **sizes}!r}"

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = checkpoint.get("callbacks", {})
        for key in [key for key in states if migration.state_key(key) == self.state_key]:
            states.setdefault(self.state_key, states[key])

    def _measure(self, network: Model, dataset: Any, options: Options) -> pd.DataFrame:
        plan = self._evaluation.only(self._evaluation.methods, self._evaluation.metrics)
        plan.options = options
        outcome = evaluate(plan, network, dataset)
        self.results = outcome.results
        self._examples = outcome.examples
        return outcome.scores

    def _log_pictures(self, trainer: Trainer) -> None:
        if self._log_figures and trainer.is_global_zero and self._examples:
            log_picture(trainer, f"{self._prefix}/attributions", self._examples.plot)

    def _keys(self) -> set[str]:
        settings = self._evaluation.settings
        return {f"{self._prefix}/{a}/{b}" for a in settings["methods"] for b in settings["metrics"]}

    def _means(self, rows: pd.DataFrame) -> tuple[Means, Means]:
        overall = {}
        by_class = {}
        defined = rows.dropna(subset="value")  # one NaN would trip EarlyStopping
        for (method, metric), part in defined.groupby(["method", "metric"], sort=False):
            key = f"{self._prefix}/{method}/{metric}"
            overall[key] = float(part["value"].mean())
            labelled = part[part["true_class"] >= 0]
            for label, mean in labelled.groupby("true_class")["value"].mean().items():
                by_class[f"{key}/class_{label}"] = float(mean)
        return overall, by_class
