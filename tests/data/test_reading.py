"""Users' own datasets, as `compare` reads them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dataset, dicts, same, scores_of, task

X, Y, MASK = dataset()[:]
ONE_HOT = torch.eye(2)[Y]


@pytest.mark.parametrize(
    "data",
    [
        dicts(x=X, y=Y, mask=MASK),
        dicts(x=X.numpy(), y=Y.tolist(), mask=MASK.numpy(), note=["text"] * 12, length=[24] * 12),
        TensorDataset(X, ONE_HOT, MASK),
        list(zip(X, ONE_HOT.long().tolist(), MASK, strict=True)),
        TensorDataset(X, Y[:, None].float(), MASK),
        Subset(Subset(dataset(), torch.arange(12)), range(12)),
    ],
)
def test_every_form_gives_the_same(data):
    model = cnn()
    got, expected = (xt.compare(model, d, "saliency").scores for d in (data, dataset()))
    assert got.equals(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(X, Y, torch.arange(12)), "third item.*such as an index"),
        (TensorDataset(X, Y + 0.5), "output='regression'"),
        (TensorDataset(X, torch.ones(12, 3)), "multi-label"),
        (list(zip(X, ["walk", "run"] * 6, strict=True)), "labels are text, such as 'walk'"),
        (dicts(series=X, y=Y), r"needs the key 'x', and has \['series', 'y'\]"),
        (dicts(x=X, y=Y, length=[25] * 12), "length: expected 1 to 24 steps, got 25"),
        ([(X[0], 0), (X[1, :, :9], 1)], "Pad series of unequal length"),
        ("train.npz", "got the name 'train.npz'"),
        (Path("train.npz"), "got the name 'train.npz'"),
        ((X, Y), r"TensorDataset\(x, y, mask\); got tuple"),
    ],
)
def test_bad_datasets(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xt.compare(cnn(), data, "saliency")


def test_an_audit_says_what_it_needs():
    with pytest.raises(TypeError, match=r"needs a SyntheticTSDataset.*got TensorDataset"):
        xt.audit(TensorDataset(X, Y))


def test_the_true_class_can_be_the_target():
    model = cnn()
    maps = xt.CaptumAdapter(model, "saliency").attribute(X, Y)
    expected = xt.metrics.degradation_score(model, X, maps, MASK, target=Y, average=None)
    same(scores_of(model, dataset(), target="true"), expected)
    assert not np.allclose(scores_of(model, dataset()), expected)


def test_selections_from_sorted_data():
    labels = torch.tensor([0] * 60 + [1] * 38 + [2] * 2)
    model, data = cnn(1, 3), TensorDataset(torch.randn(100, 1, 8), labels)
    whole = xt.compare(model, data, "random", "ds_zero").scores

    def chosen(select, seed=0):
        results = xt.compare(
            model, data, "random", "ds_zero", n_samples=11, select=select, seed=seed
        )
        assert not results.settings["warnings"]
        return results.scores

    assert xt.compare(model, data, "random", "ds_zero", n_samples=11).scores.equals(
        chosen("stratified")
    )
    assert chosen("stratified")["true_class"].value_counts().to_dict() == {0: 6, 1: 4, 2: 1}
    for select in ("random", "stratified"):
        scores = chosen(select)
        same(scores["value"], whole["value"][scores["sample"]])
        assert scores.equals(chosen(select))
        assert set(scores["sample"]) != set(chosen(select, seed=1)["sample"])


def test_a_stratified_choice_spans_the_targets_of_a_regression():
    data = TensorDataset(torch.randn(100, 1, 8), torch.arange(100.0))
    results = xt.compare(
        cnn(1, 1), data, "random", n_samples=5, select="stratified", output="regression"
    )
    assert results.scores["true_value"].tolist() == [10, 30, 50, 70, 90]


def test_a_subset_records_its_rows_and_its_dataset():
    first, second = (
        xt.compare(None, Subset(dataset(), rows), "random", "rma").settings["dataset"]
        for rows in ([3, 1], [1, 3])
    )
    assert first["of"] == xt.compare(None, dataset(), "random").settings["dataset"]
    assert first["indices"] != second["indices"]


def test_a_subclass_is_read_through_its_own_methods():
    class Doubled(xt.SyntheticTSDataset):
        def __getitem__(self, index):
            x, y, _ = super().__getitem__(index)
            return xt.Sample(2 * x, y, self.masks(index))

        def masks(self, index):
            return ~super().masks(index)

    data = Subset(Doubled(task(), 12, seed=0), range(12))
    results = xt.compare(None, data, "magnitude", "rma", keep_attributions=True)
    assert torch.equal(results.attributions["magnitude"], 2 * X.abs())
    same(xt.metrics.relevance_mass_accuracy(X, data), xt.metrics.relevance_mass_accuracy(X, ~MASK))


@pytest.mark.parametrize(
    "note",
    [
        lambda k: [k, 20 * k, 20 * k + 20],
        lambda k: torch.tensor([20 * k, 20 * k + 20]),
        lambda k: f"file {k}",
        lambda k: {"subject": k},
    ],
)
def test_a_third_item_that_cannot_be_a_mask_is_passed_over(note):
    model, pairs = cnn(), [(x, k % 2) for k, x in enumerate(X)]
    same(scores_of(model, [(*p, note(k)) for k, p in enumerate(pairs)]), scores_of(model, pairs))


def test_the_key_lengths_marks_the_padding_too():
    samples = [{"x": X[0], "y": 1, "mask": torch.arange(24)[None] < 5, "lengths": 10}] * 2
    same(scores_of(lambda x: x[:, 0].sum(1), samples, "saliency", "rma"), [0.5, 0.5])
