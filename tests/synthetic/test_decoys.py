import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, strategies as st
from scipy import stats
from sklearn.ensemble import ExtraTreesClassifier
from torch.utils.data import DataLoader

import xts_torch as xt
from tests.helpers import Operations, task
from xts_torch.cli import main

PAIRS = [("pulse_not_sine", "sine_not_pulse"), ("first_not_second", "second_not_first")]
ANYWHERE = {"random_location": True}


def windows_task(n_steps, windows, *parts):
    """Every other part is a decoy."""
    builder = xt.TimeSeriesBuilder(n_steps, normalization="none").for_class(0, windows=windows)
    for k, part in enumerate(parts):
        add = builder.add_decoy if k % 2 else builder.add_feature
        add(xt.constant(1), **part if "start" in part else part | ANYWHERE)
    return builder


def placed(builder, n_parts, n):
    """Return `(n, parts)` starts and lengths, in the order written."""
    found = xt.SyntheticTSDataset(builder, n, seed=0).components(slice(None)).windows
    names = [f"{'decoy' if k % 2 else 'feature'}_{k // 2}" for k in range(n_parts)]
    return torch.stack([found[name][:, 0] for name in names], 1).unbind(-1)


def lie_apart(starts, lengths, n_steps, ordered):
    spans = list(zip(starts, lengths, strict=True))
    spans = spans if ordered else sorted(spans)
    return all(a + n <= b for (a, n), (b, _) in itertools.pairwise([(0, 0), *spans, (n_steps, 0)]))


@pytest.mark.parametrize("windows", ["disjoint", "ordered"])
@pytest.mark.parametrize(
    "parts",
    [
        [{"length": 3}, {"length": 2}],
        [{"length": 1}, {"length": 3}, {"length": 2}],
        [{"length": 2}, {"length": 2, "start": 4}, {"length": 1}, {"length": 2}],
        [{"length": 2, "start": (0, 2)}, {"length": (1, 3)}, {"length": [1, 2]}],
    ],
    ids=["two", "three", "round a fixed one", "drawn lengths and start"],
)
def test_every_arrangement_is_equally_likely(windows, parts):
    starts, lengths = placed(windows_task(10, windows, *parts), len(parts), 40_000)
    pinned = [k for k, part in enumerate(parts) if "start" in part]
    counts = Counter(zip(map(tuple, starts.tolist()), map(tuple, lengths.tolist()), strict=True))
    cases = {(tuple(start[k] for k in pinned), length) for start, length in counts}
    for given_starts, length in cases:
        allowed = [
            start
            for start in itertools.product(range(10), repeat=len(parts))
            if tuple(start[k] for k in pinned) == given_starts
            and lie_apart(start, length, 10, windows == "ordered")
        ]
        seen = [counts.pop((start, length)) for start in allowed]
        assert stats.chisquare(seen).pvalue > 1e-3 / len(cases)
    assert not counts


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=6),
    st.integers(0, 9),
    st.booleans(),
)
def test_windows_never_overlap(sizes, slack, ordered):
    n_steps = sum(map(sum, sizes)) + slack
    parts = [{"length": (low, low + more)} for low, more in sizes]
    builder = windows_task(n_steps, "ordered" if ordered else "disjoint", *parts)
    starts, lengths = placed(builder, len(parts), 50)
    assert all(
        lie_apart(*row, n_steps, ordered)
        for row in zip(starts.tolist(), lengths.tolist(), strict=True)
    )
    assert torch.equal(
        xt.SyntheticTSDataset(builder, 50, seed=0)["X"].sum((1, 2)), lengths.sum(1).float()
    )


@pytest.mark.parametrize(
    ("windows", "parts", "message"),
    [
        (
            "disjoint",
            [{"length": 6}, {"length": (2, 5)}],
            "up to 6, 5 steps cannot always lie apart in 10",
        ),
        ("disjoint", [{"length": 2, "start": 4}, {"length": 5}], "given where some of them start"),
        ("ordered", [{"length": 2, "start": 6}, {"length": 2, "start": 0}], "and in order"),
        ("disjoint", [{"length": 2, "shared_location": False}], "alike in all channels"),
        ("apart", [], "unknown windows 'apart'"),
    ],
)
def test_windows_that_cannot_fit(windows, parts, message):
    with pytest.raises(xt.DefinitionError, match=message):
        windows_task(10, windows, *parts)


def test_the_order_written_survives_yaml():
    builder = windows_task(12, "ordered", *[{"length": 2}] * 3)
    [again] = xt.load_builders_from_config(config_str=yaml.safe_dump(builder.to_config())).values()
    assert torch.equal(placed(again, 3, 20)[0], placed(builder, 3, 20)[0])
    part = "[{function: constant, length: 6, random_location: true}]"
    text = f"a: {{n_timesteps: 12, classes: [{{id: 0, Windows: Ordered, decoys: {part}, features: {part}}}]}}"
    assert placed(xt.load_builders_from_config(config_str=text)["a"], 2, 1)[0].tolist() == [[6, 0]]


@pytest.mark.parametrize("normalization", ["none", "background", "zscore"])
def test_a_decoy_is_in_the_series_and_the_twin_and_changes_nothing_else(normalization):
    plain = xt.SyntheticTSDataset(task(normalization=normalization), 30, seed=0)
    of_decoys = task(normalization=normalization).add_decoy(xt.constant(5), length=9, **ANYWHERE)
    data = xt.SyntheticTSDataset(of_decoys, 30, seed=0)
    (x, y, mask), decoys, twin = (
        data[:],
        data.decoy_masks(slice(None)),
        data.background(slice(None)),
    )
    under = data.columns(["decoys"], slice(None))["decoys"] != 0
    assert torch.equal(mask, plain["mask"])
    assert torch.equal(decoys, under & ~mask)
    assert (under & mask).any()
    assert torch.equal(under.any(2)[:, 0], y == 1)
    assert torch.equal(twin[~mask], x[~mask])
    if normalization != "zscore":
        torch.testing.assert_close(x[~under], plain["X"][~under])
        assert (twin[under] > plain.background(slice(None))[under] + 2).all()
    assert not plain["decoy_mask"].any()


@pytest.mark.parametrize("name", PAIRS[1])
def test_arranged_samples_are_pure_and_vectorised(name):
    data = xt.SyntheticTSDataset(name, 64, seed=0)
    torch.testing.assert_close(torch.cat([batch.x for batch in DataLoader(data, 5)]), data["X"])
    counts = []
    for n in (8, 8, 64):
        with Operations() as seen:
            assert data.to("meta").decoy_masks(slice(n)).is_meta
        counts.append(len(seen.names))
    assert counts[1] == counts[2]


def held_out_accuracy(x, y):
    x, half = x.flatten(1).numpy(), len(x) // 2
    forest = ExtraTreesClassifier(30, random_state=0).fit(x[:half], y[:half])
    return forest.score(x[half:], y[half:])


@pytest.mark.parametrize("pair", PAIRS)
def test_the_tasks_of_a_pair_have_the_same_series(pair):
    sets = [xt.SyntheticTSDataset(name, 2000, seed=seed) for seed, name in enumerate(pair)]
    x = torch.stack([data["X"] for data in sets], 1).flatten(0, 1)
    assert abs(held_out_accuracy(x, np.tile([0, 1], 2000)) - 0.5) < 0.035

    def clean(data):
        """Each sample without its noise is one of finitely many, so they can be counted."""
        shapes = (
            data.components(slice(None)).features + data.columns(["decoys"], slice(None))["decoys"]
        )
        return shapes.flatten(1) @ torch.linspace(1, 3, shapes[0].numel()).square()

    assert stats.ks_2samp(*map(clean, sets)).pvalue > 0.01


@pytest.mark.parametrize("name", [name for pair in PAIRS for name in pair])
def test_the_feature_tells_the_class_and_the_decoy_does_not(name):
    data = xt.SyntheticTSDataset(name, 3000, seed=0)
    assert (
        abs(held_out_accuracy(data.columns(["decoys"], slice(None))["decoys"], data["y"]) - 0.5)
        < 0.04
    )
    assert held_out_accuracy(data.components(slice(None)).features, data["y"]) > 0.99
    assert not xt.audit(data).leaks


@pytest.mark.parametrize(
    "differ",
    [
        lambda label: {"component": xt.seasonal(9 + label, 0.3), "length": 20, **ANYWHERE},
        lambda label: {"component": xt.seasonal(), "length": 20, "start": (0, 30 + 10 * label)},
    ],
)
def test_decoys_that_differ_between_classes_leak(differ):
    builder = xt.TimeSeriesBuilder(60, normalization="none")
    for label in (0, 1):
        builder.for_class(label).add_signal(xt.gaussian_noise()).add_decoy(**differ(label))
        builder.add_feature(xt.constant(label + 1), length=5, **ANYWHERE)
    assert "LEAK" in repr(found := xt.audit(builder))
    assert "decoys differ" in found.explanation


def test_the_shortcut():
    assert xt.audit("freq_shapes").shortcut > 0.99
    assert "EASY MASK: a map that never sees the model scores 1.00" in repr(xt.audit("freq_shapes"))
    assert "EASY MASK" not in repr(xt.audit("sine_not_pulse"))


def test_files_and_figures_have_the_decoys():
    assert main(["generate", "pulse_not_sine", "--n-samples", "4"]) == 0
    data = xt.SyntheticTSDataset("pulse_not_sine", 4, seed=0)
    assert np.array_equal(np.load("pulse_not_sine.npz")["decoy_mask"], data["decoy_mask"])
    start = int(data.decoy_masks(0)[0].nonzero()[0])
    for figure in (
        xt.plot_components(data, 0),
        xt.plot_attributions(data["X"], data["X"], data, sample_indices=[0]),
    ):
        [hatched] = (patch for patch in figure.axes[-1].patches if patch.get_hatch())
        assert (hatched.get_x(), hatched.get_width()) == (start - 0.5, 30)
