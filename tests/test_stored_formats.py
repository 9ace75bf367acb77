"""What users have stored must open and reproduce for good. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import xts_torch as xt
from tests.helpers import FIXTURES
from tests.lightning.rig import Module, loader, trainer
from xts_torch.cli import main

V1 = FIXTURES / "v1"
PINNED = dict(np.load(V1 / "samples.npz"))


def pinned_batch(name):
    """Samples of a preset, or of the file that uses every component and keyword."""
    options = {"n_samples": 10**9, "seed": 7, "split": "test"}
    data = (
        xt.SyntheticTSDataset.from_yaml(V1 / "task.yaml", **options)
        if name == "task"
        else xt.SyntheticTSDataset(name, **options)
    )
    data.set_epoch(3)
    x, y, mask = data[[-1, *range(39 if name == "task" else 3)]]
    return {"x": x[:, :3].numpy(), "y": y.numpy(), "mask": mask.numpy()}


@pytest.mark.parametrize("name", sorted({key.partition(".")[0] for key in PINNED}))
def test_a_seed_gives_the_pinned_samples(name):
    for column, values in pinned_batch(name).items():
        np.testing.assert_allclose(values, PINNED[f"{name}.{column}"], atol=2e-5)


def test_a_study_folder_opens_resumes_and_reproduces(capsys):
    shutil.copytree(V1 / "study", "out")
    stored = xt.Results.load("out")
    assert stored.scores.shape == (6 * 3 * 3, 9)
    assert main(["run", str(V1 / "study.yaml"), "--out", "out"]) == 0
    assert "1 of 1 cells are finished already" in capsys.readouterr().err
    pd.testing.assert_frame_equal(xt.Results.load("out").scores, stored.scores, check_exact=True)
    assert "weighted F1" in Path("out/report.html").read_text(encoding="utf-8")

    model = xt.models.FCN(1, 3, n_filters=2)
    model.load_state_dict(torch.load(next(Path("out").glob("cells/*/weights.pt"))))
    test = xt.SyntheticTSDataset(
        xt.load_preset("cbf").clone(n_timesteps=16), 6, seed=1, split="test"
    )
    methods = ["saliency", {"method": "occlusion", "baseline": "fixed_uniform"}, "random"]
    again = xt.compare(model, test, methods, ["auc_pr_norm", "rma", "ds_gaussian"], seed=1).scores
    pd.testing.assert_frame_equal(again, stored.scores[again.columns], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_restores_the_callbacks_history():
    callback = xt.AttributionCallback(methods=["saliency", "random"], n_samples=3)
    trainer(callback, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path=V1 / "callback.ckpt"
    )
    pd.testing.assert_frame_equal(callback.history[:12], pd.read_csv(V1 / "history.csv"))
    assert callback.history["epoch"][12:].tolist() == [2] * 6
