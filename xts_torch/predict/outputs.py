"""The kinds of output that a model can have. Whatever depends on the kind is here.

To add a kind, write one more subclass of `OutputKind`. Its `name` then works as `output=`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xts_torch.core.errors import choose
from xts_torch.core.names import Names

Values = NDArray[Any]
ClassLoss = Callable[[Tensor, Tensor], Tensor]

KINDS: dict[str, "OutputKind"] = {}
_GOOD = 0.75  # A model is weak if it gets less than this share of the way from guessing to perfect.


def output_kind(name: object) -> "OutputKind":
    """Return the kind that `output=` names."""
    return KINDS[choose("output", name, KINDS)]


class OutputKind:
    """How a model's outputs and labels are read. The defaults suit one real number a sample.

    Attributes:
        has_classes: Whether the targets are classes, whose scores are probabilities. Otherwise
            scores come in the output's own units, so their range is unknown.
        has_positions: Whether there is an answer for each horizon or step, as `outputs=` picks.
        columns: The score table's columns for the true and the predicted value.
        unknown: The predicted value when there is no model.
        measures: The title and the range of each column of `performance`. The first one decides
            whether a model is weak.
    """

    name: ClassVar[str]
    has_classes: ClassVar[bool] = False
    has_positions: ClassVar[bool] = False
    columns: ClassVar[tuple[str, str]] = ("true_value", "predicted_value")
    unknown: ClassVar[float] = math.nan
    measures: ClassVar[Mapping[str, tuple[str, tuple[float, float]]]]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls()

    def read_labels(self, y: Tensor) -> Tensor:
        """Return `(N,)` labels from a dataset's `(N, k)` values."""
        if y.shape[1] > 1:
            raise ValueError(
                f"y: expected one target a sample, got {y.shape[1]}. Keep the one that the "
                "Predictor's forward= picks, or pass output='forecast'"
            )
        return y[:, 0].double()

    def strata(self, labels: Tensor) -> Tensor:
        """Return what a stratified choice of samples goes by: classes, or real numbers."""
        return labels if labels.ndim == 1 else labels[:, 0]

    def arranged(self, out: Tensor, n_steps: int) -> Tensor:
        """Return the model's answer as `(N, columns)`, or as `(N, columns, positions)`."""
        return out.reshape(len(out), -1)

    def is_defined(self, positions: Tensor, lengths: Tensor) -> Tensor:
        """Tell whether series of those lengths have an answer at those positions."""
        return torch.ones_like(positions, dtype=torch.bool)

    def as_table(self, true: Values, predicted: Values) -> dict[str, Values]:
        """Return the columns of the score table."""
        kind = np.int64 if self.has_classes else float
        return dict(zip(self.columns, (true.astype(kind), predicted.astype(kind)), strict=True))

    def check_labels(self, labels: Tensor, n_targets: int) -> None:
        """Refuse labels that do not fit the model."""

    def n_targets(self, n_outputs: int) -> int:
        """Return how many numbers can be explained, or refuse a model with so many outputs."""
        if n_outputs > 1:
            raise ValueError(
                f"output={self.name!r} explains one number a sample, and the model returns "
                f"{n_outputs}. Pick one with Predictor(model, forward=lambda m, x: m(x)[:, 0]), or "
                "pass output='forecast'"
            )
        return 1

    def as_columns(self, raw: Tensor) -> Tensor:
        """Return the model's `(N, n_outputs)` with a column for each target."""
        return raw

    def check_outputs(self, outputs: Tensor) -> None:
        """Refuse values that a model of this kind cannot return."""

    def default_target(self, outputs: Tensor) -> Tensor:
        """Return the `(N,)` columns to explain."""
        return outputs.argmax(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return the model's `(N,)` answers, to set beside the labels."""
        return outputs[:, 0]

    def scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        """Return the numbers that metrics follow, from outputs `(..., targets)`."""
        return outputs

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """Return how much harm an edit of the series did to a score."""
        return (before - after).abs()

    def log_odds(self, outputs: Tensor, is_target: Tensor, n_outputs: int) -> Tensor:
        """Return the target's output `(...)` on a scale that does not saturate."""
        return outputs[..., 0]

    def classes(self, outputs: Tensor, boundary: Tensor) -> Tensor:
        """Return the class of outputs `(..., K)`. A real one has class 1 above the `boundary`."""
        return (outputs[..., 0] > boundary).long()

    def curve(self, scores: Tensor) -> Tensor:
        """Return what a perturbation curve shows. The clean scores are first on the last axis."""
        return self.change(scores[..., :1], scores)

    def losses(self, raw: Tensor, y: Tensor, class_loss: ClassLoss) -> dict[str, Tensor]:
        """Return the training `loss`, and anything else to log."""
        if raw.shape[1] > 1:
            raise ValueError(
                f"real targets need a network with one output, and this has {raw.shape[1]}; "
                "class labels must be integers"
            )
        return {"loss": nn.functional.mse_loss(raw, y.to(raw).view(-1, 1))}

    def performance(self, true: Values, predicted: Values, n_targets: float) -> dict[str, Any]:
        """Return each of the `measures` with its `_low` and `_high`, from `(samples, outputs)`."""
        raise NotImplementedError

    def chance(self, true: Values) -> float:
        """Return the first measure of a model that only guesses."""
        return 0

    def weakness(self, performance: Mapping[Any, Any], true: Values) -> str:
        """Return words such as "accuracy 0.52" if the model is weak, and otherwise none."""
        name, (title, _) = next(iter(self.measures.items()))
        weak = performance[name] < _GOOD + (1 - _GOOD) * self.chance(true)
        return f"{title} {performance[name]:.2f}" if weak else ""

    def describe(self, true: Any, predicted: Any, names: Names) -> str:
        """Name one sample's label, for the title of a picture."""
        return f"predicted {predicted:.3g}" if math.isnan(true) else f"target {true:.3g}"


class Logits(OutputKind):
    """A logit for each class. A single logit z stands for two classes, as (-z, z)."""

    name = "logits"
    has_classes = True
    columns = ("true_class", "predicted_class")
    unknown = -1
    measures: ClassVar = {"accuracy": ("accuracy", (0, 1)), "f1": ("weighted F1", (0, 1))}

    def read_labels(self, y: Tensor) -> Tensor:
        if y.shape[1] > 1:
            if ((y != 0) & (y != 1)).any() or (y.sum(1) != 1).any():
                raise ValueError(
                    f"y: a sample has {y.shape[1]} values that are not one-hot. For a multi-label "
                    "model, explain one label at a time: give y[:, k], and Predictor(model, "
                    "forward=lambda m, x: m(x)[:, k]). For real targets add output='regression' or "
                    "'forecast', and for a label at each step output='per_step'"
                )
            return y.long().argmax(1)
        if y.is_floating_point() and (y != y.round()).any():
            raise ValueError(
                f"y: expected whole numbers as class labels, got {float(y[y != y.round()][0]):.4g}"
                ". For real targets pass output='regression'"
            )
        return y[:, 0].long()

    def check_labels(self, labels: Tensor, n_targets: int) -> None:
        if labels.min() < 0 or labels.max() >= n_targets:
            raise ValueError(
                f"the labels run from {int(labels.min())} to {int(labels.max())}, and the model's "
                f"classes are its columns, 0..{n_targets - 1}. Number the labels as the columns; "
                "if they are real targets, pass output='regression'"
            )

    def n_targets(self, n_outputs: int) -> int:
        return max(2, n_outputs)

    def as_columns(self, raw: Tensor) -> Tensor:
        return raw if raw.shape[1] > 1 else torch.cat([-raw, raw], 1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        return outputs.sigmoid() if n_outputs == 1 else outputs.softmax(-1)

    def log_scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        """Return the logarithm of the probabilities."""
        return nn.functional.logsigmoid(outputs) if n_outputs == 1 else outputs.log_softmax(-1)

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        return before - after

    def log_odds(self, outputs: Tensor, is_target: Tensor, n_outputs: int) -> Tensor:
        logs = self.log_scores(outputs, n_outputs)
        others = logs.masked_fill(is_target, -math.inf).logsumexp(-1)
        return logs.where(is_target, 0).sum(-1) - others

    def classes(self, outputs: Tensor, boundary: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def curve(self, scores: Tensor) -> Tensor:
        return scores

    def losses(self, raw: Tensor, y: Tensor, class_loss: ClassLoss) -> dict[str, Tensor]:
        if y.ndim > 1 and y.shape[1] > 1:
            raise ValueError(
                f"y has {y.shape[1]} values a sample. Give class numbers, or pass "
                "output='forecast' or output='per_step'"
            )
        logits = self._logits(raw)
        return {"loss": class_loss(logits, y), "accuracy": (logits.argmax(1) == y).float().mean()}

    def performance(self, true: Values, predicted: Values, n_targets: float) -> dict[str, Any]:
        from xts_torch.core import intervals  # SciPy loads slowly

        known = self._known(true)
        defined = known.any() and min(true[known].min(), predicted[known].min()) >= 0
        true, predicted = (np.where(known, v, -1)[known.any(1)] for v in (true, predicted))
        hits = (true == predicted).mean(1, where=known[known.any(1)])
        row = intervals.mean_with_interval(hits, (0, 1), "accuracy", "accuracy_")
        row |= intervals.estimate("f1", intervals.f1, true, predicted)
        # With few errors the bootstrap is too narrow, and F1 is no surer than accuracy.
        row["f1_low"] = min(
            row["f1_low"], max(0, row["f1"] + row["accuracy_low"] - row["accuracy"])
        )
        return row if defined and true.max() < n_targets else dict.fromkeys(row, math.nan)

    def chance(self, true: Values) -> float:
        """Guess the commonest class; if there is only one, toss a coin."""
        counts = np.unique(true[self._known(true)], return_counts=True)[1]
        return float(counts.max() / counts.sum()) if len(counts) > 1 else 0.5

    def describe(self, true: Any, predicted: Any, names: Names) -> str:
        if true == self.unknown:
            return f"predicted {names.of_class(predicted)}"
        if predicted in (true, self.unknown):
            return names.of_class(true)
        said = names.of_class(predicted).removeprefix("class ")
        return f"{names.of_class(true)} (predicted {said})"

    def _known(self, true: Values) -> Values:
        return np.ones_like(true, bool)

    def _logits(self, raw: Tensor) -> Tensor:
        # softmax(0, z) is the sigmoid of z.
        return nn.functional.pad(raw, (1, 0)) if raw.shape[1] == 1 else raw


class Probabilities(Logits):
    """A probability for each class. A single one, p, stands for two classes, as (1 - p, p)."""

    name = "probabilities"

    def as_columns(self, raw: Tensor) -> Tensor:
        return raw if raw.shape[1] > 1 else torch.cat([1 - raw, raw], 1)

    def check_outputs(self, outputs: Tensor) -> None:
        if ((outputs < -1e-6) | (outputs > 1 + 1e-6)).any():
            raise ValueError("output='probabilities', but the model returns values outside [0, 1]")

    def scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        return outputs

    def log_scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        return outputs.clamp(min=1e-12).log()

    def _logits(self, raw: Tensor) -> Tensor:
        return self.log_scores(self.as_columns(raw), raw.shape[1])


class Regression(OutputKind):
    """One real number a sample."""

    name = "regression"
    measures: ClassVar = {"r2": ("R²", (-math.inf, 1)), "rmse": ("RMSE", (0, math.inf))}

    def performance(self, true: Values, predicted: Values, n_targets: float) -> dict[str, Any]:
        from xts_torch.core import intervals  # SciPy loads slowly

        return intervals.estimate("r2", intervals.r2, true, predicted) | intervals.estimate(
            "rmse", intervals.rmse, true, predicted
        )


class Forecast(Regression):
    """A real number for each horizon."""

    name = "forecast"
    has_positions = True

    def read_labels(self, y: Tensor) -> Tensor:
        return y.double()

    def arranged(self, out: Tensor, n_steps: int) -> Tensor:
        if out.ndim == 3 and min(out.shape[1:]) > 1:
            raise ValueError(
                f"output='forecast' expects (N, horizons), and the model returns {tuple(out.shape)}"
                ". Pick one variable or quantile with Predictor(model, forward=lambda m, x: ...)"
            )
        return out.reshape(len(out), 1, -1)

    def losses(self, raw: Tensor, y: Tensor, class_loss: ClassLoss) -> dict[str, Tensor]:
        if raw.numel() != y.numel():
            raise ValueError(f"the network has {raw.shape[-1]} horizons, and y has {y[0].numel()}")
        return {"loss": nn.functional.mse_loss(raw, y.to(raw).view_as(raw))}


class PerStep(Logits):
    """Logits for each step. A label of -1 is unknown."""

    name = "per_step"
    has_positions = True

    def read_labels(self, y: Tensor) -> Tensor:
        return super().read_labels(y.reshape(-1, 1)).view(y.shape)

    def check_labels(self, labels: Tensor, n_targets: int) -> None:
        super().check_labels(labels.clamp(min=0), n_targets)

    def arranged(self, out: Tensor, n_steps: int) -> Tensor:
        if out.shape[-1] != n_steps or out.ndim == 1:
            raise ValueError(
                f"output='per_step' expects (N, classes, {n_steps}) or (N, {n_steps}), and the "
                f"model returns {tuple(out.shape)}. If time comes before the classes, pass "
                "Predictor(model, forward=lambda m, x: m(x).mT)"
            )
        return out.reshape(len(out), -1, n_steps)

    def is_defined(self, positions: Tensor, lengths: Tensor) -> Tensor:
        return positions < lengths

    def losses(self, raw: Tensor, y: Tensor, class_loss: ClassLoss) -> dict[str, Tensor]:
        known = y >= 0
        return super().losses(raw.mT[known], y[known].long(), class_loss)

    def _known(self, true: Values) -> Values:
        return true >= 0


class Anomaly(OutputKind):
    """One score a sample; higher is stranger. A label of 1 marks an anomaly."""

    name = "anomaly"
    measures: ClassVar = {
        "auroc": ("AUROC", (0, 1)),
        "average_precision": ("average precision", (0, 1)),
    }

    def read_labels(self, y: Tensor) -> Tensor:
        if y.shape[1] > 1 or ((y != 0) & (y != 1)).any():
            raise ValueError("y: output='anomaly' expects 0 or 1 for each sample; 1 is an anomaly")
        return y[:, 0].double()

    def strata(self, labels: Tensor) -> Tensor:
        return labels.nan_to_num().long()

    def as_table(self, true: Values, predicted: Values) -> dict[str, Values]:
        classes = Logits().as_table(np.nan_to_num(true), np.full(len(true), Logits.unknown))
        return classes | super().as_table(true, predicted)

    def losses(self, raw: Tensor, y: Tensor, class_loss: ClassLoss) -> dict[str, Tensor]:
        return {"loss": nn.functional.binary_cross_entropy_with_logits(raw, y.to(raw).view(-1, 1))}

    def performance(self, true: Values, predicted: Values, n_targets: float) -> dict[str, Any]:
        from xts_torch.core import intervals  # SciPy loads slowly

        row = intervals.estimate("auroc", intervals.auroc, true, predicted)
        return row | intervals.estimate(
            "average_precision", intervals.average_precision, true, predicted
        )

    def chance(self, true: Values) -> float:
        return 0.5

    def describe(self, true: Any, predicted: Any, names: Names) -> str:
        return {0: "normal, ", 1: "anomaly, "}.get(true, "") + f"score {predicted:.3g}"


def kind_for_labels(y: Tensor, declared: str = "logits") -> OutputKind:
    """Return the `declared` kind, unless it needs classes and `y` holds real targets."""
    real = y.is_floating_point() and y.numel() == len(y)
    kind = KINDS[declared]
    return KINDS[Regression.name] if real and kind.has_classes and not kind.has_positions else kind
