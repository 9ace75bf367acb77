"""`faithfulness` and donors, against plain rewrites of their definitions."""

import numpy as np
import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import Masked, Recurrent, cnn, dicts, same, scores_of
from xts_torch.metrics import faithfulness
from xts_torch.models import FCN


def spread_out(network, x):
    """Centre and widen the logits, so that both classes occur and edits matter."""
    with torch.no_grad():
        logits = network.eval()(x)
        head = [m for m in network.modules() if isinstance(m, nn.Linear)][-1]
        head.bias -= logits.mean(0)
        for values in (head.weight, head.bias):
            values /= logits.std(0).mean()
    return network


@torch.no_grad()
def plain(model, x, donors, relevance, regression):
    """The definition, for one sample. The sizes take the `donors` in turn."""
    n_channels, n_steps = x.shape
    target = model(x[None])[0].argmax()

    def p(series):
        out = model(series[None])[0]
        return float(out[0] if regression else out.softmax(0)[target])

    gaps, half = [], n_channels * n_steps / 2
    for turn, k in enumerate(sorted({round(half ** (i / 9)) for i in range(10)})):
        donor, n = donors[turn % len(donors)], n_steps // max(1, min(k // 4, n_steps // 12))
        cells = [
            (c, [t for t in range(n_steps) if t * n // n_steps == cell])
            for c in range(n_channels)
            for cell in range(n)
        ]
        cells.sort(key=lambda cell: -relevance[cell[0], cell[1]].mean())
        j, effects = max(1, round(k * n / n_steps)), []
        for chosen in (cells[:j], cells[-j:]):
            alone, without = donor.clone(), x.clone()
            for c, steps in chosen:
                alone[c, steps], without[c, steps] = x[c, steps], donor[c, steps]
            effects.append((p(alone) - p(without)) / 2)
        gaps.append((effects[0] - effects[1]) * (np.sign(p(x) - p(donor)) if regression else 1))
    return np.mean(gaps)


@pytest.mark.parametrize(
    ("network", "n_channels", "n_steps", "regression"),
    [
        (lambda c: FCN(c, 3, n_filters=4), 1, 200, False),
        (lambda c: FCN(c, 2, n_filters=4), 2, 131, False),
        (Recurrent, 2, 7, False),
        (lambda c: cnn(c, 1), 1, 29, True),
    ],
)
def test_the_score_follows_its_definition(network, n_channels, n_steps, regression):
    x, maps = torch.randn(2, 9, n_channels, n_steps).double()
    model = spread_out(network(n_channels).double(), x)
    outputs = model(x).detach()
    order = outputs[:, 0].argsort()
    if regression:  # of this pool, only the highest lies above the median
        pool, rows = order[[-2, -1]], order[:2]
    else:
        pool, rows = order[-1:], order[:2]
        assert (outputs[rows].argmax(1) != outputs[pool].argmax(1)).all()
    expected = [plain(model, x[row], x[pool[-1:]], maps[row], regression) for row in rows]
    options = {"donors": x[pool], "output": "regression" if regression else "logits"}
    data = dicts(x=x[rows], y=[0, 0])
    found = scores_of(model, data, {"own": maps[rows]}, "faithfulness", sign="auto", **options)
    same(found, expected, 1e-7)
    same(faithfulness(model, x[rows], maps[rows], average=None, **options), expected, 1e-7)


def test_the_sizes_take_the_donors_in_turn():
    x, maps = torch.randn(2, 3, 2, 60).double()
    x[0] += 1
    x[1:] -= 1

    def model(x):
        return torch.stack([level(x), -level(x)], 1)

    found = faithfulness(model, x[:1], maps[:1], donors=x[1:], n_donors=2).item()
    either = [plain(model, x[0], x[order], maps[0], False) for order in ([1, 2], [2, 1])]
    assert min(abs(found - value) for value in either) < 1e-9 < abs(either[0] - either[1])


def test_a_constant_map_scores_zero_on_average():
    x = torch.randn(600, 1, 24)
    scores = faithfulness(lambda x: 5 * x[:, 0, 0], x, torch.ones_like(x), average=None)
    assert scores.abs().mean() > 0.05
    assert scores.mean().abs() < 3 * scores.std() / len(x) ** 0.5


def test_scores_depend_on_neither_the_batch_nor_its_size():
    x, pool = torch.randn(2, 10, 2, 40)
    model, data = spread_out(FCN(2, 2, n_filters=4), x), dicts(x=x, y=[0] * 10)
    methods = [
        "contrast",
        {"method": "shapley_value_sampling", "baseline": "donor", "n_samples": 2},
        "integrated_gradients_typical",
    ]
    options = {"donors": pool, "n_donors": 2}
    whole = scores_of(model, data, methods, ["faithfulness"], **options)
    same(scores_of(model, data, methods, ["faithfulness"], batch_size=3, **options), whole)
    same(scores_of(model, data[:4], methods, ["faithfulness"], **options), whole[:12])


def level(x):
    return x.mean((1, 2))


def test_donors_are_of_another_class_and_independent_of_those_that_score():
    x = torch.arange(-20, 20.0).add(0.5).view(-1, 1, 1).expand(-1, 1, 4)
    maps = xt.CaptumAdapter(level, "contrast", n_donors=1).attribute(x)[:, 0, 0]
    for_methods = x[:, 0, 0] - maps * x[:, 0, 0].sign()
    assert (for_methods * x[:, 0, 0] < 0).all()
    assert len(for_methods.unique()) > 10
    # With all points replaced, the degradation curve ends at the donor's own output.
    curves = xt.metrics.perturbation_curves(
        level, x, x, perturbation="donor", n_donors=1, fraction=1, output="regression"
    )
    for_metrics = x[:, 0, 0] - curves.morf[:, -1] * x[:, 0, 0].sign()
    assert (for_metrics * x[:, 0, 0] < 0).all()
    assert (for_metrics == for_methods).float().mean() < 0.3


def test_a_donor_of_another_length_is_stretched():
    x, donor = torch.ones(1, 1, 7), -torch.tensor([[[1.0, 4, 7]]])
    maps = xt.CaptumAdapter(level, "contrast", donors=donor).attribute(x)
    same(maps[0, 0], 1 + np.arange(1, 8))


def test_a_sample_without_a_donor_has_no_score():
    x = torch.rand(4, 1, 12)
    with pytest.warns(xt.ValidityWarning, match="no donor"):
        scores = scores_of(level, dicts(x=x, y=[1] * 4), "magnitude", ["faithfulness", "ds_donor"])
    assert np.isnan(scores).all()


def test_padding_changes_no_score():
    x, lengths = torch.randn(8, 2, 24), torch.tensor([24, 17, 20, 13] * 2)
    network = Masked()
    centre = network(x, lengths).detach().median(0).values

    def model(x, length):
        return 9 * (network(x, length) - centre)

    def scores(series):
        data = dicts(x=series, y=[0] * 8, length=lengths)
        methods = ["contrast", {"method": "occlusion", "baseline": "donor"}, "halving"]
        return scores_of(model, data, methods, ["faithfulness", "ds_donor"])

    wide = nn.functional.pad(x, (0, 9)).where(torch.arange(33) < lengths.view(-1, 1, 1), torch.nan)
    assert np.isfinite(scores(x)).all()
    same(scores(wide), scores(x))


def test_auto_keeps_the_sign_of_evidence_only():
    model, x = cnn(), torch.randn(3, 1, 24)
    for method, sign in (("saliency", "abs"), ("occlusion", "signed"), ("lime", "signed")):
        auto, expected = (xt.CaptumAdapter(model, method, sign=s) for s in ("auto", sign))
        assert torch.equal(auto.attribute(x), expected.attribute(x))
    assert torch.equal(xt.CaptumAdapter(model, lambda m, x, t: x, sign="auto").attribute(x), x)
