# The public names. `lazy_loader` and type checkers both read this list.

from .explained import Explained as Explained, ModelOptions as ModelOptions
from .localisation import (
    auc_pr_score as auc_pr_score,
    auc_roc_score as auc_roc_score,
    aup as aup,
    auprc as auprc,
    aur as aur,
    average_precision_score as average_precision_score,
    mean_absolute_error as mean_absolute_error,
    mean_squared_error as mean_squared_error,
    nac_score as nac_score,
    pointing_game as pointing_game,
    relevance_mass_accuracy as relevance_mass_accuracy,
    relevance_rank_accuracy as relevance_rank_accuracy,
    selectivity as selectivity,
)
from .maps import MaskOptions as MaskOptions
from .modules import (
    AUCPR as AUCPR,
    AUCROC as AUCROC,
    NAC as NAC,
    AveragePrecision as AveragePrecision,
    DegradationScore as DegradationScore,
    MeanAbsoluteError as MeanAbsoluteError,
    MeanSquaredError as MeanSquaredError,
    PointingGame as PointingGame,
    RelevanceMassAccuracy as RelevanceMassAccuracy,
    RelevanceRankAccuracy as RelevanceRankAccuracy,
    Selectivity as Selectivity,
)
from .perturbation import (
    comprehensiveness as comprehensiveness,
    cpd as cpd,
    cpp as cpp,
    degradation_score as degradation_score,
    faithfulness as faithfulness,
    perturbation_curves as perturbation_curves,
    sufficiency as sufficiency,
)
from .properties import complexity as complexity, sparseness as sparseness
from .registry import register_metric as register_metric
