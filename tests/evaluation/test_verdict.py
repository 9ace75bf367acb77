"""The verdict and the importances, on models whose truth is known."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import same


def recorded(model, *shape):
    x = torch.randn(*shape)
    return xt.RecordedTSDataset(x, model(x) > 0)


def first_steps(x):
    return 6 * x[:, 0, :4].mean(1)


def faithfulness_of(results, method):
    rows = results.scores.query("metric == 'faithfulness' and method == @method")
    return rows["value"].to_numpy()


@pytest.mark.parametrize("metric", ["sparseness", "runtime", "max_sensitivity"])
def test_a_metric_that_any_map_can_win_names_no_method(metric):
    data = recorded(first_steps, 16, 1, 12)
    results = xt.compare(first_steps, data, "input_x_gradient", [metric, "ds_donor"])
    assert results.verdict(metric).best is None
    assert results.verdict().best == "input_x_gradient"


@pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")
@pytest.mark.parametrize("output", ["logits", "regression"])
@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_is_constant_up_to_rounding_is_not_trusted(output, seed):
    def model(x):
        return (x - x.mean(-1, keepdim=True)).sum((1, 2))

    data = xt.RecordedTSDataset(torch.randn(60, 1, 16), None)
    verdict = xt.assess(model, data, seed=seed, output=output).verdict()
    assert not verdict.trusted
    assert output == "logits" or verdict.best is None


def test_a_lead_must_be_large_enough_to_matter():
    def model(x):
        return first_steps(x) / 1000

    results = xt.assess(model, recorded(model, 60, 1, 24), "input_x_gradient")
    lead = faithfulness_of(results, "input_x_gradient") - faithfulness_of(results, "random")
    assert lead.mean() > 3 * lead.std() / len(lead) ** 0.5
    assert not results.verdict().trusted


def test_a_contribution_is_preferred_to_a_gradient_that_it_ties_with():
    def model(x):
        return 6 * x[:, 0, 3]

    results = xt.assess(model, recorded(model, 60, 1, 24), ["saliency", "halving"])
    assert (results.verdict().best, results.verdict().tied) == ("halving", ["saliency"])


def test_the_verdict_begins_with_the_accuracy_of_a_weak_model():
    data = xt.RecordedTSDataset(torch.randn(60, 1, 12), torch.arange(60) % 2)
    assert xt.assess(first_steps, data).verdict().text.startswith("Weak model: the model has acc")


@pytest.mark.parametrize("method", ["saliency", "smoothgrad", "halving", "occlusion_typical"])
def test_importance_does_not_depend_on_a_channels_unit(method):
    unit = torch.tensor([[1.0], [500]])

    def model(x):
        return 4 * (x / unit)[..., 5:9].mean(2).sum(1)

    data = xt.RecordedTSDataset(torch.randn(150, 2, 24) * unit, None)
    same(
        xt.assess(model, data, method, n_samples=None).importance(method)["share"], [0.5] * 2, 0.08
    )


@pytest.mark.parametrize(
    "method", ["shapley_typical", "shapley_value_sampling", {"method": "lime", "segment": 6}]
)
def test_importance_does_not_depend_on_a_segments_length(method):
    def model(x):
        return 3 * (x[:, 0, 0] + x[:, 1, -1])

    results = xt.assess(model, recorded(model, 150, 2, 61), {"m": method}, n_samples=None)
    same(results.importance("m")["share"], [0.5, 0.5], 0.08)


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_capped_regression_has_donors(sign):
    def model(x):
        return sign * x[:, 0, 4:8].mean(1).clamp(max=-0.3)

    x = torch.randn(100, 1, 12)
    results = xt.assess(model, TensorDataset(x, model(x)), "saliency", output="regression")
    assert np.isfinite(faithfulness_of(results, "saliency")).all()


def test_a_large_pool_holds_a_rare_predicted_class():
    x = torch.randn(30_000, 1, 8) / 10
    x[20_000] += 2
    results = xt.assess(lambda x: 5 * (x.mean((1, 2)) - 1), TensorDataset(x), "saliency")
    assert np.isfinite(faithfulness_of(results, "saliency")).all()


@pytest.mark.parametrize("domain", ["time", "frequency"])
def test_each_label_of_assess_names_a_method_that_gives_the_same_map(domain):
    def model(x):
        return first_steps(x).tanh()

    x = torch.randn(20, 1, 24)
    results = xt.assess(model, TensorDataset(x), domain=domain)
    assert len(results.attributions) == 10
    for name, maps in results.attributions.items():
        same(xt.CaptumAdapter(model, name).attribute(x, domain=domain), maps)
    assert (
        "class -1"
        not in str(results) + results.plot_worst("halving", "faithfulness").axes[0].get_title()
    )


def test_a_default_that_takes_too_many_passes_is_left_out():
    results = xt.assess(first_steps, recorded(first_steps, 8, 12, 24))
    assert "shapley_typical" not in results.attributions
    assert "1,728 times" in str(results)


def test_a_map_of_the_event_beats_a_map_of_its_whole_channel():
    y, event = torch.arange(20) % 2, torch.zeros(20, 8, 400)
    for row in range(20):
        event[row, 2, 18 * row : 18 * row + 15] = 1
    x = event * (2 * y - 1).view(-1, 1, 1) + torch.randn(20, 8, 400) / 20
    channel = event.amax(2, keepdim=True).expand_as(x)
    maps = {"event": event + channel, "channel": channel}
    results = xt.compare(lambda x: x[:, 2].sum(1) / 4, TensorDataset(x, y), maps, "faithfulness")
    assert (
        faithfulness_of(results, "event").mean() > faithfulness_of(results, "channel").mean() + 0.1
    )


def test_in_frequency_a_donor_lends_its_phase():
    tone = torch.sin(2 * torch.pi * 5 * torch.arange(48) / 48)
    x = torch.randn(30, 1, 48) / 10 + torch.tensor([-1, 1]).repeat(15).view(-1, 1, 1) * tone
    results = xt.assess(lambda x: (x[:, 0] * tone).sum(1), TensorDataset(x), domain="frequency")
    best = results.verdict().best
    assert faithfulness_of(results, best).mean() > 0.9
    assert (results.attributions["halving"].argmax(-1) == 5).all()


@pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")
def test_the_map_of_an_empty_bin_does_not_follow_rounding():
    x, weights = torch.sin(torch.arange(64) * torch.pi / 8 + 0.3)[None, None], torch.randn(64)
    adapter = xt.CaptumAdapter(lambda x: x[:, 0] @ weights, "saliency")
    same(*(adapter.attribute(x * k, domain="frequency") for k in (1, 1 + 2**-20)), 1e-4)
