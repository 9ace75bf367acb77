import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from tests.helpers import Transposed, Watched, cnn, dataset, generator_states, same
from xts_torch import Predictor
from xts_torch.core.fills import FILLS, FROM_POOL, fill_values
from xts_torch.core.streams import Stream
from xts_torch.metrics import DegradationScore, degradation_score, perturbation_curves


@pytest.fixture
def case():
    data = dataset(6, n_dimensions=2)
    model = cnn(2).eval()
    model[-1].weight.data *= 10
    return model, data["X"], torch.randn(6, 2, 24), data


@torch.no_grad()
def slow_curves(model, x, relevance, fill, counts, target=None):
    """The paper's procedure for one sample, one forward pass at a time."""
    target = model(x[None]).argmax() if target is None else target
    order = relevance.flatten().argsort(descending=True)
    curves = []
    for points in (order, order.flip(0)):
        curves.append([])
        for count in counts:
            changed = x.flatten().clone()
            changed[points[:count]] = fill.flatten()[points[:count]]
            curves[-1].append(model(changed.view(1, *x.shape)).softmax(1)[0, target].item())
    return np.array(curves)


def slow_scores(model, x, maps, fills, budgets, **options):
    curves = (
        slow_curves(model, *row, range(1, m + 1), **options)
        for *row, m in zip(x, maps, fills, budgets, strict=True)
    )
    return pytest.approx([(lerf - morf).mean() for morf, lerf in curves], abs=1e-5)


def fill(name, x, seed=0):
    stream = Stream.for_rows(torch.arange(len(x)), seed).fork("fill")
    return fill_values(name, x, stream, seed)


@pytest.mark.parametrize("name", [name for name in FILLS if name not in FROM_POOL])
def test_every_fill_agrees_with_a_loop_over_the_equation(case, name):
    model, x, maps, data = case
    budgets = data["mask"].sum((1, 2)).tolist()
    values = data.background(slice(None)) if name == "background" else fill(name, x)
    got = degradation_score(
        model, x, maps, data, perturbation=name, average="per_sample", batch_size=4
    )
    assert len(set(budgets)) > 2
    assert got.tolist() == slow_scores(model, x, maps, values, budgets)


def test_fills_are_what_their_names_say():
    x = torch.randn(40, 2, 50) * 2 + 1
    low, high = x.aminmax(dim=-1, keepdim=True)
    windows = [x[..., max(0, t - 4) : t + 1].mean(-1) for t in range(50)]
    expected = {
        "zero": 0 * x,
        "mean": x.mean(-1, keepdim=True) + 0 * x,
        "opposite": -x,
        "inverse": high - x,
        "subsequence_mean": torch.stack(windows, -1),
    }
    for name, values in expected.items():
        torch.testing.assert_close(fill(name, x), values)
    assert stats.kstest(fill("gaussian", x).flatten(), "norm").pvalue > 1e-3
    assert (
        stats.kstest(((fill("uniform", x) - low) / (high - low)).flatten(), "uniform").pvalue > 1e-3
    )
    fixed = fill("fixed_uniform", x)
    assert len(fixed.unique(dim=0)) == 1
    assert stats.kstest(fixed[0].flatten(), "uniform").pvalue > 1e-3
    assert not torch.equal(fixed, fill("fixed_uniform", x, seed=1))


def test_numbers_tensors_and_functions_as_fills(case):
    model, x, maps, _ = case
    for given, values in [
        (0.5, 0 * x + 0.5),
        (x.flip(0), x.flip(0)),
        (x[0].numpy(), x[[0] * 6]),
        (torch.Tensor.sin_, x.sin()),
    ]:
        got = degradation_score(
            model, x, maps, perturbation=given, n_points=5, average=None, batch_size=4
        )
        assert got.tolist() == slow_scores(model, x, maps, values, [5] * 6)


@pytest.mark.parametrize(
    ("options", "m"), [({}, 24), ({"n_points": 48}, 48), ({"fraction": 0.25}, 12)]
)
def test_budgets_and_a_chosen_target(case, options, m):
    model, x, maps, _ = case
    got = degradation_score(model, x, maps, target=np.ones((6, 1)), average=None, **options)
    assert got.tolist() == slow_scores(model, x, maps, 0 * x, [m] * 6, target=1)


def test_steps_are_weighted_by_the_points_they_add(case):
    model, x, maps, _ = case
    morf, lerf = slow_curves(model, x[0], maps[0], 0 * x[0], [4, 8, 10])
    got = degradation_score(model, x, maps, n_points=10, step_size=4, average=None)
    assert got[0] == pytest.approx(np.average(lerf - morf, weights=[4, 4, 2]), abs=1e-5)


def test_curves_begin_clean_and_end_at_each_budget(case):
    model, x, maps, data = case
    curves = perturbation_curves(model, x, maps, data, batch_size=2)
    for i, m in enumerate(data["mask"].sum((1, 2)).tolist()):
        expected = slow_curves(model, x[i], maps[i], 0 * x[i], range(m + 1))
        np.testing.assert_allclose(
            torch.stack([curves.morf[i], curves.lerf[i]])[:, : m + 1], expected, atol=1e-5
        )
        assert curves.morf[i, m + 1 :].isnan().all()
        assert curves.n_points[i, -1] == m


def test_a_sample_with_an_empty_mask_is_scored_as_one_without_a_mask(case):
    model, x, maps, data = case
    mask = data["mask"]
    mask[2] = False
    scores = degradation_score(model, x, maps, mask, average="per_sample")
    same(scores[2], degradation_score(model, x, maps, average=None)[2])
    assert degradation_score(model, x, maps, mask) == pytest.approx(scores.nanmean())
    assert degradation_score(model, x, maps, n_points=0).isnan()


@pytest.mark.parametrize("cap", [1, 7, 1000])
def test_no_pass_exceeds_the_cap_and_none_is_padding(case, cap):
    model, x, maps, data = case
    watched = Watched(model)
    degradation_score(Predictor(watched, incremental=False), x, maps, data, batch_size=cap)
    assert max(watched.rows) <= cap
    probes = Watched(model)
    degradation_score(probes, x, maps, n_points=0, batch_size=cap)
    assert sum(probes.rows) <= len(x) + 16
    assert sum(watched.rows) == sum(probes.rows) + 2 * data["mask"].sum()


def test_ties_and_noise_follow_the_sample_not_the_batch_or_layout(case):
    model, x, maps, _ = case
    maps, options, before = (
        maps > 0,
        {"perturbation": "gaussian", "average": None},
        generator_states(),
    )
    whole = degradation_score(model, x, maps, **options)
    shard = degradation_score(
        model, x[[4, 1]], maps[[4, 1]], sample_ids=[4, 1], batch_size=3, **options
    )
    torch.testing.assert_close(shard, whole[[4, 1]])
    torch.testing.assert_close(
        degradation_score(Transposed(model), x.mT, maps.mT, data_format="channels_last", **options),
        whole,
    )
    assert not torch.allclose(degradation_score(model, x, maps, seed=1, **options), whole)
    assert generator_states() == before
    metric = DegradationScore(perturbation="gaussian")
    metric.update(model, x[:2], maps[:2])
    metric.update(model, x[2:], maps[2:])
    assert metric.compute() == pytest.approx(whole.mean().item(), abs=1e-6)


def test_a_constant_map_earns_nothing_from_position():
    x = torch.full((2000, 10), 5.0)
    assert abs(degradation_score(lambda x: x[:, 0], x, torch.ones_like(x))) < 0.02


def test_probabilities_and_single_outputs_agree_with_logits(case):
    model, x, maps, _ = case
    expected = degradation_score(model, x, maps, average=None)

    def logit(x):
        return model(x).diff()[:, 0]

    for other, output in [
        (nn.Sequential(model, nn.Softmax(1)), "probabilities"),
        (logit, "logits"),
        (lambda x: logit(x).sigmoid(), "probabilities"),
    ]:
        torch.testing.assert_close(
            degradation_score(other, x, maps, output=output, average=None), expected
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturbation": "background"}, "needs a SyntheticTSDataset as `mask`"),
        ({"perturbation": "gausian"}, "nearest is 'gaussian'"),
        ({"perturbation": torch.ones(5)}, "do not broadcast"),
        ({"perturbation": float("nan")}, "finite"),
        ({"n_points": 49}, "at most the 48 points"),
        ({"n_points": 2, "fraction": 0.5}, "got both"),
        ({"step_size": 0}, "step_size"),
        ({"target": 2}, r"classes 0\.\.1"),
        ({"output": "probabilities"}, r"outside \[0, 1\]"),
        ({"mask": torch.ones(5, 2, 24)}, "mask and x must have the same"),
    ],
)
def test_bad_input(case, options, message):
    with pytest.raises(ValueError, match=message):
        degradation_score(*case[:3], **options)


def test_a_dataset_without_ground_truth_is_no_mask(case):
    with pytest.raises(TypeError, match="got TensorDataset"):
        degradation_score(*case[:3], torch.utils.data.TensorDataset(*case[3][:]))
