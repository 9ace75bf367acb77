"""The metrics as torchmetrics classes: the mean over all updates, without undefined samples."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from xts_torch.core.tensors import TensorLike
from xts_torch.data.reading import MaskLike
from xts_torch.metrics import localisation
from xts_torch.metrics.perturbation import degradation_score
from xts_torch.predict.predictor import Model

_PER_BATCH = {"average", "lengths", "sample_indices", "sample_ids", "target"}


class _Mean(Metric):
    """The mean of a metric's function. Keywords that the function lacks go to torchmetrics."""

    function: ClassVar[Callable[..., Tensor]]
    is_differentiable = full_state_update = False
    higher_is_better = True
    total: Tensor
    count: Tensor

    def __init_subclass__(cls) -> None:
        if "function" in vars(cls):
            summary, _, rest = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")
            names = ", ".join(f"`{name}`" for name in cls._keywords())
            takes = textwrap.fill(f"It takes torchmetrics' keywords, and these: {names}.", 88)
            cls.__doc__ = "\n\n".join(filter(None, [summary, takes, rest]))

    @classmethod
    def _keywords(cls) -> list[str]:
        parameters = inspect.signature(cls.function).parameters.values()
        return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _PER_BATCH]

    def __init__(self, **keywords: Any) -> None:
        options = {name: keywords.pop(name) for name in self._keywords() if name in keywords}
        super().__init__(**keywords)
        self.options = options
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, *inputs: Any, **options: Any) -> None:
        """Score one batch: the function's arguments, and keywords such as `lengths`."""
        scores = type(self).function(*inputs, average=None, **self.options, **options)
        self.total = self.total + scores.nansum().to(self.total)
        self.count = self.count + (~scores.isnan()).sum().to(self.count)

    def compute(self) -> Tensor:
        """Return the mean so far, without the samples whose score is undefined."""
        return self.total / self.count


class _Localisation(_Mean):
    # A MetricCollection passes on only the keywords that `update` names.
    def update(
        self, attributions: TensorLike, mask: MaskLike, *, lengths: TensorLike | None = None
    ) -> None:
        """Score one batch."""
        super().update(attributions, mask, lengths=lengths)


class AUCPR(_Localisation):
    """The mean of `auc_pr_score` over all updates.

    Examples:
        >>> metric = AUCPR(normalize=True)
        >>> metric.update(torch.tensor([[0.9, 0.1, 0.8]]), torch.tensor([[1, 0, 1]]))
        >>> metric.compute()
        tensor(1.)
    """

    function = localisation.auc_pr_score


class AveragePrecision(_Localisation):
    """The mean of `average_precision_score` over all updates."""

    function = localisation.average_precision_score


class AUCROC(_Localisation):
    """The mean of `auc_roc_score` over all updates."""

    function = localisation.auc_roc_score


class Selectivity(_Mean):
    """The mean of `selectivity` over all updates."""

    function = localisation.selectivity

    def update(
        self,
        attributions: TensorLike,
        mask: MaskLike,
        decoy_mask: MaskLike | None = None,
        *,
        lengths: TensorLike | None = None,
    ) -> None:
        """Score one batch."""
        super().update(attributions, mask, decoy_mask, lengths=lengths)


class RelevanceMassAccuracy(_Localisation):
    """The mean of `relevance_mass_accuracy` over all updates."""

    function = localisation.relevance_mass_accuracy


class RelevanceRankAccuracy(_Localisation):
    """The mean of `relevance_rank_accuracy` over all updates."""

    function = localisation.relevance_rank_accuracy


class PointingGame(_Localisation):
    """The mean of `pointing_game` over all updates."""

    function = localisation.pointing_game


class NAC(_Localisation):
    """The mean of `nac_score` over all updates."""

    function = localisation.nac_score


class MeanAbsoluteError(_Localisation):
    """The mean of `mean_absolute_error` over all updates."""

    function = localisation.mean_absolute_error
    higher_is_better = False


class MeanSquaredError(_Localisation):
    """The mean of `mean_squared_error` over all updates."""

    function = localisation.mean_squared_error
    higher_is_better = False


class DegradationScore(_Mean):
    """The mean of `degradation_score` over all updates."""

    function = degradation_score
    n_seen: Tensor

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.add_state("n_seen", torch.tensor(0), dist_reduce_fx="sum")
        self._n_seen_before = 0

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Score one batch as `update` does, and return its own mean."""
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
        """Score one batch. By default the `sample_ids` count on from the last update."""
        if sample_ids is None:
            sample_ids = self.n_seen.clamp(min=self._n_seen_before) + torch.arange(
                len(x), device=self.device
            )
        super().update(
            model, x, attributions, mask, target=target, sample_ids=sample_ids, lengths=lengths
        )
        self.n_seen = self.n_seen + len(x)
