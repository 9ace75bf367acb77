import copy
import pickle

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import xts_torch as xt
from tests.helpers import (
    METRIC_NAMES,
    Headless,
    Module,
    dataset,
    generator_states,
    loader,
    same,
    task,
    trainer,
)

KEY = "xai/saliency/rma"


def callback(**options):
    return xt.AttributionCallback(**{"dataset": dataset(), "metrics": ["rma"]} | options)


def last_values(watcher):
    return watcher.history["value"].tolist()[-12:]


def expected_values(network):
    return pytest.approx(xt.compare(network, dataset(), "saliency", "rma").scores["value"].tolist())


@pytest.mark.parametrize("validate", [True, False])
def test_training_is_bit_identical(validate):
    def fit(*callbacks):
        module = Module()
        # Validation falls inside an accumulation, while gradients are pending.
        run = trainer(
            *callbacks,
            accumulate_grad_batches=3,
            val_check_interval=2,
            limit_val_batches=int(validate),
        )
        run.fit(module, loader(20, shuffle=True), loader())
        return module.state_dict(), [m.training for m in module.modules()], generator_states()

    watcher = callback(
        methods=["gradient_shap", "lime", "deep_lift"], metrics=["rma", "ds_gaussian"], n_samples=2
    )
    (weights, *rest), (expected, *expected_rest) = fit(watcher), fit()
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert rest == expected_rest
    assert watcher.history["epoch"].value_counts().tolist() == [24 if validate else 12] * 2


def test_logged_values_history_and_figures():
    watcher, module = callback(), Module()
    loggers = [TensorBoardLogger("board"), CSVLogger("csv")]
    run = trainer(watcher, logger=loggers, max_epochs=3)
    run.fit(module, loader(), loader())
    history = watcher.history
    # The sanity check has left no entry.
    assert history.groupby(["epoch", "step"]).size().to_dict() == {
        (0, 3): 12,
        (1, 6): 12,
        (2, 9): 12,
    }
    assert last_values(watcher) == expected_values(module)
    assert run.callback_metrics[f"{KEY}/class_1"].item() == pytest.approx(
        history.query("epoch == 2 and true_class == 1")["value"].mean()
    )

    means = pytest.approx(history.groupby("epoch")["value"].mean().tolist())
    board = EventAccumulator(loggers[0].log_dir).Reload()
    assert [event.value for event in board.Scalars(KEY)] == means
    assert len(board.Images("xai/attributions")) == 3
    assert pd.read_csv(f"{loggers[1].log_dir}/metrics.csv")[KEY].dropna().tolist() == means
    assert watcher.plot().axes[0].lines[0].get_ydata().tolist() == means


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_validate_and_test_explain_their_own_set(stage):
    watcher, module = callback(dataset=None), Module()
    [logged] = getattr(trainer(watcher), stage)(module, DataLoader(dataset(), 5), verbose=False)
    assert last_values(watcher) == expected_values(module)
    assert logged[KEY] == pytest.approx(watcher.history["value"].mean())
    assert set(watcher.history["stage"]) == {stage}


@pytest.mark.filterwarnings("ignore:.*validation_step")
def test_plain_pairs_get_the_degradation_score_and_no_set_is_an_error():
    watcher = xt.AttributionCallback()
    trainer(watcher).fit(Module(), loader(), loader())
    assert set(watcher.history["metric"]) == {"ds_donor"}
    with pytest.raises(ValueError, match="pass the callback a dataset"):
        trainer(xt.AttributionCallback()).fit(Module(), loader())


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true", "bf16-true"])
def test_other_precisions(precision):
    watcher, module = callback(), Module()
    trainer(watcher, precision=precision).fit(module, loader(), loader())
    assert last_values(watcher) == expected_values(module)


@pytest.mark.slow
def test_a_compiled_model():
    watcher, module = callback(methods=["guided_backprop"]), Module()
    trainer(watcher, max_epochs=1).fit(torch.compile(module, backend="eager"), loader(), loader())
    expected = xt.compare(module.net, dataset(), "guided_backprop", "rma").scores["value"]
    assert last_values(watcher) == pytest.approx(expected.tolist())


def test_a_module_without_forward_names_its_network():
    with pytest.raises(ValueError, match=r"AttributionCallback\(network='net'\)"):
        trainer(callback()).fit(Headless(), loader(), loader())
    watcher, module = callback(network="net"), Headless()
    trainer(watcher).fit(module, loader(), loader())
    assert last_values(watcher) == expected_values(module.net)


@pytest.mark.parametrize("validation", [[loader()], []], ids=["validation", "none"])
def test_checkpoints_and_early_stopping_monitor_its_keys(validation):
    watcher, saver = callback(), ModelCheckpoint("saved", monitor=KEY, mode="max")
    stopper = EarlyStopping(f"{KEY}/class_0", min_delta=1, patience=2, mode="max")
    run, module = (
        trainer(watcher, saver, stopper, max_epochs=9, enable_checkpointing=True),
        Module(),
    )
    run.fit(module, loader(), *validation)
    means = watcher.history.groupby("epoch")["value"].mean()
    assert len(means) == 3
    assert saver.best_model_score.item() == pytest.approx(means.max())
    run.test(module, loader(), ckpt_path="best", verbose=False)
    assert watcher.history["stage"].value_counts().to_dict() == {"fit": 36, "test": 12}


def test_two_instances_keep_their_histories_across_a_resume():
    def pair():
        return callback(), callback(prefix="other", n_samples=3)

    first, second = pair(), pair()
    run = trainer(*first)
    run.fit(Module(), loader(), loader())
    run.save_checkpoint("last.ckpt")
    assert {KEY, "other/saliency/rma"} <= set(run.callback_metrics)
    trainer(*second, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path="last.ckpt", weights_only=True
    )
    for before, after in zip(first, second, strict=True):
        pd.testing.assert_frame_equal(after.history.query("epoch < 2"), before.history)
        assert len(after.history) == 1.5 * len(before.history)


def test_clashing_keys_are_warned_of():
    first = callback()
    run = trainer(first, callback(n_samples=3))
    with pytest.warns(UserWarning, match="prefix="):
        run.validate(Module(), loader(), verbose=False)
    assert run.callback_metrics[KEY].item() == pytest.approx(first.history["value"].mean())


def test_a_monitored_score_is_never_stale():
    sparse = callback(every_n_epochs=2)
    stopping = EarlyStopping(KEY, patience=9)
    trainer(sparse, stopping, max_epochs=4).fit(Module(), loader(), loader())
    assert set(sparse.history["epoch"]) == {0, 1, 2, 3}


@pytest.mark.filterwarnings("error::xts_torch.ValidityWarning")
def test_a_model_with_one_answer_gets_donors_by_their_labels():
    watcher = xt.AttributionCallback(network=lambda x: 1 + x.mean((1, 2)) / 100 + x[:, 0, 0] / 100)
    [logged] = trainer(watcher).validate(Module(), loader(), verbose=False)
    assert set(watcher.history["predicted_class"]) == {1}
    assert watcher.history["value"].notna().all()
    assert "xai/saliency/ds_donor" in logged


def test_the_same_samples_are_scored_while_the_dataset_moves_on():
    data, module = dataset(), Module()
    watcher = callback(dataset=data)
    data.set_epoch(5)
    trainer(watcher).validate(module, loader(), verbose=False)
    assert last_values(watcher) == expected_values(module)


def test_nan_is_never_logged():
    data = xt.SyntheticTSDataset(task().for_class(2).add_signal(xt.gaussian_noise()), 9, seed=0)
    [logged] = trainer(callback(dataset=data, network=xt.models.FCN(1, 3))).validate(
        Module(), loader(), verbose=False
    )
    assert set(logged) == {KEY, f"{KEY}/class_0", f"{KEY}/class_1"}
    diverged = Module()
    diverged.net[1][0].weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="no scores in epoch 0"):
        assert trainer(callback()).validate(diverged, loader(), verbose=False) == [{}]


def test_it_works_in_the_older_namespace():
    legacy = pytest.importorskip("pytorch_lightning")

    class Old(legacy.LightningModule):
        def forward(self, x):
            return x.square().mean((1, 2))

        def validation_step(self, batch):
            pass

    [logged] = legacy.Trainer(callbacks=[callback()], logger=False, accelerator="cpu").validate(
        Old(), loader()
    )
    assert logged[KEY] > 0.4


def test_it_can_be_sent_to_spawned_processes():
    copy = pickle.loads(pickle.dumps(callback(metrics=METRIC_NAMES, n_samples=2)))
    [logged] = trainer(copy).validate(Module(), loader(), verbose=False)
    assert {key.split("/")[2] for key in logged} == set(METRIC_NAMES) - {"selectivity"}  # no decoy


def test_it_explains_the_averaged_weights_that_were_validated():
    class Noting(Module):
        def validation_step(self, batch):
            validated[:] = [copy.deepcopy(self.net)]

    validated, callback = [], xt.AttributionCallback(metrics="ds_zero")
    watched, alone = Noting(), Noting()
    for module, more in ((alone, []), (watched, [callback])):
        torch.manual_seed(0)
        trainer(EMAWeightAveraging(decay=0.99), *more).fit(module, loader(), loader())
    expected = xt.compare(validated[0], loader().dataset, "saliency", "ds_zero").scores["value"]
    same(callback.history.query("epoch == 1")["value"], expected)
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), rtol=0, atol=0)
