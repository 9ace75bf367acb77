"""Tasks, models and probes that several test modules use."""

import inspect
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import xts_torch as xt
from xts_torch import metrics
from xts_torch.attribution.registry import METHODS
from xts_torch.metrics.registry import METRICS

ROOT = Path(__file__).parents[1]
CARD = "sim" if os.environ.get("XTS_SIMULATE") else "cuda"  # what the `cuda` tests run on
FIXTURES = Path(__file__).parent / "fixtures"
# What needs donors has tests of its own, since an untrained model may have none.
METRIC_NAMES = [name for name in METRICS if name not in ("faithfulness", "ds_donor", "ds_typical")]
METHOD_NAMES = [name for name, method in METHODS.items() if method.fill == "zero"]
REFERENCE = xt.RecordedTSDataset(torch.linspace(-9, 9, 180).sin().view(3, 2, 30), [0, 1, 0])
# Options that make the slow methods quick, or that a method cannot do without.
FEW_STEPS = {
    "timing": {"n_steps": 4},
    "dynamask": {"n_steps": 3, "learning_rate": 1, "size_weight": 0},
    "extremal_mask": {"n_steps": 3},
    "augmented_occlusion": {"reference": REFERENCE},
}
QUICK = {
    "integrated_gradients": {"n_steps": 5},
    "shapley_value_sampling": {"n_samples": 2},
    "gradient_shap": {"n_samples": 4, "stdevs": 0.1},
    "smoothgrad": {"nt_samples": 4},
    "deep_lift_shap": {"n_baselines": 2},
    "untrained": {"of": {"method": "integrated_gradients", "n_steps": 3}},
    **FEW_STEPS,
    "occlusion": {"window": 3, "stride": 2},
}
BUILT_IN = [
    n
    for n, f in xt.list_components().items()
    if f.__module__.endswith("components") and n != "recordings"  # which needs a source
]


def task(n_timesteps=24, **settings):
    """A level or a longer sine in noise, so that masks differ in size."""
    return (
        xt.TimeSeriesBuilder(n_timesteps, **{"normalization": "zscore"} | settings)
        .for_class(0)
        .add_signal(xt.gaussian_noise())
        .add_feature(xt.constant(3), random_location=True, length_pct=0.2)
        .for_class(1)
        .add_signal(xt.gaussian_noise())
        .add_feature(xt.seasonal(4, 3), random_location=True, length_pct=(0.3, 0.5))
    )


def dataset(n_samples=12, **settings):
    return xt.SyntheticTSDataset(task(**settings), n_samples, seed=0)


def with_decoys(n_samples=12):
    """Two channels, and in each class a feature and a decoy that never overlap."""
    builder = xt.TimeSeriesBuilder(24, n_dimensions=2)
    for label in (0, 1):
        builder.for_class(label, windows="disjoint").add_signal(xt.gaussian_noise())
        builder.add_feature(xt.constant(6 * label - 3), random_location=True, length=5)
        builder.add_decoy(xt.seasonal(4, 3), random_location=True, length=6)
    return xt.SyntheticTSDataset(builder, n_samples, seed=0)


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


class Log(list):
    """What a pass adds to a plain list in a model is undone afterwards."""


class Watched(nn.Module):
    """Notes the number of rows in each forward pass."""

    def __init__(self, model):
        super().__init__()
        self.model, self.rows = model, Log()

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
    assert np.isfinite(np.asarray(expected)).any()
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


class Attentive(nn.Module):
    def __init__(self, n_channels):
        super().__init__()
        self.embed, self.head = nn.Linear(n_channels, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.mT)).mean(1))


MODELS = {
    "cnn": cnn,
    "lstm": Recurrent,
    "transformer": Attentive,
    "single logit": lambda c: cnn(c, 1),
}


def mid_training(model):
    """Give a model gradients, a hook of its own and one frozen module."""
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    list(model.children())[1].eval()
    model.register_forward_hook(lambda *_: None)
    return model


def snapshot(model, x):
    modules = [
        (m.training, sorted(vars(m)), [list(v) for k, v in vars(m).items() if k.endswith("_hooks")])
        for m in model.modules()
    ]
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x]
    flags = x.requires_grad, torch.is_grad_enabled(), torch.backends.cudnn.enabled
    return modules, [t.tolist() for t in tensors], flags, generator_states()


QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, **options):
    return Trainer(
        callbacks=list(callbacks), **QUIET | {"accelerator": "cpu", "max_epochs": 2} | options
    )


def loader(n=12, **options):
    """Batches of plain (x, y)."""
    return DataLoader(TensorDataset(*dataset(n)[:][:2]), 4, **options)


class Headless(LightningModule):
    """Has dropout, a live and a frozen BatchNorm, and no `forward`. Notes what it trains on."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.BatchNorm1d(1).eval(), cnn())
        self.seen = []

    def training_step(self, batch):
        self.seen += batch[0].flatten(1).tolist()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.net(batch[0])

    def test_step(self, batch):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Module(Headless):
    def forward(self, x):
        return self.net(x)


def peak_tensor_bytes(work):
    with profile(profile_memory=True) as recorded:
        work()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


LOCALISATION_NAMES = [
    name
    for name in metrics.__all__
    if name.islower()
    and name != "selectivity"
    and [*inspect.signature(getattr(metrics, name)).parameters][:2] == ["attributions", "mask"]
]
LOCALISATION = {name: getattr(metrics, name) for name in LOCALISATION_NAMES} | {
    "linear": partial(metrics.auc_pr_score, ties="linear")
}
every_metric = pytest.mark.parametrize("metric", LOCALISATION.values(), ids=LOCALISATION)


@st.composite
def tied_maps(draw, longest=25):
    """A map with many ties, in a type that either way of sorting serves, and a proper mask."""
    n = draw(st.integers(2, longest))
    values = draw(
        st.lists(st.sampled_from([-2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 30.0]), min_size=n, max_size=n)
    )
    n_masked = draw(st.integers(1, n - 1))
    mask = draw(st.permutations([True] * n_masked + [False] * (n - n_masked)))
    return np.array(values, draw(st.sampled_from(["float32", "float64"]))), np.array(mask)


def one(metric, values, mask, **options):
    return metric(np.asarray(values)[None], np.asarray(mask)[None], **options).item()


def regression(**settings):
    builder = xt.TimeSeriesBuilder(
        30, **{"normalization": "none", "target": "amplitude"} | settings
    )
    builder.for_class(0).add_signal(xt.gaussian_noise(sigma=0.2))
    return builder.add_feature(xt.gaussian_pulse(xt.Uniform(1, 3)), length=9, random_location=True)


STUDY = {
    "datasets": {"inline": task().to_config(), "short": {"preset": "cbf", "n_timesteps": 16}},
    "models": [{"model": "fcn", "n_filters": 4}],
    "splits": {"train": 32, "val": 8, "test": 9},
    "training": {"max_epochs": 2, "batch_size": 16},
    "methods": ["saliency", "random"],
    "metrics": ["auc_pr_norm", "ds_gaussian"],
}


ONE_SET = {"inline": STUDY["datasets"]["inline"]}


def write(**changes):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))


def arguments(*flags, out="out"):
    return ["run", "study.yaml", "--out", out, "--device", "cpu", *flags]


def scores(out="out"):
    return xt.Results.load(out).scores


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def walks(*shape, seed=0):
    return noise(*shape, seed=seed).cumsum(-1)


def flat(text):
    return " ".join(str(text).split())


# One of each kind, in channel 1. `Length` has no channels, and needs padded series.
EVERY_PART = {
    "level": xt.parts.Level(1),
    "scale": xt.parts.Scale(1),
    "slope": xt.parts.Slope(1),
    "noise": xt.parts.Noise(1),
    "gaps": xt.parts.Gaps(1),
    "event": xt.parts.Event(3, 1, [-1, 2, -1]),
    "stretch": xt.Region(1, steps=(10, 30)),
    "band": xt.Region(1, frequencies=(0.1, 0.2)),
    "channel": xt.Region(1),
}
