"""Tables over seeds, with settings as columns, and parts of a study."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import xts_torch as xt
from tests.helpers import FEW_STEPS, cnn
from xts_torch.attribution.registry import METHODS


@pytest.fixture
def table():
    keys = product("pq", ["a", "b", None], (0, 1), range(4))
    table = pd.DataFrame(keys, columns=["dataset", "method", "true_class", "seed"])
    noise = np.random.default_rng(0).normal(size=len(table))
    return table.assign(score=noise + 5 * table["seed"] + table["true_class"])


def expected(values):
    return pytest.approx([values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()])


def test_seeds_are_the_replicates(table):
    cube = table["score"].to_numpy().reshape(2, 3, 2, 4)
    found = xt.over_seeds(table, "score", "Method")
    assert list(found) == ["method", "score", "low", "high", "n_seeds"]
    for k in range(3):  # a missing label is a group too
        assert found[["score", "low", "high"]].iloc[k].tolist() == expected(cube[:, k].mean((0, 1)))
    assert xt.over_seeds(table, "score", bounds=(0, 9))[["low", "high"]].iloc[0].tolist() == [0, 9]
    assert xt.over_seeds(table.query("seed == 0"), "score")["low"].isna().all()


def test_a_contrast_is_paired_by_seed_and_can_be_contrasted_again(table):
    cube = table["score"].to_numpy().reshape(2, 3, 2, 4)
    gaps = (cube[:, :, 1] - cube[:, :, 0]).mean(1)
    by_class = {"contrast": ("true_class", 1, 0)}
    assert xt.over_seeds(table, "score", **by_class).iloc[0, :3].tolist() == expected(gaps.mean(0))
    each = xt.over_seeds(table, "score", ["dataset", "seed"], **by_class)
    twice = xt.over_seeds(each, "score", contrast=("dataset", "p", "q"))
    assert twice.iloc[0, :3].tolist() == expected(gaps[0] - gaps[1])


@pytest.mark.parametrize("gone", ["dataset == 'p'", "true_class == 1", "index == 3"])
@pytest.mark.parametrize("undefined", [False, True])
def test_a_seed_that_lacks_rows_is_left_out(table, gone, undefined):
    lost = table.query(f"seed == 3 and {gone}").index
    rest = table.drop(lost)
    with pytest.warns(xt.ValidityWarning, match="seed 3 is left out"):
        found = xt.over_seeds(table.assign(score=rest["score"]) if undefined else rest, "score")
    assert found.equals(xt.over_seeds(table.query("seed < 3"), "score"))


def test_sides_of_other_data_sets_are_not_contrasted(table):
    uneven = table.query("method != 'a' or dataset == 'p'")
    with pytest.warns(xt.ValidityWarning, match="differ in datasets"):
        found = xt.over_seeds(uneven, "score", contrast=("method", "a", "b"))
    assert found["score"].isna().all()


def test_an_undefined_group_has_no_mean(table):
    found = xt.over_seeds(
        table.assign(score=table["score"].where(table["dataset"] == "p")), "score", "dataset"
    )
    assert found["n_seeds"].tolist() == [4, 0]
    assert found["score"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "methd"}, "nearest is 'method'"),
        ({"contrast": ("true_class", 1, 2)}, "no row has true_class 2"),
        ({"contrast": ("method", "a", "b"), "by": "method"}, "kept apart"),
        ({"value": "method"}, "no numbers"),
    ],
)
def test_mistakes_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        xt.over_seeds(table, **{"value": "score"} | options)


def test_intervals_are_drawn_where_the_table_has_them(table):
    found = xt.over_seeds(table.dropna(), "score", ["dataset", "method", "true_class"])
    figure = xt.plot_intervals(found, "method", "score", panels="dataset", marks="true_class")
    assert [ax.get_title() for ax in figure.axes] == ["p", "q"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["class 0", "class 1"]
    last = found.query("dataset == 'q' and true_class == 1")
    assert figure.axes[1].lines[1].get_xdata().tolist() == last["score"].tolist()
    bars = np.array(figure.axes[1].collections[1].get_segments())[..., 0]
    assert bars.tolist() == last[["low", "high"]].to_numpy().tolist()
    with pytest.raises(ValueError, match="one row of the table for each point"):
        xt.plot_intervals(found, "method", "score")


@pytest.mark.parametrize(
    ("name", "value", "prefix"),
    [
        ("class_gaps", "gap", ""),
        ("class_gaps", "adjusted_mean", "adjusted_"),
        ("performance", "f1", "f1_"),
        ("summary", "n", None),
    ],
)
def test_a_value_is_shown_with_its_own_interval_or_none(name, value, prefix):
    results = xt.compare(
        cnn(1, 2), xt.SyntheticTSDataset("length_sine", 12, seed=0), "random", "rma"
    )
    table = getattr(results, name)().assign(row="one")
    ends = [] if prefix is None else [table[prefix + end].item() for end in ("low", "high")]
    bars = xt.plot_intervals(table, "row", value).axes[0].collections[:-1]  # the last is the grid
    assert [x for bar in bars for x in bar.get_segments()[0][:, 0]] == ends


def compared(methods, seed=0):
    data = xt.SyntheticTSDataset("cbf", 4, seed=seed)
    return xt.compare(cnn(1, 3), data, methods, "rma")


def test_an_option_becomes_a_column_and_rows_stay_apart():
    results = compared(
        {
            "gradient": "saliency",
            "zero": "occlusion",
            "mean": {"method": "occlusion", "baseline": "mean"},
            "wide": {"method": "occlusion", "baseline": "mean", "window": 3},
        }
    )
    summary = results.summary()
    found = results.with_settings(summary, "baseline").fillna({"baseline": ""})
    assert list(found)[:3] == ["method", "baseline", "metric"]
    assert found["baseline"].tolist() == ["", "zero", "mean", "mean"]
    assert found["method"].tolist() == ["saliency", "occlusion", "mean", "wide"]
    assert summary["method"][0] == "gradient"
    assert set(results.with_settings(summary, "baseline", "window")["method"][1:]) == {"occlusion"}
    with pytest.raises(xt.DefinitionError, match="nearest is 'baseline'"):
        results.with_settings(summary, "basline")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", METHODS)
def test_a_method_says_whether_it_reads_its_baseline(name):
    torch.manual_seed(0)
    model, x = cnn(2), torch.randn(2, 2, 30)
    reading = {"dynamask": {"perturbation": "baseline"}, "tsr": {"of": "occlusion"}}
    options = FEW_STEPS.get(name, {}) | reading.get(name, {})
    a, b = (xt.CaptumAdapter(model, name, baseline=v, **options).attribute(x) for v in (0, 3))
    assert torch.equal(a, b) != METHODS[name].baseline


def test_only_undoes_concat():
    parts = {seed: compared(["saliency", "random"], seed) for seed in (0, 1, 2)}
    whole = xt.Results.concat(parts, by="seed")
    assert whole.only(seed=1).leaderboard().equals(parts[1].leaderboard())
    assert [part["seed"] for part in whole.only(seed=[2, 0]).settings["parts"]] == [0, 2]
    for wanted, message in (
        ({"seed": 7}, "unknown seed"),
        ({"seed": []}, "at least one"),
        ({"model": "a"}, "no column model"),
    ):
        with pytest.raises(ValueError, match=message):
            whole.only(**wanted)
