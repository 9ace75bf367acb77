import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import xts_torch as xt
from tests.helpers import QUIET, Module, cnn, task, trainer


def data(**options):
    return xt.SyntheticTSDataModule(
        task(), **{"n_train": 10, "n_val": 4, "n_test": 4, "batch_size": 4} | options
    )


def seen(datamodule, *callbacks, resume=None, **options):
    module = Module()
    trainer(*callbacks, max_epochs=3, enable_checkpointing=bool(callbacks), **options).fit(
        module, datamodule, ckpt_path=resume
    )
    return [tuple(row) for row in module.seen]


def test_without_resampling_each_epoch_shuffles_the_same_samples():
    datamodule = data(seed=0, on_device=True)
    rows = seen(datamodule)
    assert rows[:10] != rows[10:20]
    assert sorted(rows) == sorted(map(tuple, 3 * datamodule.datasets["train"]["X"][:, 0].tolist()))


@pytest.mark.parametrize("workers", [0, 2])
def test_with_resampling_no_sample_repeats(workers):
    rows = seen(data(seed=0, resample=True, num_workers=workers))
    third = xt.SyntheticTSDataset(task(), 10, seed=0)
    third.set_epoch(2)
    assert len(set(rows)) == 30
    torch.testing.assert_close(torch.tensor(rows[20:]), third["X"][:, 0])


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize(("resample", "workers"), [(True, 0), (True, 2), (False, 0)])
@pytest.mark.parametrize(
    ("saving", "step", "n_before"),
    [
        pytest.param({}, 3, 10, id="epoch end"),
        pytest.param({"save_on_train_epoch_end": False}, 3, 10, id="validation end"),
        pytest.param({"every_n_train_steps": 1}, 4, 14, id="mid-epoch"),
        pytest.param({"every_n_train_steps": 1}, 6, 20, id="last batch"),
    ],
)
def test_a_resumed_run_sees_what_an_unbroken_one_does(resample, workers, saving, step, n_before):
    # No seed is given, so the checkpoint has to bring it.
    unbroken = seen(
        data(resample=resample), ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)
    )
    assert (
        seen(data(resample=resample, num_workers=workers), resume=f"saved/step={step}.ckpt")
        == unbroken[n_before:]
    )


def test_outside_a_trainer_the_samplers_epoch_decides():
    loader = data(seed=0, resample=True).train_dataloader()
    first = next(iter(loader))
    loader.sampler.set_epoch(1)
    assert not torch.equal(next(iter(loader)).x, first.x)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_the_classifier_learns_the_task(n_outputs):
    module = xt.TimeSeriesClassifier(cnn(1, n_outputs), learning_rate=0.05, restart_period=2)
    run, datamodule = trainer(max_epochs=6), data(seed=0, n_train=256, n_test=100, batch_size=32)
    run.fit(module, datamodule)
    assert run.test(module, datamodule, verbose=False)[0]["test_accuracy"] > 0.9
    assert run.optimizers[0].param_groups[0]["lr"] == 0.05  # restarted after 2 + 4 epochs


@pytest.mark.filterwarnings("ignore")
def test_it_serves_the_older_namespace_and_leaves_the_modules_hooks_alone():
    import pytorch_lightning as legacy

    class Old(legacy.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = cnn(), []

        training_step, configure_optimizers = Module.training_step, Module.configure_optimizers

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return -batch[0], batch[1]

    module = Old()
    legacy.Trainer(max_epochs=3, accelerator="cpu", **QUIET).fit(module, data(seed=0))
    assert [tuple(-value for value in row) for row in module.seen] == seen(data(seed=0))
