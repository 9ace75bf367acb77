import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

import xts_torch as xt
from tests.helpers import (
    METRIC_NAMES,
    ONE_SET,
    STUDY,
    Module,
    Transposed,
    cnn,
    dataset,
    mid_training,
    peak_tensor_bytes,
    same,
    scores_of,
    snapshot,
    trainer,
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
        elif name.startswith(("ds_", "degradation")):
            fill = name[3:] if name.startswith("ds_") else "zero"
            expected = metrics.degradation_score(
                model, x, maps, data, perturbation=fill, seed=3, average=None
            )
        else:
            function = getattr(metrics, functions.get(name, name.removesuffix("_norm") + "_score"))
            options = {"normalize": True} if name.endswith("_norm") else {}
            expected = function(maps, mask, average=None, **options)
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
        select="first",
        sign="abs",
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
        "start_at_one": False,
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
    assert set(xt.compare(model, TensorDataset(x, y), "random").scores["metric"]) == {"ds_donor"}
    assert list(xt.compare(model, data, "random").scores["metric"].unique()) == [
        "auc_pr_norm",
        "rma",
        "ds_donor",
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
    assert 0 < tensors[1] < 1.05 * tensors[0] + 9000 * 8  # each sample has its number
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
        ({"dataset": TensorDataset(dataset()["X"]), "target": "true"}, "needs labels"),
        ({"dataset": torch.utils.data.DataLoader(dataset())}, "map-style"),
        ({"device": "cuda:99"}, "not available.*device='cpu'"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xt.compare(cnn(), **{"dataset": dataset(), "methods": "random"} | changes)


def test_masks_that_are_all_empty_give_a_warning():
    x, y, mask = dataset()[:]
    with pytest.warns(xt.ValidityWarning, match="every mask is empty"):
        xt.compare(None, TensorDataset(x, y, torch.zeros_like(mask)), "random", "rma")
    with pytest.warns(xt.ValidityWarning, match="every mask is empty"):
        metrics.relevance_mass_accuracy(x, torch.zeros_like(mask))
    mask[0] = False
    assert not xt.compare(None, TensorDataset(x, y, mask), "random", "rma").settings["warnings"]


def test_too_many_samples_to_score_are_refused_at_once():
    with pytest.raises(MemoryError, match="Explain fewer with n_samples"):
        xt.compare(cnn(), dataset(10**12), "saliency", "rma")


def test_by_default_an_exact_map_keeps_its_sign():
    x = torch.randn(32, 1, 48)
    data = TensorDataset(x, (x.sum((1, 2)) > 0).long())
    found = xt.compare(lambda x: 0.5 * x[:, 0].sum(1), data, "integrated_gradients", "ds_zero")
    exact = x * x.sum((1, 2), keepdim=True).sign()
    expected = metrics.degradation_score(lambda x: 0.5 * x[:, 0].sum(1), x, exact)
    assert found.scores["value"].mean() == pytest.approx(expected.item(), abs=1e-4)
    assert expected > 0.7


def test_by_default_two_mirrored_classes_score_alike():
    x, y = 0.1 * torch.randn(64, 1, 40), torch.arange(64) % 2
    x[y == 1, 0, 10:20] += 1
    data = TensorDataset(x, y)
    results = xt.compare(lambda x: 12 * (x[:, 0, 10:20].mean(1) - 0.5), data, "saliency")
    first, second = results.summary(by="true_class")["mean"]
    assert 0.5 < first == pytest.approx(second, abs=0.05)


def test_the_callback_and_studies_take_the_options_of_compare():
    options = {"references": True, "select": "random", "batch_size": 5, "class_names": ["a", "b"]}
    callback = xt.AttributionCallback(metrics="rma", n_samples=4, keep_attributions=True, **options)
    trainer(callback).validate(Module(), torch.utils.data.DataLoader(dataset(), 4), verbose=False)
    study = xt.run_study(STUDY | {"datasets": ONE_SET, "n_samples": 4} | options)
    for settings in (callback.results.settings, study.settings["cells"][0]):
        assert "energy" in settings["references"]
        assert [settings[key] for key in list(options)[1:]] == list(options.values())[1:]
    assert callback.results.attributions["energy"].shape == (4, 1, 24)


def test_nothing_is_made_on_the_default_device():
    model, data = cnn(), dataset(4)
    methods = ["lime", "kernel_shap", "shapley_value_sampling", "occlusion", "integrated_gradients"]
    expected = xt.compare(model, data, methods, ["rma", "ds_zero"]).scores
    with torch.device("meta"):
        results = xt.compare(model, data, methods, ["rma", "ds_zero"], keep_attributions=True)
        results.plot_worst("lime", "rma")
    assert results.scores.equals(expected)
