"""A failure costs only its own score."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dataset, noise, same, scores_of

pytestmark = pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")


def with_outlier():
    x = noise(8, 1, 24)
    x[3, 0, 5] = 10
    return TensorDataset(x, torch.arange(8) % 2, (torch.arange(24) < 4).expand(8, 1, 24))


def smooth(x):
    return x[:, 0, :4].sum(1)


def jumps(x):
    return smooth(x) + 20 * (x[:, 0, 5] > 9)


def lost(results):
    rows = results.scores[results.scores["value"].isna()]
    return set(zip(rows["sample"], rows["method"], rows["metric"], strict=True))


def raising(model, x, target):
    if x.max() > 9:
        raise ArithmeticError("too large")
    return x


@pytest.mark.parametrize(
    "method", ["integrated_gradients", raising, lambda model, x, target: x / (x < 9)]
)
def test_a_sample_that_a_method_cannot_serve(method):
    methods = {"picky": method, "saliency": "saliency"}
    results = xt.compare(jumps, with_outlier(), methods, ["rma", "ds_zero"], keep_attributions=True)
    assert lost(results) == {(3, "picky", "rma"), (3, "picky", "ds_zero")}
    assert "picky failed on 1 of 8 samples" in results.settings["warnings"][0]
    assert results.attributions["picky"].isfinite().flatten(1).all(1).sum() == 7
    assert results.importance("picky")["share"].sum() == pytest.approx(1)
    results.report("report.html")


def test_the_adapter_gives_that_sample_nan_and_the_others_their_maps():
    x = with_outlier().tensors[0]
    with pytest.warns(xt.ValidityWarning, match="1 of 8 maps hold NaN.*do not add up"):
        maps = xt.CaptumAdapter(jumps, "integrated_gradients").attribute(x, 1)
    others = torch.arange(8) != 3
    assert maps[3].isnan().all()
    same(maps[others], xt.CaptumAdapter(smooth, "integrated_gradients").attribute(x, 1)[others])


def test_a_method_that_fails_inside_a_metric_leaves_the_others():
    known = with_outlier().tensors[0]

    def only_the_data(model, x, target):
        if not torch.isin(x, known).all():
            raise KeyError("unknown series")
        return x

    results = xt.compare(
        smooth, with_outlier(), [only_the_data, "saliency"], ["rma", "max_sensitivity"]
    )
    assert lost(results) == {(k, "only_the_data", "max_sensitivity") for k in range(8)}
    assert (
        "the metric max_sensitivity of the method only_the_data" in results.settings["warnings"][0]
    )


def test_a_sample_on_whose_edits_the_model_is_nan():
    def model(x):
        return smooth(x).where((x[:, 0, 5] < 9) | (x[:, 0, :4] != 0).all(1), torch.nan)

    results = xt.compare(model, with_outlier(), "saliency", ["rma", "ds_zero"])
    assert lost(results) == {(3, "saliency", "ds_zero")}


class Cramped(nn.Sequential):
    def forward(self, x):
        if len(x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


def test_passes_are_halved_until_they_fit():
    model, methods = cnn(), ["integrated_gradients", "occlusion", "deep_lift", "smoothgrad"]
    cramped = Cramped(*model)
    for method in methods:
        same(scores_of(cramped, dataset(), method), scores_of(model, dataset(), method), 0.02)
    x = dataset()["X"]
    same(*(xt.CaptumAdapter(m, "saliency").attribute(x) for m in (cramped, model)))


@pytest.mark.usefixtures("blank_pictures")
def test_a_study_tries_again_after_running_out_of_memory():
    Path("hungry.py").write_text(
        "import os, torch\n"
        "def mine(model, x, target):\n"
        "    if os.path.exists('busy'):\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "    return x\n"
    )
    study = {"datasets": "cbf", "models": "mlp", "metrics": "rma", "training": {"max_epochs": 1}}
    study |= {"splits": {"train": 8, "val": 4, "test": 4}}
    study |= {"methods": ["saliency", {"function": "hungry.mine"}]}
    Path("busy").touch()
    assert len(lost(xt.run_study(study, out="out"))) == 4
    Path("busy").unlink()
    again = xt.run_study(study, out="out")
    assert np.isfinite(again.scores["value"]).sum() == 8
    assert not again.settings["warnings"]
