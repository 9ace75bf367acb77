"""Real loggers and LightningCLI. Those marked `slow` need wandb, mlflow and jsonargparse."""

import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

import xts_torch as xt
from tests.helpers import QUIET, Module, dataset, loader, trainer

KEY = "xai/saliency/rma"


def fit(*loggers):
    watcher = xt.AttributionCallback(dataset(), metrics="rma")
    run = trainer(watcher, logger=list(loggers))
    run.fit(Module(), loader(), loader())
    means = watcher.history.query("true_class == 1").groupby("epoch")["value"].mean().tolist()
    assert run.callback_metrics[f"{KEY}/class_1"].item() == pytest.approx(means[-1])
    return pytest.approx(means)


def test_a_picture_that_fails_costs_no_training_run():
    class Fussy(CSVLogger):
        def log_image(self, **_):
            raise OSError("the disk is full")

    logger = Fussy("csv")
    with pytest.warns(UserWarning, match="Fussy did not take.*the disk is full"):
        means = fit(logger)
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv")[f"{KEY}/class_1"].dropna().tolist() == means


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*did not take")
def test_wandb(monkeypatch, tmp_path):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        fit(logger := WandbLogger(offline=True))
        assert {KEY, f"{KEY}/class_0"} <= set(logger.experiment.summary.keys())
    finally:
        wandb.finish()
    assert len(list(tmp_path.glob("wandb/offline*/files/media/images/**/*.png"))) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*did not take")
def test_mlflow_with_a_file_store_beside_another_logger(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    flow, table = MLFlowLogger(tracking_uri=(tmp_path / "runs").as_uri()), CSVLogger("csv")
    means = fit(flow, table)
    overall, by_class = (
        flow.experiment.get_metric_history(flow.run_id, k) for k in (KEY, f"{KEY}_class_1")
    )
    assert [entry.value for entry in by_class] == means
    assert [entry.step for entry in by_class] == [entry.step for entry in overall]
    assert pd.read_csv(f"{table.log_dir}/metrics.csv")[f"{KEY}/class_1"].dropna().tolist() == means
    assert len(list(tmp_path.glob("runs/**/attributions/*.png"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_classifier_from_lightning_cli_comes_back(subclass_mode, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])
    network = {
        "class_path": "xts_torch.models.FCN",
        "init_args": {"n_channels": 1, "n_classes": 3, "n_filters": 4},
    }
    model = {"network": network, "learning_rate": 0.02}
    cli = LightningCLI(
        xt.TimeSeriesClassifier,
        xt.SyntheticTSDataModule,
        subclass_mode_model=subclass_mode,
        save_config_callback=None,
        args={
            "fit": {
                "model": {"class_path": "xts_torch.TimeSeriesClassifier", "init_args": model}
                if subclass_mode
                else model,
                "data": {"source": "cbf", "n_train": 16, "n_val": 8},
                "trainer": QUIET
                | {"max_epochs": 1, "accelerator": "cpu", "enable_checkpointing": True},
            }
        },
    )
    [checkpoint] = Path().rglob("*.ckpt")
    loaded, x = xt.TimeSeriesClassifier.load_from_checkpoint(checkpoint), torch.randn(2, 1, 30)
    assert loaded.hparams["learning_rate"] == 0.02
    assert torch.equal(loaded.eval()(x), cli.model.eval()(x))
