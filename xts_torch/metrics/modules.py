"""The metrics as torchmetrics classes: the mean over all updates, without undefined samples."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from xts_torch.metrics import localisation
from xts_torch.metrics.degradation import PerturbationOptions, degradation_score
from xts_torch.metrics.truth import MaskLike
from xts_torch.support.layout import TensorLike
from xts_torch.support.network import Model


class _Mean(Metric):
    """Takes its function's keywords; any others go to `torchmetrics.Metric`."""

    function: ClassVar[Callable[..., Tensor]]
    shared_keywords: ClassVar[tuple[str, ...]]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, **keywords: Any) -> None:
        parameters = inspect.signature(type(self).function).parameters.values()
        own = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"average"}
        options = {k: keywords.pop(k) for k in (*own, *self.shared_keywords) if k in keywords}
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
    shared_keywords = ("scope", "dim_indices", "data_format", "validate")

    def update(self, attributions: TensorLike, mask: MaskLike) -> None:
        """Score one batch."""
        self._add(attributions, mask)


class AUCPR(_Localisation):
    """`auc_pr_score`.

    >>> metric = AUCPR(normalize=True)
    >>> metric.update(torch.tensor([[0.9, 0.1, 0.8]]), torch.tensor([[1, 0, 1]]))
    >>> metric.compute()
    tensor(1.)
    """

    function = localisation.auc_pr_score


class AveragePrecision(_Localisation):
    """`average_precision_score`."""

    function = localisation.average_precision_score


class AUCROC(_Localisation):
    """`auc_roc_score`."""

    function = localisation.auc_roc_score


class RelevanceMassAccuracy(_Localisation):
    """`relevance_mass_accuracy`."""

    function = localisation.relevance_mass_accuracy


class RelevanceRankAccuracy(_Localisation):
    """`relevance_rank_accuracy`."""

    function = localisation.relevance_rank_accuracy


class PointingGame(_Localisation):
    """`pointing_game`."""

    function = localisation.pointing_game


class NAC(_Localisation):
    """`nac_score`."""

    function = localisation.nac_score


class MeanAbsoluteError(_Localisation):
    """`mean_absolute_error`."""

    function = localisation.mean_absolute_error
    higher_is_better = False


class MeanSquaredError(_Localisation):
    """`mean_squared_error`."""

    function = localisation.mean_squared_error
    higher_is_better = False


class DegradationScore(_Mean):
    """`degradation_score`."""

    function = degradation_score
    shared_keywords = tuple(PerturbationOptions.__annotations__.keys() - {"target", "sample_ids"})
    n_seen: Tensor

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.add_state("n_seen", torch.tensor(0), dist_reduce_fx="sum")

    def update(
        self,
        model: Model,
        x: Tensor,
        attributions: TensorLike,
        mask: MaskLike | None = None,
        *,
        target: TensorLike | None = None,
        sample_ids: TensorLike | None = None,
    ) -> None:
        """Score one batch. By default, ids count on from the last update."""
        if sample_ids is None:
            sample_ids = self.n_seen + torch.arange(len(x), device=self.device)
        self._add(model, x, attributions, mask, target=target, sample_ids=sample_ids)
        self.n_seen = self.n_seen + len(x)
