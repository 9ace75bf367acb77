import copy
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import xts_torch as xt
from tests.helpers import Operations, dataset, every_component, generator_states, task
from xts_torch.synthetic import drawing


def assert_same(got, expected):
    torch.testing.assert_close(list(got), list(expected), atol=1e-5, rtol=0)


def joined(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.fixture(scope="module")
def mixed():
    return xt.SyntheticTSDataset(every_component(), 32)


def test_one_at_a_time_equals_the_batch(mixed):
    assert_same(map(torch.stack, zip(*(mixed[i] for i in range(32)), strict=True)), mixed[:])


@given(st.lists(st.integers(-32, 31), max_size=8))
def test_any_order_gives_the_same_samples(mixed, rows):
    assert_same(mixed[rows], (column[rows] for column in mixed[:]))


def test_blocks_and_threads_change_nothing(mixed, monkeypatch):
    whole = mixed[:]
    monkeypatch.setattr(drawing, "_CPU_POINTS", 5 * 80)
    torch.set_num_threads(2)
    try:
        assert_same(mixed[:], whole)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.slow
def test_workers_give_the_same_samples_and_follow_the_epoch(context, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    data = xt.SyntheticTSDataset(every_component(), 20)
    data = pickle.loads(pickle.dumps(data))
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(data, 6, **workers if context else {})
    epochs = []
    for epoch in range(3):
        data.set_epoch(epoch)
        epochs.append(joined(loader))
        assert_same(epochs[-1], data[:])
    assert len(torch.cat([x for x, *_ in epochs]).unique(dim=0)) == 60


def test_a_loader_gets_each_batch_from_one_pass():
    data = dataset(256)
    with Operations() as direct:
        data[:]
    with Operations() as loaded:
        batch = next(iter(DataLoader(data, 256)))
    assert isinstance(batch, xt.Sample)
    assert len(loaded.names) < len(direct.names) + 10


def test_subsets_concatenations_and_own_collation(mixed):
    rows = [5, 1, 30]
    for indices in (rows, np.array(rows), torch.tensor(rows)):
        assert_same(joined(DataLoader(Subset(mixed, indices), 2)), mixed[rows])
    part = random_split(mixed, [10, 22])[0]
    assert_same(joined(DataLoader(part, 4)), mixed[part.indices])
    assert_same(joined(DataLoader(ConcatDataset([Subset(mixed, rows)] * 2), 4)), mixed[rows * 2])
    samples = next(iter(DataLoader(mixed, 3, collate_fn=lambda batch: batch[1:])))
    assert_same(samples[1], mixed[2])


def test_copies_keep_their_own_epoch():
    data = dataset()
    data.set_epoch(2)
    before = data[:]
    copies = [copy.deepcopy(data), pickle.loads(pickle.dumps(data)), data.to("cpu")]
    data.set_epoch(3)
    for other in copies:
        assert_same(other[:], before)


def test_global_generators_are_untouched():
    before = generator_states()
    builder = every_component().add_signal(
        xt.manual(generator=lambda rng, length, **_: rng.randn(length))
    )
    builder.build(deterministic_class_counts=False)[:40]
    assert generator_states() == before


def test_without_a_seed_one_is_drawn_from_torch():
    first, second = xt.SyntheticTSDataset(task()), xt.SyntheticTSDataset(task())
    torch.manual_seed(0)
    assert xt.SyntheticTSDataset(task()).seed == first.seed != second.seed
    assert_same(xt.SyntheticTSDataset(task(), seed=first.seed)[:5], first[:5])


def test_later_edits_of_the_builder_are_not_seen():
    builder = task(random_state=0)
    data = builder.build()
    before = data[:5]
    builder.add_signal(xt.trend()).for_class(7)
    builder.n_timesteps = 50
    assert_same(data[:5], before)


def test_splits_share_no_series():
    splits = dataset().splits(train=30, val=20, test=20)
    assert len(torch.cat([split["X"] for split in splits.values()]).unique(dim=0)) == 70
    assert_same(splits["val"][:], xt.SyntheticTSDataset(task(), 20, seed=0, split="val")[:])


def test_shapes_types_and_columns():
    data = dataset(n_dimensions=3)
    x, y, mask = data[np.int64(-1)]
    assert (x.shape, x.dtype, y.shape, y.dtype, mask.dtype) == (
        (3, 24),
        torch.float32,
        (),
        torch.int64,
        torch.bool,
    )
    assert_same([data["X"], data["y"], data["mask"]], data[:])
    assert_same(data[data["y"] == 1], (column[data["y"] == 1] for column in data[:]))
    assert_same(data[::-3], data[[11, 8, 5, 2]])
    assert data[5:5].x.shape == (0, 3, 24)
    assert len(list(data)) == 12
    assert torch.equal(dataset(n_dimensions=3, data_format="channels_last")["X"], data["X"].mT)
    assert "class 1: gaussian_noise(mu=0.0, sigma=1.0) with seasonal(period=4" in repr(data)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_types_hold_the_same_values(dtype, mixed):
    x = xt.SyntheticTSDataset(every_component(), 32, dtype=dtype)["X"]
    assert x.dtype == dtype
    torch.testing.assert_close(x.float(), mixed["X"], atol=1e-4, rtol=torch.finfo(dtype).eps)


def test_without_masks_samples_are_pairs():
    data = xt.SyntheticTSDataset(task(), 12, seed=0, return_mask=False)
    assert_same(joined(DataLoader(data, 5)), dataset()[:][:2])
    assert torch.equal(data["mask"], dataset()["mask"])


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (12, IndexError, "12 is out of range"),
        ([0, -13], IndexError, "-13 is out of range"),
        (1.5, TypeError, "expected an integer"),
        ((0, 1), TypeError, "expected an integer"),
        ("feature_masks", KeyError, r"ds\['mask'\]"),
        ("components", KeyError, "ds.components"),
        ("metadata", KeyError, "to_config"),
    ],
)
def test_bad_indices(index, error, message):
    with pytest.raises(error, match=message):
        dataset()[index]


@pytest.mark.parametrize("size", [10**9, 10**12])
def test_a_huge_dataset_is_read_anywhere_and_refuses_to_be_read_whole(size):
    data = xt.SyntheticTSDataset("amplitude_sine", size, seed=0)
    assert abs(data[size - 1000 :].y.sum() - 500) <= 5
    assert_same(data[-1], data[size - 1])
    for index in ("X", "mask", slice(None), range(size)):
        with pytest.raises(MemoryError, match="DataLoader"):
            data[index]


@pytest.mark.parametrize("normalization", ["zscore", "minmax", "background", "none"])
def test_the_twin_equals_x_outside_the_mask(normalization):
    data = xt.SyntheticTSDataset(every_component().clone(normalization=normalization), 32)
    x, _, mask = data[:]
    twin = data.background(slice(None))
    assert torch.equal(twin[~mask], x[~mask])
    assert not torch.equal(twin[mask], x[mask])
    assert_same([data.background(3)], [twin[3]])


def test_background_normalisation_uses_the_background_alone():
    data = dataset(normalization="background")
    parts = data.components(slice(None))
    deviation, mean = torch.std_mean(parts.background, -1, keepdim=True, correction=0)
    assert_same([data["X"]], [(parts.background + parts.features - mean) / deviation])
    flat = (
        xt.TimeSeriesBuilder(4, normalization="background").for_class(0).add_signal(xt.constant(5))
    )
    assert flat.add_feature(xt.constant(2), 0, 0.5).build()[0].x.tolist() == [[2, 2, 0, 0]]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 2000))
def test_class_counts_are_exact_and_every_prefix_is_balanced(weights, n):
    builder = xt.TimeSeriesBuilder(1, n, random_state=n)
    for label, weight in enumerate(weights):
        builder.for_class(label, weight)
    counts = np.eye(len(weights))[builder.build()["y"].numpy()].cumsum(0)
    fair = np.outer(np.arange(1, n + 1), weights) / sum(weights)
    assert np.abs(counts[-1] - fair[-1]).max() < 1
    assert np.abs(counts - fair).max() < 2 + n**0.5 / 2


def test_labels_are_positions_among_the_sorted_ids():
    builder = xt.TimeSeriesBuilder(2, 7, normalization="none", random_state=0)
    for label, weight in [(7, 0.5), (-3, 0.3), (4, 0.2)]:
        builder.for_class(label, weight).add_signal(xt.constant(label))
    data = builder.build(shuffle=False)
    assert data.classes == [-3, 4, 7]
    assert data["y"].tolist() == [2, 2, 2, 2, 0, 0, 1]
    assert data["X"][:, 0, 0].tolist() == [7, 7, 7, 7, -3, -3, 4]


def test_class_counts_can_be_random():
    counts = [
        int(task(n_samples=100, random_state=s).build(deterministic_class_counts=False)["y"].sum())
        for s in range(60)
    ]
    assert np.mean(counts) == pytest.approx(50, abs=2)
    assert np.std(counts) == pytest.approx(5, abs=1.5)


def test_thousands_of_datasets_hold_few_file_descriptors():
    def lowest_free():
        os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
        return descriptor

    data, before = xt.SyntheticTSDataset("cbf", 4, seed=0), lowest_free()
    held = [data.to("cpu") for _ in range(10_000)]
    assert lowest_free() < before + 20
    held[7].set_epoch(3)
    assert [d.epoch for d in (*held[6:9], data)] == [0, 3, 0, 0]
    assert pickle.loads(pickle.dumps(held[7])).epoch == 3
