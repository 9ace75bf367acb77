"""Tasks, models and probes that several test modules use."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import xts_torch as xt
from xts_torch.metrics.registry import METRICS

ROOT = Path(__file__).parents[1]
CARD = "sim" if os.environ.get("XTS_SIMULATE") else "cuda"  # what the `cuda` tests run on
FIXTURES = Path(__file__).parent / "fixtures"
METRIC_NAMES = list(METRICS)
REFERENCE = xt.RecordedTSDataset(torch.linspace(-9, 9, 180).sin().view(3, 2, 30), [0, 1, 0])
# Options that make the slow methods quick, or that a method cannot do without.
FEW_STEPS = {
    "timing": {"n_steps": 4},
    "dynamask": {"n_steps": 3, "learning_rate": 1, "size_weight": 0},
    "extremal_mask": {"n_steps": 3},
    "augmented_occlusion": {"reference": REFERENCE},
}
BUILT_IN = [
    n
    for n, f in xt.list_components().items()
    if f.__module__.startswith("xts_torch.data.synthetic.components")
    and n != "recordings"  # which needs a source
]


def task(n_timesteps=24, **settings):
    """A level or a longer sine in noise, so that masks differ in size."""
    return (
        xt.TimeSeriesBuilder(n_timesteps, **settings)
        .for_class(0)
        .add_signal(xt.gaussian_noise())
        .add_feature(xt.constant(3), random_location=True, length_pct=0.2)
        .for_class(1)
        .add_signal(xt.gaussian_noise())
        .add_feature(xt.seasonal(4, 3), random_location=True, length_pct=(0.3, 0.5))
    )


def dataset(n_samples=12, **settings):
    return xt.SyntheticTSDataset(task(**settings), n_samples, seed=0)


def every_component(n_timesteps=40, n_dimensions=2):
    """One class for each built-in component, which serves as its signal and its feature."""
    builder = xt.TimeSeriesBuilder(n_timesteps, n_dimensions=n_dimensions, random_state=0)
    for label, name in enumerate(BUILT_IN):
        builder.for_class(label).add_signal(xt.gaussian_noise(sigma=xt.Uniform(0.5, 1)))
        if name == "manual":
            builder.add_feature(xt.manual([1, 2, 3]), length=3, start=(0, 9), mode="replace")
            continue
        component = xt.list_components()[name]()
        builder.add_signal(component)
        builder.add_feature(
            component, length_pct=(0.3, 0.6), random_location=True, shared_location=False
        )
    builder.add_feature(
        xt.peak(xt.Normal(2, 1), xt.Choice([3, 5])),
        length=[6, 8],
        random_location=True,
        n_channels=1,
        mask="support",
    )
    return builder


def cnn(n_channels=1, n_outputs=2):
    model = nn.Sequential(
        nn.Conv1d(n_channels, 4, 3, padding=1),
        nn.BatchNorm1d(4),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.AdaptiveAvgPool1d(2),
        nn.Flatten(),
        nn.Linear(8, n_outputs),
    )
    nn.init.normal_(model[1].running_mean, std=0.3)
    return model


class Recurrent(nn.Module):
    def __init__(self, n_channels):
        super().__init__()
        self.lstm, self.head = nn.LSTM(n_channels, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(x.mT)[0].mean(1))


class Watched(nn.Module):
    """Notes the number of rows in each forward pass."""

    def __init__(self, model):
        super().__init__()
        self.model, self.rows = model, []

    def forward(self, x):
        self.rows.append(len(x))
        return self.model(x)


class Transposed(nn.Module):
    """Takes (N, T, C) for a model of (N, C, T)."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x.mT)


class Operations(TorchDispatchMode):
    """Lists the tensor operations that run inside it."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(str(func))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


def generator_states():
    numpy_state = np.random.get_state()
    return (
        random.getstate(),
        numpy_state[1].tobytes(),
        numpy_state[2],
        torch.get_rng_state().tolist(),
    )


def start_python(*arguments, env=(), **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | dict(env)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes, **options
    )


def run_python(*arguments, **options):
    """Run Python to a successful end; return what it printed to stdout and to stderr."""
    with start_python(*arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.terminate()
    assert process.returncode == 0, err
    return out, err


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return run_python(*launcher, "--nproc-per-node=2", *arguments)


class Masked(nn.Module):
    """A convolutional classifier that ignores what lies past `length`."""

    def __init__(self, n_channels=2, n_outputs=2):
        super().__init__()
        self.conv, self.relu = nn.Conv1d(n_channels, 4, 3, padding=1), nn.ReLU()
        self.head = nn.Linear(4, n_outputs)

    def forward(self, x, length):
        valid = torch.arange(x.shape[-1], device=x.device) < length.view(-1, 1, 1)
        features = self.relu(self.conv(x.where(valid, 0))) * valid
        return self.head(8 * features.sum(-1) / length[:, None])


def dicts(**columns):
    """Turn columns into a list of dict samples."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def scores_of(model, data, methods="saliency", metrics="ds_zero", **options):
    return xt.compare(model, data, methods, metrics, **options).scores["value"].to_numpy()


def same(got, expected, atol=1e-5):
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(got, expected, atol=atol, rtol=1e-4)


def write_ts(path, series, labels, header="@classLabel true"):
    """Write series `(C, T)` as the archives do; a bare `@classLabel true` gets its list."""
    names = " ".join(map(str, dict.fromkeys(labels))) if header == "@classLabel true" else ""
    cases = [
        ":".join([*(",".join(map(repr, channel.tolist())) for channel in one), str(label)])
        for one, label in zip(series, labels, strict=True)
    ]
    text = "\n".join(
        ["# Made up: for a test", "@problemName own", f"{header} {names}", "@data", *cases, ""]
    )
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)
