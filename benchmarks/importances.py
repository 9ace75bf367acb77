"""What wildboar's permutation importances show of a planted artefact."""

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from wildboar.explain import AmplitudeImportance, FrequencyImportance, IntervalImportance

from benchmarks.artefacts import TONE, spike_of

N_SERIES = 100


class AsEstimator(ClassifierMixin, BaseEstimator):
    def __init__(self, network):
        self.network = network

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        self.n_features_in_ = self.n_timesteps_in_ = x.shape[1]
        self.n_dims_in_ = 1
        return self

    def predict(self, x):
        with torch.no_grad():
            return self.network(torch.tensor(x).float()[:, None]).argmax(1).numpy()


def importances(network, data, artefact):
    """Return each kind's largest loss of accuracy, and whether that is where the artefact lies."""
    rows = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:N_SERIES]
    x, y = (column[rows].numpy() for column in data.tensors)
    x, n_steps = x[:, 0].astype(float), x.shape[-1]
    estimator = AsEstimator(network).fit(x, y)
    kinds = {
        "interval": IntervalImportance,
        "frequency": FrequencyImportance,
        "amplitude": AmplitudeImportance,
    }
    fitted = {name: kind(random_state=0).fit(estimator, x, y) for name, kind in kinds.items()}
    row = {name: float(one.importances_.mean.max()) for name, one in fitted.items()}

    def top(name):
        return fitted[name].components_[fitted[name].importances_.mean.argmax()]

    if artefact == "fixed spike":
        (start, width), (first, stop) = spike_of(n_steps), top("interval")
        row["placed"] = bool(row["interval"] > 0 and first < start + width and start < stop)
    if artefact == "tone":
        row["placed"] = bool(
            row["frequency"] > 0 and abs(top("frequency")[0] - TONE * n_steps) <= 2
        )
    return row
