"""How well a model predicts. Each measure takes `(resamples, samples, outputs)`."""

import numpy as np
from scipy import stats

from xts_torch.support.intervals import Values

_ALL = (1, 2)


def accuracy(true: Values, predicted: Values) -> Values:
    """A label of -1 is left out."""
    return _ratio(((true == predicted) & (true >= 0)).sum(_ALL), (true >= 0).sum(_ALL))


def f1(true: Values, predicted: Values) -> Values:
    """Weighted by the classes' sizes. A label of -1 is left out."""
    total = np.zeros(len(true))
    for label in np.unique(true[true >= 0]):
        has, said = true == label, predicted == label
        sizes = np.maximum(has.sum(_ALL) + said.sum(_ALL), 1)
        total += (
            has.sum(_ALL)
            / np.maximum((true >= 0).sum(_ALL), 1)
            * 2
            * (has & said).sum(_ALL)
            / sizes
        )
    return total


def r2(true: Values, predicted: Values) -> Values:
    """The mean over the outputs that vary. Pooled, their different levels would count as skill."""
    each = 1 - _ratio(((true - predicted) ** 2).mean(1), true.var(1))
    return _ratio(np.nansum(each, 1), np.isfinite(each).sum(1))


def rmse(true: Values, predicted: Values) -> Values:
    return np.asarray(np.sqrt(((true - predicted) ** 2).mean(_ALL)))


def auroc(true: Values, scores: Values) -> Values:
    n_strange, n_normal = true.sum(_ALL), (1 - true).sum(_ALL)
    wins = (true * stats.rankdata(scores, axis=1)).sum(_ALL) - n_strange * (n_strange + 1) / 2
    return _ratio(wins, n_strange * n_normal)


def average_precision(true: Values, scores: Values) -> Values:
    flagged, found = (
        stats.rankdata(values, "max", axis=1)
        for values in (-scores, np.where(true > 0, -scores, np.inf))
    )
    return _ratio((true * found / flagged).sum(_ALL), true.sum(_ALL))


def _ratio(above: Values, below: Values) -> Values:
    return np.asarray(above / np.where(below > 0, below, np.nan))
