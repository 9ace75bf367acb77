from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn import metrics as sklearn
from torch.utils.data import Subset
from xaitimesynth import metrics as peer

import xts_torch as xt
from tests.helpers import LOCALISATION, LOCALISATION_NAMES, dataset, every_metric, one, tied_maps
from xts_torch import metrics


def as_peer_dataset(mask):
    return {
        "X": np.zeros(mask.shape),
        "y": np.zeros(len(mask), int),
        "feature_masks": {
            f"class_0_feature_0_constant_dim{c}": mask[:, c] for c in range(mask.shape[1])
        },
        "metadata": {
            "n_samples": len(mask),
            "n_dimensions": mask.shape[1],
            "n_timesteps": mask.shape[2],
            "data_format": "channels_first",
        },
    }


@given(tied_maps())
def test_scikit_learn_agrees_with_ties(case):
    values, mask = case
    precision, area, p = (
        sklearn.average_precision_score(mask, values),
        sklearn.roc_auc_score(mask, values),
        mask.mean(),
    )
    assert one(metrics.average_precision_score, *case) == pytest.approx(precision, abs=1e-6)
    assert one(metrics.average_precision_score, *case, normalize=True) == pytest.approx(
        (precision - p) / (1 - p), abs=1e-5
    )
    assert one(metrics.auc_roc_score, *case) == pytest.approx(area, abs=1e-6)
    assert one(metrics.auc_roc_score, *case, normalize=True) == pytest.approx(
        2 * area - 1, abs=1e-6
    )


@given(tied_maps())
def test_linear_ties_equal_xaitimesynth_always(case):
    values, mask = case
    expected = peer.auc_pr_score(
        values[None, None], as_peer_dataset(mask[None, None]), normalize=True
    )
    assert one(metrics.auc_pr_score, *case, ties="linear", normalize=True) == pytest.approx(
        expected, abs=1e-5
    )


@given(tied_maps())
def test_auc_pr_equals_a_slow_davis_and_goadrich_curve(case):
    values, mask = case
    true, false, precisions = 0, 0, []
    for score in sorted(set(values), reverse=True):
        hits, misses = mask[values == score].sum(), (~mask[values == score]).sum()
        precisions += [
            (true + k) / (true + k + false + k * misses / hits) for k in range(1, hits + 1)
        ]
        true, false = true + hits, false + misses
    assert one(metrics.auc_pr_score, *case) == pytest.approx(
        np.trapezoid([precisions[0], *precisions], dx=1 / true), abs=1e-6
    )


@given(tied_maps(longest=6))
def test_rra_and_pointing_game_average_over_all_tie_orders(case):
    values, mask = case
    orders = [sorted(order, key=lambda i: -values[i]) for order in permutations(range(len(values)))]
    assert one(metrics.relevance_rank_accuracy, *case) == pytest.approx(
        np.mean([mask[o[: mask.sum()]] for o in orders])
    )
    assert one(metrics.pointing_game, *case) == pytest.approx(np.mean([mask[o[0]] for o in orders]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (name, {})
        for name in LOCALISATION_NAMES
        if name not in ("average_precision_score", "auprc", "aup", "aur")
    ]
    + [
        ("auc_pr_score", {"normalize": True}),
        ("auc_roc_score", {"normalize": True}),
        ("nac_score", {"ground_truth_only": False}),
    ],
)
def test_xaitimesynth_agrees_on_untied_maps(name, options):
    mask = dataset(n_dimensions=2)["mask"]
    maps = torch.rand(mask.shape) + 0.3 * mask
    for average in ("macro", "per_sample", "per_dimension", None):
        expected = getattr(peer, name)(
            maps.double().numpy(), as_peer_dataset(mask.numpy()), average=average, **options
        )
        ours = options | ({"ties": "linear"} if name == "auc_pr_score" else {})
        got = getattr(metrics, name)(maps, mask, scope="channel", average=average, **ours)
        assert got.flatten().tolist() == pytest.approx(
            list(expected.values()) if got.ndim else [expected], abs=1e-5
        )


@every_metric
@given(tied_maps(), st.randoms())
def test_position_never_matters_and_a_perfect_map_is_best(metric, case, random):
    values, mask = case
    order = random.sample(range(len(mask)), len(mask))
    score = one(metric, values, mask)
    assert one(metric, values[order], mask[order]) == pytest.approx(score, rel=1e-5, abs=1e-5)
    direction = -1 if metric in (metrics.mean_absolute_error, metrics.mean_squared_error) else 1
    if metric is not metrics.aup:  # its trapezoid from v = 0 holds a 0/1 map to (1 + p) / 2
        assert direction * (one(metric, mask, mask) - score) > -1e-5


@every_metric
def test_a_batch_equals_its_rows_in_any_type_and_layout(metric):
    mask = dataset(n_dimensions=2)["mask"]
    maps = torch.randint(-3, 4, mask.shape).float()
    scores = metric(maps, mask, average=None)
    same = partial(
        torch.testing.assert_close, expected=scores, check_dtype=False, atol=1e-5, rtol=1e-5
    )
    same(
        torch.stack([metric(a.view(1, -1), m.view(1, -1)) for a, m in zip(maps, mask, strict=True)])
    )
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64):
        same(got := metric(maps.to(dtype), mask.to(dtype), average=None))
        assert got.dtype.itemsize >= 4
    same(metric(maps.mT.contiguous(), mask.mT, average=None, data_format="channels_last"))
    same(metric(maps.repeat_interleave(2, -1)[..., ::2].requires_grad_(), mask, average=None))
    same(metric(maps.numpy()[..., ::-1], mask.numpy()[..., ::-1], average=None))
    assert metric(maps > 0, mask) == pytest.approx(metric((maps > 0).float(), mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_100_000_steps(dtype):
    mask = torch.rand(100_000) < 0.7
    values = (torch.rand(100_000) + 0.2 * mask).to(dtype)
    exact = values.double().numpy()
    assert one(metrics.auc_roc_score, values, mask) == pytest.approx(
        sklearn.roc_auc_score(mask, exact), abs=1e-5
    )
    assert one(metrics.average_precision_score, values, mask) == pytest.approx(
        sklearn.average_precision_score(mask, exact), abs=1e-5
    )
    for metric in LOCALISATION.values():
        assert one(metric, values, mask) == pytest.approx(one(metric, exact, mask), abs=1e-5)


def test_large_integers_and_tiny_floats_keep_their_order():
    for values in (
        np.array([2**40 + 1, 2**40]),
        np.array([1 + 1e-12, 1]),
        np.float32([2e-30, 1e-30]),
    ):
        assert (
            one(metrics.auc_roc_score, values, [1, 0])
            == one(metrics.pointing_game, values, [1, 0])
            == 1
        )
    assert one(metrics.nac_score, np.float32([2e-30, 1e-30]), [1, 0]) == pytest.approx(1)


@pytest.mark.parametrize("level", [0.0, 0.1, -7.0])
def test_a_constant_map_scores_chance(level):
    values, mask = np.full(30, level, "float32"), np.arange(30) < 6
    assert one(metrics.auc_pr_score, values, mask, normalize=True) == pytest.approx(0, abs=1e-6)
    assert one(metrics.auc_pr_score, values, mask, normalize=True, ties="linear") == pytest.approx(
        0.5
    )
    for metric in (
        metrics.relevance_rank_accuracy,
        metrics.pointing_game,
        metrics.relevance_mass_accuracy,
        metrics.average_precision_score,
    ):
        assert one(metric, values, mask) == pytest.approx(0.2)
    assert one(metrics.nac_score, values, mask) == 0


def test_negative_mass_counts_by_its_size():
    assert one(metrics.relevance_mass_accuracy, [2, -1], [1, 0]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("scope", ["sample", "channel"])
def test_a_class_and_a_channel_without_a_feature_are_left_out(scope):
    builder = (
        xt.TimeSeriesBuilder(10, 8, 2)
        .for_class(0)
        .for_class(1)
        .add_feature(xt.constant(1), 0, 0.5, dim=0)
    )
    data = builder.build()
    assert metrics.auc_pr_score(data["mask"], data, scope=scope) == 1
    for metric in LOCALISATION.values():
        assert torch.equal(
            metric(data["X"], data, scope=scope, average="per_sample").isnan(), data["y"] == 0
        )


def test_mass_in_a_wrong_channel_costs_only_in_sample_scope():
    maps, mask = [[[1, 0], [3, 0]]], [[[1, 0], [0, 0]]]
    assert metrics.relevance_mass_accuracy(maps, mask) == 0.25
    assert metrics.relevance_mass_accuracy(maps, mask, scope="channel") == 1


def test_selections_apply_to_whole_or_selected_attributions():
    data = dataset(n_dimensions=2)
    perfect = data["mask"].float()
    perfect[:, 0] = 1 - perfect[:, 0]
    for maps in (perfect, perfect[[1]], perfect[[1]][:, [1]]):
        assert metrics.auc_pr_score(maps, data, sample_indices=[1], dim_indices=[1]) == 1
    assert metrics.auc_pr_score(perfect[[5, 2]], Subset(data, [5, 2]), dim_indices=[-1]) == 1


def test_a_dataset_brings_its_layout_even_when_channels_equal_steps():
    builder = xt.TimeSeriesBuilder(4, 3, 4, data_format="channels_last").for_class(0)
    data = builder.add_feature(xt.constant(1), 0, 0.5, dim=[3]).build()
    scores = metrics.relevance_mass_accuracy(data["mask"], data, average="per_dimension")
    assert scores.nan_to_num(-1).tolist() == [-1, -1, -1, 1]
    with pytest.warns(UserWarning, match="xaitimesynth scores each alone"):
        metrics.relevance_mass_accuracy(data["mask"], data)
    with pytest.raises(ValueError, match="the dataset is channels_last"):
        metrics.relevance_mass_accuracy(data["mask"], data, data_format="channels_first")


MAPS, MASK = torch.rand(3, 2, 5), torch.rand(3, 2, 5) < 0.5


@pytest.mark.parametrize(
    ("maps", "mask", "options", "message"),
    [
        (MAPS.index_fill(0, torch.tensor([1]), torch.nan), MASK, {}, "NaN or infinity in sample 1"),
        (
            MAPS.index_fill(0, torch.tensor([2]), torch.inf),
            MASK,
            {"sample_indices": [2]},
            "in sample 2",
        ),
        (MAPS[:2], MASK, {}, "has 2 samples, and mask has 3"),
        (MAPS[:2], MASK, {"sample_indices": [0]}, "the mask's 3 or the 1 selected"),
        (MAPS.mT, MASK, {}, "same layout"),
        (MAPS[:, 0], MASK, {}, r"\(3, 1, 5\) and \(3, 2, 5\)"),
        (MAPS[0, 0], MASK[0, 0], {}, r"expected \(N, C, T\) or \(N, T\)"),
        (MASK, MAPS, {}, "swapped"),
        (MAPS, MASK, {"average": "mean"}, "unknown average"),
        (MAPS, MASK, {"average": "per_dimension", "scope": "sample"}, "needs scope='channel'"),
    ],
)
def test_bad_input(maps, mask, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.auc_pr_score(maps, mask, **options)


CLASSES = {
    "AUCPR": "auc_pr_score",
    "AveragePrecision": "average_precision_score",
    "AUCROC": "auc_roc_score",
    "RelevanceMassAccuracy": "relevance_mass_accuracy",
    "RelevanceRankAccuracy": "relevance_rank_accuracy",
    "PointingGame": "pointing_game",
    "NAC": "nac_score",
    "MeanAbsoluteError": "mean_absolute_error",
    "MeanSquaredError": "mean_squared_error",
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_torchmetrics_class_gives_the_mean_over_uneven_batches(name):
    mask = dataset(n_dimensions=2)["mask"]
    mask[0] = False
    maps, function = torch.rand(mask.shape), partial(LOCALISATION[CLASSES[name]], scope="channel")
    metric = getattr(metrics, name)(scope="channel", sync_on_compute=False).clone()
    metric.update(maps[:3], mask[:3])
    assert metric(maps[3:], mask[3:]) == pytest.approx(function(maps[3:], mask[3:]))
    assert metric.compute() == pytest.approx(function(maps, mask).item(), abs=1e-6)


@every_metric
def test_a_full_mask_has_no_score(metric):
    assert np.isnan(one(metric, np.float32([3, 1, 1, 2, 5, 5, 5]), np.ones(7)))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_noise_scores_near_chance_on_a_small_mask(size):
    maps = torch.rand(400, 1, 150)
    mask = (torch.arange(150) < size).expand_as(maps)
    assert metrics.auc_pr_score(maps, mask, normalize=True) == pytest.approx(0, abs=0.05)
