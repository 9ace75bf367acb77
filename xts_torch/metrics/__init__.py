"""Scores for attributions, batched on the input's device."""

from typing import TYPE_CHECKING

from xts_torch.metrics import robustness  # noqa: F401  (it only declares)
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.functions import (
    auc_pr_score,
    auc_roc_score,
    aup,
    auprc,
    aur,
    average_precision_score,
    complexity,
    mean_absolute_error,
    mean_squared_error,
    nac_score,
    pointing_game,
    relevance_mass_accuracy,
    relevance_rank_accuracy,
    selectivity,
    sparseness,
)
from xts_torch.metrics.model_functions import (
    comprehensiveness,
    cpd,
    cpp,
    degradation_score,
    perturbation_curves,
    sufficiency,
)
from xts_torch.metrics.registry import register_metric
from xts_torch.support.lazy import lazy_names

__all__ = [
    "AUCPR",
    "AUCROC",
    "NAC",
    "AveragePrecision",
    "DegradationScore",
    "Explained",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "PointingGame",
    "RelevanceMassAccuracy",
    "RelevanceRankAccuracy",
    "Selectivity",
    "auc_pr_score",
    "auc_roc_score",
    "aup",
    "auprc",
    "aur",
    "average_precision_score",
    "complexity",
    "comprehensiveness",
    "cpd",
    "cpp",
    "degradation_score",
    "mean_absolute_error",
    "mean_squared_error",
    "nac_score",
    "perturbation_curves",
    "pointing_game",
    "register_metric",
    "relevance_mass_accuracy",
    "relevance_rank_accuracy",
    "selectivity",
    "sparseness",
    "sufficiency",
]

if TYPE_CHECKING:
    from xts_torch.metrics.modules import (
        AUCPR,
        AUCROC,
        NAC,
        AveragePrecision,
        DegradationScore,
        MeanAbsoluteError,
        MeanSquaredError,
        PointingGame,
        RelevanceMassAccuracy,
        RelevanceRankAccuracy,
        Selectivity,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__, {"modules": __all__})
