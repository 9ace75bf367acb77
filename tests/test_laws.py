"""What holds for every method and every metric."""

import functools
import inspect
import itertools
import math
import warnings

import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import (
    METHOD_NAMES,
    METRIC_NAMES,
    QUICK,
    Masked,
    Transposed,
    cnn,
    dataset,
    dicts,
    same,
    scores_of,
    with_decoys,
)
from xts_torch.metrics.registry import BY_FUNCTION, METRICS

OF_ANY_DATA = [name for name in METRIC_NAMES if name not in ("ds_background", "runtime")]
every_pair = pytest.mark.parametrize(
    ("method", "metrics"),
    [
        *(
            pytest.param(
                {"method": name, "baseline": "uniform", **QUICK.get(name, {})},
                ["rma", "ds_mean"],
                id=name,
            )
            for name in METHOD_NAMES
        ),
        *(pytest.param("guided_backprop", [name], id=name) for name in OF_ANY_DATA),
    ],
)
LENGTHS = torch.tensor([24, 17, 24, 20, 17])


def columns():
    x, y, mask = dataset(5, n_dimensions=2)[:]
    mask[:, :, 2] = True
    return x, y, mask


def padded(x, lengths, extra, value):
    wide = nn.functional.pad(x, (0, extra))
    return wide.where(torch.arange(wide.shape[-1]) < lengths.view(-1, 1, 1), value)


@every_pair
def test_appending_padding_changes_no_score(method, metrics):
    model, (x, y, mask) = Masked(), columns()
    short, long = (
        dicts(
            x=padded(x, LENGTHS, extra, value),
            y=y,
            decoy_mask=padded(mask.roll(5, -1), LENGTHS, extra, bool(extra)),
            mask=padded(mask, LENGTHS, extra, bool(extra)),
            length=LENGTHS,
        )
        for extra, value in ((0, 0.0), (21, torch.nan))
    )
    expected = scores_of(model, short, method, metrics)
    same(scores_of(model, long, method, metrics), expected)
    if "feature_permutation" not in str(method):
        # Without any padding, the samples of one length score the same.
        plain = dicts(
            x=x[..., :17], y=y, mask=mask[..., :17], decoy_mask=mask.roll(5, -1)[..., :17]
        )
        alone = scores_of(model, plain, method, metrics).reshape(5, -1)
        same(alone[[1, 4]], expected.reshape(5, -1)[[1, 4]])


@every_pair
def test_layouts_and_wrapping_change_no_score(method, metrics):
    model, (x, y, mask) = cnn(2), columns()
    first = dicts(x=x, y=y, mask=mask, decoy_mask=mask.roll(5, -1))
    last = dicts(x=x.mT, y=y, mask=mask.mT, decoy_mask=mask.roll(5, -1).mT)
    expected = scores_of(model, first, method, metrics)
    for other, data, data_format in [
        (lambda x: model(x), first, None),
        (model.forward, first, None),
        (Transposed(model), last, "channels_last"),
        (xt.Predictor(Transposed(model), data_format="channels_last"), first, None),
        (xt.Predictor(model, data_format="channels_first"), last, "channels_last"),
    ]:
        same(scores_of(other, data, method, metrics, data_format=data_format), expected)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_padding_gets_no_attribution_and_the_model_sees_it_untouched(method):
    seen, model = [], Masked()

    def forward(model, x, length):
        seen.append(x.detach()[(torch.arange(30) >= length.view(-1, 1, 1)).expand_as(x)])
        return model(x, length)

    adapter = xt.CaptumAdapter(
        xt.Predictor(model, forward=forward), method, baseline="gaussian", **QUICK.get(method, {})
    )
    maps = adapter.attribute(padded(columns()[0], LENGTHS, 6, 7.0), lengths=LENGTHS)
    assert torch.equal(maps, padded(maps, LENGTHS, 0, 0.0))
    assert maps.flatten(1).any(1).all()
    assert torch.cat(seen).unique().tolist() == [7]


def trained(network, n_outputs):
    model, (x, y, _) = network(1, n_outputs), dataset(32)[:]
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(8):
        optimizer.zero_grad()
        logits = model(x)
        nn.functional.cross_entropy(nn.functional.pad(logits, (2 - n_outputs, 0)), y).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("name", xt.models.__all__)
def test_sound_models_raise_no_warning(name, n_outputs):
    network = functools.partial(
        getattr(xt.models, name), **{"n_steps": 24} if name == "MLP" else {}
    )
    learned = trained(network, n_outputs)
    untrained = [network(1, n_outputs) for _ in range(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model in [*untrained, learned, lambda x: 1000 * learned(x)]:
            results = xt.compare(model, dataset(), "saliency", "rma", n_samples=4)
            assert results.settings["warnings"] == []
        for model in (untrained[0], learned):
            xt.compare(model, dataset(), "integrated_gradients", "rma", n_samples=2)


def good_and_bad_maps(data):
    mask, noise = data["mask"].float(), torch.rand(len(data), 2, 24)
    graded = {f"noise {level}": mask + level * noise for level in (1.5, 3, 30)}
    return {"perfect": 7 * mask, "inverted": 1 - mask, "flat": 0 * mask, **graded}


OPTIONS = {
    "normalize": [False, True],
    "ties": ["interpolated", "linear"],
    "scope": ["sample", "channel"],
    "ground_truth_only": [True, False],
    "fraction": [0.1, 1],
    "perturbation": ["zero", 50.0],
}


@pytest.mark.parametrize("name", [name for name in METRIC_NAMES if name != "runtime"])
def test_the_declared_range_holds_under_every_option(name):
    data, model = with_decoys(4), cnn(2)
    own = [key for key in inspect.signature(METRICS[name].function).parameters if key in OPTIONS]
    own = [key for key in own if key not in METRICS[name].fixed]
    variants = {
        str(values): {"metric": name, **dict(zip(own, values, strict=True))}
        for values in itertools.product(*(OPTIONS[key] for key in own))
    }
    methods = good_and_bad_maps(data) | {"saliency": "saliency", "random": "random"}
    results = xt.compare(lambda x: 30 * model(x), data, methods, variants)
    for label, scale in results.settings["scales"].items():
        values = results.scores["value"][results.scores["metric"] == label].dropna()
        assert len(values)
        assert values.between(
            scale.get("min", -math.inf) - 1e-6, scale.get("max", math.inf) + 1e-6
        ).all()


@pytest.mark.parametrize("name", [name for name in BY_FUNCTION if name in xt.metrics.__all__])
def test_a_function_and_its_list_name_rank_methods_alike(name):
    function, data, model = getattr(xt.metrics, name), with_decoys(), cnn(2)
    short = "ds_zero" if name == "degradation_score" else BY_FUNCTION[name]
    with torch.no_grad():  # so that both classes occur, and there are donors
        model[-1].bias -= model.eval()(data["x"]).mean(0)
    maps = good_and_bad_maps(data)
    maps = {label: values / (values.amax((1, 2), True) + 1e-9) for label, values in maps.items()}
    entries = {
        "short": short,
        "name": name.upper(),
        "function": function,
        "partial": functools.partial(function, average="per_sample"),
    }
    results = xt.compare(model, data, maps, entries)
    expected = results.leaderboard("short")
    assert expected["mean"].nunique() > 2
    for label in entries:
        assert results.leaderboard(label)["method"].tolist() == expected["method"].tolist(), label
