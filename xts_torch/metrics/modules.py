"""The metrics as torchmetrics classes: the mean over all updates, without undefined samples."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from xts_torch.data.adapter import MaskLike
from xts_torch.metrics import functions
from xts_torch.metrics.model_functions import degradation_score
from xts_torch.predict.predictor import Model
from xts_torch.support.tensors import TensorLike

_PER_BATCH = ("average", "lengths", "sample_indices", "sample_ids", "target")


class _Mean(Metric):
    """Takes its function's keywords; any others go to `torchmetrics.Metric`."""

    function: ClassVar[Callable[..., Tensor]]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init_subclass__(cls) -> None:
        """Show the function's keywords in `help`."""
        if "function" in vars(cls):
            others = inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
            cls.__signature__ = inspect.Signature([*cls._keywords(), others])  # type: ignore[attr-defined]

    @classmethod
    def _keywords(cls) -> list[inspect.Parameter]:
        parameters = inspect.signature(cls.function).parameters.values()
        return [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _PER_BATCH]

    def __init__(self, **keywords: Any) -> None:
        options = {p.name: keywords.pop(p.name) for p in self._keywords() if p.name in keywords}
        super().__init__(**keywords)
        self.options = options
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def _add(self, *inputs: Any, **options: Any) -> None:
        scores = type(self).function(*inputs, average=None, **self.options, **options)
        self.total = self.total + scores.nansum().to(self.total)
        self.count = self.count + (~scores.isnan()).sum().to(self.count)

    def compute(self) -> Tensor:
        """Return the mean score so far."""
        return self.total / self.count


class _Localisation(_Mean):
    def update(
        self, attributions: TensorLike, mask: MaskLike, *, lengths: TensorLike | None = None
    ) -> None:
        """Score one batch."""
        self._add(attributions, mask, lengths=lengths)


class AUCPR(_Localisation):
    """`auc_pr_score`.

    Examples:
        >>> metric = AUCPR(normalize=True)
        >>> metric.update(torch.tensor([[0.9, 0.1, 0.8]]), torch.tensor([[1, 0, 1]]))
        >>> metric.compute()
        tensor(1.)
    """

    function = functions.auc_pr_score


class AveragePrecision(_Localisation):
    """`average_precision_score`."""

    function = functions.average_precision_score


class AUCROC(_Localisation):
    """`auc_roc_score`."""

    function = functions.auc_roc_score


class Selectivity(_Mean):
    """`selectivity`."""

    function = functions.selectivity

    def update(
        self,
        attributions: TensorLike,
        mask: MaskLike,
        decoy_mask: MaskLike | None = None,
        *,
        lengths: TensorLike | None = None,
    ) -> None:
        """Score one batch."""
        self._add(attributions, mask, decoy_mask, lengths=lengths)


class RelevanceMassAccuracy(_Localisation):
    """`relevance_mass_accuracy`."""

    function = functions.relevance_mass_accuracy


class RelevanceRankAccuracy(_Localisation):
    """`relevance_rank_accuracy`."""

    function = functions.relevance_rank_accuracy


class PointingGame(_Localisation):
    """`pointing_game`."""

    function = functions.pointing_game


class NAC(_Localisation):
    """`nac_score`."""

    function = functions.nac_score


class MeanAbsoluteError(_Localisation):
    """`mean_absolute_error`."""

    function = functions.mean_absolute_error
    higher_is_better = False


class MeanSquaredError(_Localisation):
    """`mean_squared_error`."""

    function = functions.mean_squared_error
    higher_is_better = False


class DegradationScore(_Mean):
    """`degradation_score`."""

    function = degradation_score
    n_seen: Tensor

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.add_state("n_seen", torch.tensor(0), dist_reduce_fx="sum")
        self._n_seen_before = 0

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Score one batch, and return its own mean."""
        self._n_seen_before = int(self.n_seen)  # torchmetrics empties the state for this update
        try:
            return super().forward(*inputs, **options)
        finally:
            self._n_seen_before = 0

    def update(
        self,
        model: Model,
        x: Tensor,
        attributions: TensorLike,
        mask: MaskLike | None = None,
        *,
        target: TensorLike | None = None,
        sample_ids: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> None:
        """Score one batch. By default, ids count on from the last update."""
        if sample_ids is None:
            sample_ids = self.n_seen.clamp(min=self._n_seen_before) + torch.arange(
                len(x), device=self.device
            )
        self._add(
            model, x, attributions, mask, target=target, sample_ids=sample_ids, lengths=lengths
        )
        self.n_seen = self.n_seen + len(x)
