import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

import xts_torch as xt
from tests.helpers import Module, Watched, generator_states, loader, noise, trainer
from xts_torch import Region, RelianceCallback, parts

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|many workers)")


def with_gain(n, n_channels=1, seed=0, **names):
    """Class 1 has a wave of three times the size."""
    y = torch.arange(n) % 2
    wave = torch.sin(torch.arange(24) / 2 + 6 * noise(n, n_channels, 1, seed=seed))
    wave = (wave - wave.mean(-1, keepdim=True)) * (1 + 2 * y[:, None, None])
    return xt.RecordedTSDataset(wave + noise(n, n_channels, 24, seed=seed) / 5, y, **names)


def spread(x):
    return 9 * (x[:, -1].std(1) - 1.4)


def logged(watcher, data):
    [values] = trainer(watcher).validate(Module(), DataLoader(data, 32), verbose=False)
    return values


def test_a_planted_gain_ends_as_the_scale():
    watcher = RelianceCallback()
    module = xt.TimeSeriesClassifier(xt.models.FCN(1, 2, n_filters=8), learning_rate=0.02)
    run = trainer(
        watcher, EarlyStopping("xai/reliance/scale", patience=9, strict=False), max_epochs=5
    )
    run.fit(module, DataLoader(with_gain(256), 32), DataLoader(with_gain(128, seed=1), 64))
    shares = {k.split("/")[2]: v.item() for k, v in run.callback_metrics.items() if "xai" in k}
    assert shares == pytest.approx({"level": 0, "scale": 1, "slope": 0, "noise": 0}, abs=0.15)
    assert len(watcher.plot().axes[0].lines) == 4


def test_the_default_takes_few_passes():
    network = Watched(spread)
    logged(RelianceCallback(network=network), with_gain(1000))
    assert 4 * 256 < sum(network.rows) <= 2500


def test_channels_and_the_users_parts_have_names():
    class Any(Module):
        def validation_step(self, batch):
            pass

    def keys(chosen):
        data = DataLoader(with_gain(64, 2, channel_names=["heat (K)", "pulse"]), 32)
        [values] = trainer(RelianceCallback(chosen, network=spread)).validate(
            Any(), data, verbose=False
        )
        return {key.removeprefix("xai/reliance/"): round(value) for key, value in values.items()}

    properties = {"level": 0, "scale": 1, "slope": 0, "noise": 0}
    assert keys(None) == properties | {"heat_K_": 0, "pulse": 1}
    assert keys({"gain": parts.Scale("pulse")}) == {"gain": 1}
    assert keys([parts.Level(), Region(0, steps=(0, 9))]) == {"level": 0, "stretch_0_0_9": 0}
    with pytest.warns(xt.ValidityWarning, match="the part broken was not measured"):
        assert keys({"broken": lambda x, other: 1 / 0, "gain": parts.Scale()}) == {"gain": 1}


def test_nothing_is_logged_while_all_series_get_one_answer():
    watcher = RelianceCallback(network=lambda x: 9 + x[:, 0, 0])
    assert logged(watcher, with_gain(32)) == {}
    assert watcher.history.empty


def test_the_training_is_bit_identical_and_resumes():
    def fit(*callbacks, **options):
        module, run = Module(), trainer(*callbacks, max_epochs=2 + len(options))
        run.fit(module, loader(20, shuffle=True), DataLoader(with_gain(32), 8), **options)
        return run, module.state_dict(), generator_states()

    first, second = (RelianceCallback(network=spread) for _ in range(2))
    run, weights, states = fit(first, RelianceCallback(prefix="own"))
    run.save_checkpoint("last.ckpt")
    _, plain_weights, plain_states = fit()
    torch.testing.assert_close(weights, plain_weights, atol=0, rtol=0)
    assert states == plain_states
    fit(second, ckpt_path="last.ckpt")
    pd.testing.assert_frame_equal(second.history[:8], first.history)
    assert (
        second.history.groupby("part")["share"].agg(["nunique", "size"]).values.tolist()
        == [[1, 3]] * 4
    )
