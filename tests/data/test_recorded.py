"""Recorded data as a dataset and as a signal, and regression tasks."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy import stats
from torch.utils.data import DataLoader, Subset

import xts_torch as xt
from tests.helpers import dataset, regression, same, scores_of, write_ts
from xts_torch.cli import main

X, Y, MASK = dataset(n_dimensions=2)[:]
MASK[0, :, 1] = True
LENGTHS = list(range(13, 25))


def unequal(**options):
    x, mask = ([one[:, :n] for one, n in zip(column, LENGTHS, strict=True)] for column in (X, MASK))
    return xt.RecordedTSDataset(x, Y, mask=mask, **options)


def test_it_indexes_like_a_synthetic_set_and_owns_its_values():
    x = X.clone()
    data, theirs = (
        xt.RecordedTSDataset(x, Y.numpy() * 2 - 1, mask=dataset(n_dimensions=2)["mask"]),
        dataset(n_dimensions=2),
    )
    x.zero_(), data[0].x.zero_(), data["X"].zero_()
    for index in (3, -1, slice(2, 9, 3), [4, 1], torch.tensor([5]), "X", "y", "mask"):
        torch.testing.assert_close(data[index], theirs[index])
    torch.testing.assert_close(next(iter(DataLoader(data, 5))), theirs[:5])
    assert (data.classes, len(list(data))) == ([-1, 1], 12)
    last = xt.RecordedTSDataset(X.mT, Y, data_format="channels_last")
    assert (torch.equal(last[:].x, X.mT), len(last[0]), last.n_channels) == (True, 2, 2)


def test_unequal_lengths_all_the_way():
    data, model = unequal(normalization="zscore"), xt.models.ResNet(2, 2, n_filters=4)
    batch = next(iter(DataLoader(data, 12)))
    assert (batch["length"].tolist(), data["length"].tolist()) == (LENGTHS, LENGTHS)
    same(batch["x"][0], np.pad(stats.zscore(X[0, :, :13], axis=1), [(0, 0), (0, 11)]))
    methods = ["saliency", "grad_cam", "deep_lift"]
    cut = xt.RecordedTSDataset(batch["x"][:1, :, :13], [0], mask=MASK[:1, :, :13])
    same(scores_of(model, data, methods, None)[:9], scores_of(model, cut, methods, None), atol=1e-4)
    expected = xt.metrics.nac_score(X, MASK, lengths=LENGTHS)
    assert xt.metrics.nac_score(X, data, scope="sample") == expected
    for figure in (xt.plot_sample(data, 0), xt.plot_attributions(X, X, data, sample_indices=[0])):
        assert len(figure.axes[0].lines[0].get_ydata()) == 13


def test_recorded_data_is_sampled_by_class():
    data = xt.RecordedTSDataset(X, ["a"] * 6 + ["b"] * 6)
    for given in (data, Subset(data, range(12))):
        results = xt.compare(xt.models.FCN(2, 2), given, "random", n_samples=4)
        assert results.scores["true_class"].tolist() == [0, 0, 1, 1]


def background(source, n_steps=8, n_channels=1, **options):
    builder = xt.TimeSeriesBuilder(n_steps, n_dimensions=n_channels, normalization="none")
    return builder.for_class(0).add_signal(xt.recordings(source, **options))


RAMPS = {
    "many": torch.arange(400.0).view(10, 2, 20),
    "one": torch.arange(200.0).view(2, 100),
    "two": torch.arange(400.0).view(2, 2, 100),
    "unequal": [
        k * 100 + torch.arange(2.0 * n).view(2, n) for k, n in enumerate([9, 30, 3, 12, 40, 15, 10])
    ],
}


@pytest.mark.parametrize("kind", RAMPS)
def test_splits_share_no_point_whatever_their_seeds(kind):
    builder, seen = background(RAMPS[kind], n_channels=2, standardize=False), []
    for seed, split in enumerate(["train", "val", "test"]):
        x = xt.SyntheticTSDataset(builder, 3000, seed=seed, split=split)["X"]
        assert (x.diff() == 1).all()
        assert (x[:, 1, 0] > x[:, 0, -1]).all()  # the channels of one stretch stay together
        assert stats.chisquare(x[:, 0, 0].unique(return_counts=True)[1]).pvalue > 1e-3
        seen.append(set(x.unique().tolist()))
    assert len(set().union(*seen)) == sum(map(len, seen))
    if kind != "unequal":
        assert [len(points) / RAMPS[kind].numel() for points in seen] == [0.6, 0.2, 0.2]
    with pytest.raises(xt.DefinitionError, match="the split 'other' would share their points"):
        xt.SyntheticTSDataset(builder).splits(other=5)


def test_a_draw_is_pure_and_standardised():
    data = xt.SyntheticTSDataset(
        background(7 + 3 * torch.randn(1, 4000), n_channels=3), 2000, seed=0
    )
    x = data["X"]
    assert torch.equal(pickle.loads(pickle.dumps(data))[[5, 1]].x, x[[5, 1]])
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=0.06)
    assert not torch.equal(x[:, 0], x[:, 1])
    assert "sha256" in str(
        xt.compare(xt.models.FCN(3, 2), data, "random", n_samples=1).settings["dataset"]
    )


SENSORS = "time,ax,Ay,note\n" + "".join(f"12:{k:02},{k}.5,{-k},ok\n" for k in range(50))
TASK = """a:
  n_timesteps: 8
  n_dimensions: 2
  normalization: none
  classes:
    - id: 0
      signals: [{function: recordings, params: {source: log.csv, columns: [ay, ax], standardize: false}}]
"""


def from_yaml(text):
    Path("task").mkdir(exist_ok=True)
    Path("task/log.csv").write_bytes(text.encode())
    Path("task/a.yaml").write_text(TASK)
    return xt.SyntheticTSDataset.from_yaml("task/a.yaml", n_samples=20, seed=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";").replace("\n", ";\n"),
        lambda text: text.replace(",", "\t").upper(),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace(",", ";").replace(".", ","),
    ],
)
def test_a_csv_with_time_down_the_rows(change):
    x = from_yaml(change(SENSORS))["X"]
    assert torch.equal(x, from_yaml(SENSORS)["X"])
    assert torch.equal(x[:, 1], 0.5 - x[:, 0])


def test_a_written_definition_holds_the_files_hash():
    data = from_yaml(SENSORS)
    text = yaml.safe_dump(data.to_config())
    assert torch.equal(
        xt.load_builders_from_config(config_str=text)["dataset"].build()["X"], data["X"]
    )
    Path("task/log.csv").write_text(SENSORS.replace("7.5", "7.6"))
    with pytest.raises(xt.DefinitionError, match=r"log\.csv has changed"):
        xt.load_builders_from_config(config_str=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SENSORS.replace(".", ","), "log.csv: line 2: 5 cells"),
        (SENSORS.replace(",3.5,", ",,"), "log.csv: line 5, column 'ax': the value is missing"),
        (SENSORS.replace("Ay", "az"), "log.csv: unknown column 'ay'"),
        (SENSORS[: SENSORS.index("12:20")], "for val has 4 steps, and 8 are needed"),
    ],
)
def test_recordings_that_cannot_serve(text, message):
    with pytest.raises(xt.DefinitionError, match=message):
        from_yaml(text)


def test_a_table_needs_its_columns_named_and_channels_must_fit():
    Path("log.csv").write_text(SENSORS.replace(",note", "").replace(",ok", ""))
    with pytest.raises(xt.DefinitionError, match="pass channels="):
        xt.recordings("log.csv")
    with pytest.raises(xt.DefinitionError, match="have 2 channels, and are to fill 3"):
        background(X, n_channels=3)


def test_an_audit_sees_recordings_that_differ_by_class():
    def audited(other):
        builder = background(noise, 20, standardize=False).add_feature(xt.constant(1), 0.2, 0.4)
        builder.for_class(1).add_signal(xt.recordings(other, standardize=False))
        return xt.audit(xt.SyntheticTSDataset(builder, seed=0, split="test"))

    noise = torch.randn(10, 1, 50)
    assert (audited(noise).leaks, audited(noise + 1).leaks) == (False, True)


def test_a_regressions_target_is_the_drawn_parameter():
    data = xt.SyntheticTSDataset(regression(), 50, seed=0)
    torch.testing.assert_close(data[:].y, data.components(slice(None)).features.amax((1, 2)))
    [again] = xt.load_builders_from_config(config_str=yaml.safe_dump(data.to_config())).values()
    assert torch.equal(again.build()["y"], data["y"])
    assert xt.plot_components(data).axes[0].get_ylabel() == f"target {data['y'].min():.3g}"
    assert (xt.audit(data).leaks, xt.audit(regression(normalization="zscore")).leaks) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: regression(target="center"), "unknown drawn parameter 'center'"),
        (lambda: regression().for_class(1), "one class with one feature"),
        (lambda: regression(n_dimensions=2), "each channel draws its own value"),
    ],
)
def test_a_target_that_is_not_one_number(make, message):
    with pytest.raises(xt.DefinitionError, match=message):
        make().build()


def test_the_commands_take_recorded_files_or_say_why_not(capsys):
    write_ts("own.ts", list(X.numpy()), Y.tolist())
    assert (main(["plot", "own.ts"]), Path("own.png").exists()) == (0, True)
    assert main(["audit", "own.ts"]) == 1
    assert "recorded data has no such twins" in capsys.readouterr().err
    assert main(["generate", "first_not_second", "--n-samples", "6", "--out", "a.npz"]) == 0
    model, made = xt.models.FCN(2, 2), xt.SyntheticTSDataset("first_not_second", 6, seed=0)
    stored = xt.RecordedTSDataset.from_file("a.npz")
    same(*(scores_of(model, data, "saliency", "selectivity") for data in (stored, made)))


def test_a_file_with_decoys_and_no_mask_gives_pairs():
    x, y, mask = dataset()[:]
    np.savez("own.npz", X=x, y=y, decoy_mask=mask)
    data = xt.RecordedTSDataset.from_file("own.npz")
    assert len(data[0]) == 2
    assert torch.equal(data.decoy_masks(slice(None)), mask)
    assert set(xt.compare(xt.models.FCN(1, 2), data, "random").scores["metric"]) == {"ds_donor"}
