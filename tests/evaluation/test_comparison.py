import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

import xts_torch as xt
from tests.helpers import (
    METRIC_NAMES,
    Transposed,
    cnn,
    dataset,
    mid_training,
    peak_tensor_bytes,
    same,
    scores_of,
    snapshot,
    with_decoys,
)
from xts_torch import metrics
from xts_torch.metrics.registry import METRICS


def values(results, metric):
    return results.scores.query("metric == @metric")["value"].tolist()


def test_every_name_gives_what_its_function_gives():
    model, data = cnn(2), with_decoys(7)
    x, y, mask = data[:]
    results = xt.compare(model, data, "saliency", METRIC_NAMES, batch_size=5, seed=3)
    maps = xt.CaptumAdapter(model, "saliency").attribute(x)
    unit = (maps - maps.amin((1, 2), True)) / (maps.amax((1, 2), True) - maps.amin((1, 2), True))
    functions = {
        **{name: name for name in ("auprc", "aup", "aur")},
        "rma": "relevance_mass_accuracy",
        "rra": "relevance_rank_accuracy",
        "pointing_game": "pointing_game",
        "mae": "mean_absolute_error",
        "mse": "mean_squared_error",
    }
    for name in METRIC_NAMES:
        if "method" in METRICS[name].needs:  # which have no function
            continue
        if name in ("comprehensiveness", "sufficiency", "cpd", "cpp"):
            expected = getattr(metrics, name)(model, x, maps, seed=3, average=None)
        elif name in ("sparseness", "complexity"):
            expected = getattr(metrics, name)(maps, average=None)
        elif name == "selectivity":
            expected = metrics.selectivity(maps, data, average=None)
        elif name.startswith("ds_"):
            expected = metrics.degradation_score(
                model, x, maps, data, perturbation=name[3:], seed=3, average=None
            )
        else:
            function = getattr(metrics, functions.get(name, name.removesuffix("_norm") + "_score"))
            options = {"normalize": True} if name.endswith("_norm") else {}
            expected = function(
                unit if name in ("mae", "mse") else maps, mask, average=None, **options
            )
        assert values(results, name) == pytest.approx(expected.tolist(), abs=1e-5), name
    first = results.scores.drop_duplicates("sample")
    assert list(first) == ["sample", "true_class", "predicted_class", "method", "metric", "value"]
    assert first["true_class"].tolist() == y.tolist()
    assert first["predicted_class"].tolist() == model.eval()(x).argmax(1).tolist()


def test_a_metric_scores_the_same_alone_as_among_others():
    names = ["auc_pr", "mae", "auc_pr_norm", "cpd", "ds_zero", "sufficiency", "rra", "cpp"]
    model, method = cnn(), {"method": "input_x_gradient", "sign": "signed"}
    together = xt.compare(model, dataset(), method, names)
    for name in names:
        same(values(together, name), scores_of(model, dataset(), method, name))


def test_scores_do_not_depend_on_batching_and_leave_no_trace():
    model, data = mid_training(cnn()), dataset()
    before = snapshot(model, data["X"])
    methods = ["random", {"method": "integrated_gradients", "baseline": "gaussian", "n_steps": 4}]
    whole, parts = (
        xt.compare(model, data, methods, ["rma", "ds_gaussian"], batch_size=size)
        for size in (None, 5)
    )
    pd.testing.assert_frame_equal(whole.scores, parts.scores, atol=1e-6)
    assert snapshot(model, data["X"]) == before


def test_labels_options_and_functions_are_used_and_recorded():
    def size(attributions, mask):
        return mask.sum((1, 2))

    model, data = cnn(), dataset()
    methods = {
        "short": {"method": "integrated_gradients", "n_steps": 3},
        "own": lambda model, x, target: x,
        "ready": xt.CaptumAdapter(model, "random"),
    }
    results = xt.compare(
        model,
        data,
        methods,
        [size, {"linear": {"metric": "auc_pr", "ties": "Linear"}}],
        n_samples=5,
    )
    own = results.scores.query("method == 'own'")
    assert own.query("metric == 'size'")["value"].tolist() == data[:5].mask.sum((1, 2)).tolist()
    assert own.query("metric == 'linear'")["value"].mean() == pytest.approx(
        metrics.auc_pr_score(data[:5].x.abs(), data[:5].mask, ties="linear")
    )
    assert (
        results.settings["methods"]["short"].items()
        >= {"n_steps": 3, "rule": "gausslegendre", "baseline": "zero", "sign": "abs"}.items()
    )
    assert results.settings["metrics"]["linear"] == {
        "metric": "auc_pr",
        "scope": "sample",
        "normalize": False,
        "ties": "linear",
    }
    assert results.settings["dataset"]["random_state"] == 0


def test_users_datasets_in_either_layout_with_or_without_masks():
    model, data = cnn(2), dataset(n_dimensions=2)
    x, y, mask = data[:]
    arguments = ([{"method": "occlusion", "window": 4, "stride": 4}], ["rma", "ds_mean"])
    expected = xt.compare(model, data, *arguments).scores
    arrays = list(zip(x.double().numpy(), y.tolist(), mask.numpy().astype(int), strict=True))
    for results in (
        xt.compare(model, arrays, *arguments),
        xt.compare(
            Transposed(model),
            TensorDataset(x.mT, y, mask.mT),
            *arguments,
            data_format="channels_last",
        ),
        xt.compare(
            Transposed(model),
            Subset(dataset(n_dimensions=2, data_format="channels_last"), range(12)),
            *arguments,
        ),
    ):
        pd.testing.assert_frame_equal(results.scores, expected, atol=1e-5)
    assert set(xt.compare(model, TensorDataset(x, y), "random").scores["metric"]) == {"ds_zero"}
    assert list(xt.compare(model, data, "random").scores["metric"].unique()) == [
        "auc_pr_norm",
        "rma",
        "ds_zero",
    ]


def test_a_dataset_that_augments_at_random_draws_privately():
    class Noisy(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.randn(1, 8) + np.random.rand(), index % 2

    model = mid_training(cnn())
    before = snapshot(model, torch.ones(1))
    assert xt.compare(model, Noisy(), "saliency").scores.equals(
        xt.compare(model, Noisy(), "saliency").scores
    )
    assert snapshot(model, torch.ones(1)) == before


def test_selectivity_without_a_decoy_says_so():
    with pytest.warns(xt.ValidityWarning, match="decoy, and this data has none"):
        results = xt.compare(None, dataset(), "random", "selectivity")
    assert results.scores["value"].isna().all()


def test_a_users_label_does_not_displace_a_reference():
    methods = {"energy": np.ones((12, 1, 24)), "random": "random"}
    board = xt.compare(None, dataset(), methods, "rma", references=True).leaderboard()
    assert dict(zip(board["method"], board["reference"], strict=True)) == {
        "energy": False,
        "energy_reference": True,
        "magnitude": True,
        "random": True,
    }


def test_the_progress_bar(capsys):
    xt.compare(cnn(), dataset(), "random", "rma", progress=True)
    assert "/12" in capsys.readouterr().err


def test_memory_grows_only_by_the_score_table():
    model, tensors, others, tables = cnn(), [], [], []
    for n in (1000, 10_000):

        def work(n=n):
            return xt.compare(
                model, dataset(n), ["saliency", "random"], ["rma", "auc_pr"], batch_size=500
            )

        tensors.append(peak_tensor_bytes(work))
        tracemalloc.start()
        scores = work().scores
        others.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        # As objects, so that the size is the same whether or not pandas finds pyarrow.
        tables.append(
            scores.astype({"method": object, "metric": object}).memory_usage(deep=True).sum()
        )
    assert 0 < tensors[1] < 1.05 * tensors[0]
    assert others[1] - others[0] <= tables[1] - tables[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": ["random", "salency"]}, r"methods\[1\]: .*nearest is 'saliency'"),
        ({"methods": ["random", "random"]}, "listed twice"),
        ({"methods": []}, "at least one method"),
        ({"methods": {"a": {"n_steps": 3}}}, "expected the key 'method'"),
        (
            {"methods": lambda model, x, target: x / 0},
            "attributions of <lambda>: NaN or infinity in sample 0",
        ),
        ({"metrics": [{"metric": "rma", "normalize": True}]}, "unknown option 'normalize'"),
        ({"metrics": [lambda maps, mask: maps.sum()]}, "one value per sample"),
        ({"dataset": TensorDataset(*dataset()[:][:2]), "metrics": "rma"}, "needs masks"),
        ({"dataset": TensorDataset(*dataset()[:]), "metrics": "ds_background"}, "needs the twins"),
        ({"dataset": TensorDataset(dataset()["X"])}, "expected each sample"),
        ({"dataset": torch.utils.data.DataLoader(dataset())}, "map-style"),
        ({"device": "cuda:99"}, "not available.*device='cpu'"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xt.compare(cnn(), **{"dataset": dataset(), "methods": "random"} | changes)


@pytest.mark.parametrize(
    ("value", "words"), [(True, "covers every point"), (False, "every mask is empty")]
)
def test_masks_that_make_a_metric_meaningless_give_a_warning(value, words):
    x, y, mask = dataset()[:]
    with pytest.warns(xt.ValidityWarning, match=words):
        xt.compare(None, TensorDataset(x, y, torch.full_like(mask, value)), "random", "rma")
    with pytest.warns(xt.ValidityWarning, match=words):
        metrics.relevance_mass_accuracy(x, torch.full_like(mask, value))
    mask[0] = False
    assert not xt.compare(None, TensorDataset(x, y, mask), "random", "rma").settings["warnings"]


def test_too_many_samples_to_score_are_refused_at_once():
    with pytest.raises(MemoryError, match="Explain fewer with n_samples"):
        xt.compare(cnn(), dataset(10**12), "saliency", "rma")
