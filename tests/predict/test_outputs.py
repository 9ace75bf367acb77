"""A kind of output is one class."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import dataset
from xts_torch.predict.outputs import KINDS, OutputKind


@pytest.fixture
def log_rate():
    class LogRate(OutputKind):
        """The logarithm of a count."""

        name = "log_rate"
        columns = ("true_count", "predicted_count")
        measures = {"within_one": ("share within one count", (0, 1))}  # noqa: RUF012

        def predictions(self, outputs):
            return outputs[:, 0].exp()

        def scores(self, outputs, n_outputs):
            return outputs.exp()

        def performance(self, true, predicted, n_targets):
            share = np.mean(abs(true - predicted) <= 1)
            return {"within_one": share, "within_one_low": math.nan, "within_one_high": math.nan}

    yield LogRate.name
    del KINDS[LogRate.name]


def test_a_third_kind_is_scored_saved_and_reported(log_rate):
    x, _, mask = dataset()[:]
    model, counts = nn.Sequential(nn.Flatten(), nn.Linear(24, 1)), torch.arange(12)
    everything = {"metric": "comprehensiveness", "fraction": 1}
    data = TensorDataset(x, counts, mask)
    xt.compare(model, data, "saliency", everything, output=log_rate, keep_attributions=True).save(
        "out"
    )

    results = xt.Results.load("out")
    rates, at_zero = (model(series).detach().exp().flatten() for series in (x, 0 * x))
    np.testing.assert_allclose(results.scores["predicted_count"], rates, rtol=1e-5)
    np.testing.assert_allclose(results.scores["value"], (rates - at_zero).abs(), atol=1e-5)
    share = float(((counts - rates).abs() <= 1).double().mean())
    assert results.performance()["within_one"].item() == share
    results.report("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert f"the model has share within one count {share:.2f}" in page
