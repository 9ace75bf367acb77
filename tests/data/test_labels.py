"""A mark for "no label" is never a class, and channels go by their names."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import CARD, noise, same, scores_of
from xts_torch import RecordedTSDataset
from xts_torch.study.datasets import RecordedTask


def accuracy(model, data, **options):
    results = xt.compare(model, data, "random", "sparseness", **options)
    return results.performance()["accuracy"].item()


@pytest.mark.parametrize("mark", [-1, -100, np.nan, "NA"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_steps_without_a_label_are_not_scored(mark, n_classes):
    x = noise(8, n_classes, 16)
    x[:, 2:] -= 9  # so the third class never occurs
    y = x.argmax(1).numpy().astype(object)
    y[:, 12:] = mark
    data = RecordedTSDataset(x, y)
    assert (data.classes, data["y"][:, 12:].unique().tolist()) == ([0, 1], [-1])
    assert accuracy(lambda x: x, data, output="per_step") == 1


def test_minus_one_may_be_a_class():
    y = np.tile([-1, 1, 0, 1], (3, 1))
    assert RecordedTSDataset(noise(3, 1, 4), np.where(y, y, 1)).classes == [-1, 1]
    assert RecordedTSDataset(noise(3, 1, 4), y, classes=[-1, 0, 1]).classes == [-1, 0, 1]
    assert RecordedTSDataset(noise(4, 1, 4), y[0]).classes == [-1, 0, 1]


@pytest.mark.parametrize("rule", ["uniform", "last", "majority", "max"])
def test_a_window_without_a_label_is_dropped(rule):
    frame = pd.DataFrame({"v": range(12), "stage": [0] * 4 + [-1] * 4 + [1] * 4})
    data = RecordedTSDataset.from_frame(
        frame, channels="v", label="stage", window=4, window_label=rule
    )
    assert (data.classes, data["y"].tolist(), data.n_dropped) == ([0, 1], [0, 1], 1)


@pytest.mark.parametrize("mark", ["NA", "#N/A", "n/a", ""])
@pytest.mark.parametrize("others", [["walk", "run"], [21, 35]])
def test_a_missing_label_is_no_class(mark, others):
    pd.DataFrame({"t0": 1, "t1": 2, "label": [*others, mark]}).to_csv("own.csv", index=False)
    with pytest.raises(ValueError, match=r"line 4.*missing"):
        RecordedTSDataset.from_file("own.csv")


def test_na_is_a_class_if_it_is_listed():
    assert RecordedTSDataset(noise(2, 1, 4), ["NA", "EU"], classes=["EU", "NA"])["y"].tolist() == [
        1,
        0,
    ]


@pytest.mark.cuda
def test_labels_may_be_a_list_of_tensors_on_a_device():
    assert RecordedTSDataset(noise(4, 1, 8), list(torch.arange(4).to(CARD) % 2)).classes == [0, 1]


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3], [2, 5, 9]])
@pytest.mark.parametrize("kind", [RecordedTSDataset, TensorDataset])
def test_an_estimator_settles_the_labels_of_data_that_lacks_some(labels, kind):
    column = torch.arange(30) % 3
    x, y = noise(30, 8) + 9 * column[:, None], torch.tensor(labels)[column]
    estimator = LogisticRegression().fit(x.numpy(), y.numpy())
    for lacking in range(3):
        assert accuracy(estimator, kind(x[column != lacking], y[column != lacking])) == 1


def test_two_data_sets_are_matched_by_their_channel_names():
    def model(x):
        return 9 * x[:, 0].mean(1) + 0.2 * (x[:, 1].mean(1) - 100)

    x = noise(80, 2, 24) + torch.tensor([[0], [100]])
    test = RecordedTSDataset(x[:40], model(x[:40]) > 0, channel_names=["a", "b"])
    plain, turned, other = (
        RecordedTSDataset(series, model(x[40:]) > 0, channel_names=names)
        for series, names in (
            (x[40:], ["a", "b"]),
            (x[40:].flip(1), ["B", "A"]),
            (x[40:], ["a", "c"]),
        )
    )
    methods = ["saliency", "augmented_occlusion"]
    same(*(scores_of(model, test, methods, "faithfulness", donors=k) for k in (plain, turned)))
    same(
        *(
            xt.explain(model, x[0], donors=k, channel_names=["a", "b"]).attribution
            for k in (plain, turned)
        )
    )
    same(RecordedTask.of(test, turned).test["X"], plain["X"])
    with pytest.raises(ValueError, match="expected the channels 'a' and 'b', got 'a' and 'c'"):
        scores_of(model, test, "saliency", "faithfulness", donors=other)
