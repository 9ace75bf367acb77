"""Studies on users' files, code and weights."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import xts_torch as xt
from tests.helpers import ONE_SET, arguments, dataset, regression, scores, task, write, write_ts
from xts_torch.cli import main
from xts_torch.metrics.registry import METRICS
from xts_torch.synthetic.registry import _COMPONENT_TYPES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_pictures")]  # whole studies

FILES = {"train": "Own_TRAIN.ts", "test": "Own_TEST.ts"}
LEARN = {"max_epochs": 12, "batch_size": 8, "learning_rate": 0.02}


def write_files(shortest=24):
    for name, n in zip(FILES.values(), (40, 16), strict=True):
        x, y, _ = xt.SyntheticTSDataset(task(normalization="none"), n, seed=0)[:]
        order = y.argsort()  # as the archives are
        cut = [one[:, : shortest + k % (25 - shortest)].numpy() for k, one in enumerate(x[order])]
        write_ts(name, cut, [["level", "sine"][k] for k in y[order]])


def test_a_study_on_files_of_unequal_length_without_masks(capsys):
    write_files(shortest=21)
    write(datasets=[FILES], metrics=None, training=LEARN, n_samples=8)
    assert main(arguments()) == 0
    results = xt.Results.load("out")
    assert results.performance()["accuracy"].item() > 0.8
    assert set(zip(results.scores["dataset"], results.scores["metric"], strict=True)) == {
        ("Own", "ds_donor")
    }
    assert results.scores.groupby("true_class")["sample"].nunique().tolist() == [4, 4]
    assert "Is the mask the whole truth" not in Path("out/report.html").read_text(encoding="utf-8")

    Path(FILES["test"]).write_text(Path(FILES["test"]).read_text().replace("\n", "\n\n"))
    assert main(arguments()) == 0
    Path(FILES["test"]).write_text(Path(FILES["test"]).read_text().replace(":level", ":sine", 1))
    assert "finished already" in capsys.readouterr().err
    assert main(arguments()) == 0
    assert "finished already" not in capsys.readouterr().err
    assert main(["plot", "study.yaml"]) == 0


def test_regression_tasks_and_files_train_by_squared_error():
    x, y, _ = xt.SyntheticTSDataset(regression(), 100, seed=0)[:]
    write_ts("a.ts", list(x.numpy()), y.tolist(), "@targetLabel true")
    sets = {"drawn": regression().to_config(), "file": {"train": "a.ts", "test": "a.ts"}}
    write(
        datasets=sets,
        metrics=None,
        splits={"train": 100, "val": 20, "test": 20},
        n_samples=20,
        training=LEARN,
    )
    assert main(arguments()) == 0
    results = xt.Results.load("out")
    assert results.performance()["r2"].min() > 0.7
    assert results.scores.groupby("dataset")["metric"].nunique().to_dict() == {
        "drawn": 3,
        "file": 1,
    }


OWN_CODE = """
import torch
from torch import nn
import xts_torch as xt

@xt.register_component
def staircase(window, height: float = 1.0):
    return height * (window.t // 2)

@xt.metrics.register_metric(higher_is_better=False)
def total(e, *, scale: float = 1.0):
    return scale * e.attributions.sum((1, 2))

def constant(model, x, target, Value):
    return torch.full_like(x, Value)

def size(attributions, mask):
    return mask.sum((1, 2))

def pick(model, x):
    return model(x)["p"]

class Last(nn.Linear):
    def forward(self, x):
        return {"p": super().forward(x.amax(1)).softmax(1)}
"""


def test_own_methods_metrics_components_and_ways_to_call_a_model(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(OWN_CODE)
    feature = {"function": "staircase", "length": 6, "start": 2}
    classes = [
        {"id": 0, "features": [feature]},
        {"id": 1, "features": [feature | {"params": {"height": 3}}]},
    ]
    write(
        imports="mine",
        datasets={"a": {"n_timesteps": 10, "normalization": "none", "classes": classes}},
        models=[
            {
                "class_path": "mine.Last",
                "forward": "mine.pick",
                "output": "probabilities",
                "data_format": "channels_last",
            }
        ],
        methods=[{"function": "mine.constant", "Value": 2}],
        metrics={"sum": {"metric": "total", "scale": 0.5}, "n": {"function": "mine.size"}},
        training={"max_epochs": 20, "learning_rate": 0.3, "batch_size": 8},
    )
    try:
        assert main(["plot", "study.yaml"]) == 1
        assert "Only `xts run` loads `imports`" in capsys.readouterr().err
        assert main(arguments()) == 0
    finally:
        del sys.modules["mine"], METRICS["total"], _COMPONENT_TYPES["staircase"]
    assert scores().groupby("metric")["value"].mean().to_dict() == {"n": 6, "sum": 10}
    assert xt.Results.load("out").performance()["accuracy"].item() == 1


def test_given_weights_are_scored_as_they_are(capsys):
    model = xt.models.FCN(1, 2, n_filters=4)
    torch.save(model.state_dict(), "mine.pt")
    write(datasets=ONE_SET, models=[{"model": "fcn", "n_filters": 4, "weights": "mine.pt"}])
    assert main(arguments()) == 0
    test = xt.SyntheticTSDataset(task(), 9, seed=0, split="test")
    expected = xt.compare(
        model, test, ["saliency", "random"], ["auc_pr_norm", "ds_gaussian"]
    ).scores
    pd.testing.assert_frame_equal(scores()[expected.columns], expected)

    torch.save(xt.models.FCN(1, 2, n_filters=4).state_dict(), "mine.pt")
    assert main(arguments()) == 0
    assert not scores()["value"].equals(expected["value"])
    for content, message in [
        (xt.models.FCN(1, 3, n_filters=4).state_dict(), "does not fit the model"),
        (model, "does not hold plain weights"),
    ]:
        torch.save(content, "mine.pt")
        assert main(arguments()) == 1
        assert message in capsys.readouterr().err


def test_recordings_in_a_study_count_by_their_content():
    np.savez("noise.npz", X=dataset()["X"])
    config = task(12).to_config()
    for spec in config["classes"]:
        spec["signals"] = [{"function": "recordings", "params": {"source": "noise.npz"}}]
    write(datasets={"a": config})
    assert main(arguments()) == 0
    assert "sha256" in str(xt.Results.load("out").settings["cells"][0]["definition"])
    np.savez("noise.npz", X=-dataset()["X"])
    before = scores()
    assert main(arguments()) == 0
    assert not scores().equals(before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "metrics.auc_pr_norm: it needs a mask, which Own lacks"),
        ({"datasets": {"a": FILES | {"test": "gone.ts"}}}, "datasets.a.test: there is no file"),
        ({"methods": [{"function": "math.nothing"}]}, "methods[0].function: cannot import"),
        ({"imports": ["absent"]}, "imports[0]: cannot import"),
    ],
)
def test_refusals_before_training(changes, message, capsys):
    write_files()
    write(**{"datasets": [FILES]} | changes)
    assert main(arguments()) == 1
    assert message in capsys.readouterr().err


def test_a_model_may_have_its_own_data_sets_and_training_and_the_training_set_is_the_reference():
    own = {"loss": "poly1", "monitor": "macro_f1", "max_epochs": 3}
    models = [
        {"model": "gru", "datasets": "short"},
        {"model": "transformer", "datasets": ["inline"], "training": own},
    ]
    write(models=models, methods=["augmented_occlusion"], metrics=["auprc"], target="true")
    assert main(arguments()) == 0
    cells = xt.Results.load("out").settings["cells"]
    assert [(c["dataset"], c["model"], c["epochs"]) for c in cells] == [
        ("inline", "transformer", 3),
        ("short", "gru", 2),
    ]
    model, (train, test) = (
        xt.models.Transformer(1, 2),
        xt.SyntheticTSDataset(task(), seed=0).splits(train=32, test=9).values(),
    )
    model.load_state_dict(torch.load(next(Path("out").glob("cells/inline*/weights.pt"))))
    expected = xt.compare(
        model, test, {"method": "augmented_occlusion", "reference": train}, "auprc", target="true"
    )
    assert scores()["value"][:9].tolist() == expected.scores["value"].tolist()
