"""Recomputing only what an edit changes gives what whole passes give."""

import copy
import random

import captum.attr as captum
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import xts_torch as xt
from benchmarks.sets import eeg_net
from tests.helpers import (
    CARD,
    Recurrent,
    Transposed,
    dataset,
    dicts,
    mid_training,
    peak_tensor_bytes,
    same,
    scores_of,
    snapshot,
)
from xts_torch.core.batch import Batch
from xts_torch.engine.edited_outputs import SetOutputs, along_orderings, graph_of
from xts_torch.engine.edits import Orderings, Segments
from xts_torch.engine.incremental import EditPlan
from xts_torch.engine.table import Table, TablePlan
from xts_torch.metrics import perturbation_curves
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.options import Options
from xts_torch.predict.preparing import prepared


class Wired(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def convolution(rng, n_in, n_out):
    """One that keeps the length."""
    width, dilation = rng.randint(1, 6), rng.randint(1, 3)
    options = {
        "dilation": dilation,
        "groups": rng.choice([1, 2] if n_in % 2 == n_out % 2 == 0 else [1]),
        "bias": rng.random() < 0.7,
    }
    reach, mode = (width - 1) * dilation, rng.choice(["zeros", "reflect", "replicate"])
    kind = rng.choice(["same", "padded on the left", "cut on the right"])
    if kind == "same":
        return nn.Conv1d(n_in, n_out, width, padding="same", padding_mode=mode, **options)
    if kind == "padded on the left":
        mode = mode.replace("zeros", "constant")
        return Wired(
            lambda x, conv: conv(F.pad(x, (reach, 0), mode)),
            nn.Conv1d(n_in, n_out, width, **options),
        )
    return Wired(
        lambda x, conv: conv(x)[:, :, : x.shape[-1]],
        nn.Conv1d(n_in, n_out, width, padding=reach, **options),
    )


def batch_norm(n):
    layer = nn.BatchNorm1d(n)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        values.data.add_(torch.rand(n) - 0.4)
    return layer


def block(rng, n):
    """Channels stay n."""
    return rng.choice(
        [
            lambda: nn.Sequential(convolution(rng, n, n), batch_norm(n), nn.ReLU(inplace=True)),
            lambda: nn.Sequential(
                rng.choice(
                    [
                        nn.GELU(),
                        nn.Tanh(),
                        nn.LeakyReLU(inplace=True),
                        nn.SiLU(),
                        nn.ELU(),
                        nn.PReLU(n),
                    ]
                ),
                batch_norm(n),
            ),
            lambda: Wired(
                lambda x, conv, drop: drop(conv(x)).add_(x).relu_(),
                convolution(rng, n, n),
                nn.Dropout(),
            ),
            lambda: Wired(
                lambda x, a, b: a(x).tanh() * b(x).sigmoid() - 0.5 * x,
                convolution(rng, n, n),
                convolution(rng, n, n),
            ),
            lambda: Wired(
                lambda x, a, b: torch.cat([a(x), b(F.max_pool1d(x, 3, 1, 1)), x[:, :2]], 1),
                convolution(rng, n, n - 3),
                nn.Conv1d(n, 1, 1),
            ),
            lambda: nn.Conv1d(
                n, n, rng.randint(1, 5), stride=rng.randint(2, 3), padding=rng.randint(0, 2)
            ),
            lambda: nn.MaxPool1d(
                3,
                rng.randint(1, 3),
                rng.randint(0, 1),
                rng.randint(1, 2),
                ceil_mode=rng.random() < 0.5,
            ),
            lambda: nn.AvgPool1d(rng.randint(2, 3), rng.randint(1, 2), rng.randint(0, 1)),
        ]
    )()


POOLS = [
    lambda x: x.mean(-1),
    lambda x: x.sum(2) / x.size(2),
    lambda x: x.amax(-1),
    lambda x: x.permute(0, 2, 1).max(1).values,
    lambda x: F.adaptive_avg_pool1d(x, 1).view(x.size(0), -1),
    lambda x: F.adaptive_max_pool1d(x, 1).squeeze(-1),
    lambda x: x[:, :, 1:].mean(-1) * x.amax(-1, keepdim=True).flatten(1),
    lambda x: x[:, :, -1],
]


def random_network(seed, n_channels):
    rng, n = random.Random(seed), 4
    torch.manual_seed(seed)
    head = rng.choice(
        [
            nn.Linear(n, 3),
            nn.Linear(n, 1),
            nn.Sequential(
                nn.Linear(n, 5), batch_norm(5), nn.ReLU(), nn.LayerNorm(5), nn.Linear(5, 2)
            ),
        ]
    )
    trunk = [convolution(rng, n_channels, n), *(block(rng, n) for _ in range(rng.randint(1, 3)))]
    return nn.Sequential(*trunk, Wired(POOLS[seed % len(POOLS)]), head)


def counted(work, model, incremental=True):
    """Return what `work` gives, and how many whole series the model had to read for it."""
    rows = []

    def forward(model, x):
        rows.append(len(x))
        return model(x)

    return work(xt.Predictor(model, forward=forward, incremental=incremental)), sum(rows)


def both(work, model):
    (fast, few), (whole, many) = (counted(work, model, flag) for flag in (True, False))
    assert all(part.isfinite().all() for part in (whole if isinstance(whole, tuple) else [whole]))
    torch.testing.assert_close(fast, whole, atol=1e-5, rtol=0)
    assert few < many / 2


def occluded(x, **options):
    return lambda model: xt.CaptumAdapter(model, "occlusion", sign="signed", **options).attribute(x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(48))
def test_random_networks(seed):
    n_channels, n_steps = 1 + seed % 3, 250 + seed
    model, x = random_network(seed, n_channels), torch.randn(2, n_channels, n_steps)
    both(occluded(x, baseline="gaussian", window=1 + seed % 4, stride=1 + seed % 4 // 2), model)
    edges_first = torch.randn_like(x) + 9 * (torch.arange(n_steps) - n_steps / 2).abs().ge(
        n_steps / 2 - 5
    )
    both(
        lambda m: perturbation_curves(m, x, edges_first, n_points=70, perturbation="gaussian"),
        model,
    )


@pytest.mark.parametrize("name", ["FCN", "ResNet", "InceptionTime"])
@pytest.mark.slow
def test_a_whole_curve_of_1000_steps(name, monkeypatch):
    model, x = getattr(xt.models, name)(1, 2, n_filters=2), torch.randn(1, 1, 1000)
    model.head.weight.data *= 30
    if name == "FCN":  # in one leg, so that any drift adds up
        monkeypatch.setattr(
            "xts_torch.engine.edited_outputs._stretches", lambda first, last, _: [(first, last)]
        )
    both(lambda m: perturbation_curves(m, x, x.flip(-1), fraction=1, perturbation="inverse"), model)


@pytest.mark.parametrize("incremental", [True, False])
def test_windows_segments_and_channels_as_in_captum(incremental):
    model, x, baseline = (
        xt.models.FCN(3, 2, n_filters=4).eval(),
        torch.randn(2, 3, 83),
        torch.randn(1, 3, 83),
    )
    groups = torch.arange(83).div(4).long() * 3 + 5

    def ours(method, **options):
        def work(predictor):
            adapter = xt.CaptumAdapter(
                predictor, method, sign="signed", baseline=baseline, **options
            )
            return adapter.attribute(x, 1)

        maps, n_rows = counted(work, model, incremental)
        assert (n_rows < 30) == incremental
        return maps

    for sides, strides in [((2, 7), (1, 3)), ((3, 5), (3, 5)), ((2, 1), (2, 1))]:
        expected = captum.Occlusion(model).attribute(
            x, sides, strides, baseline, 1, perturbations_per_eval=50
        )
        same(ours("occlusion", sliding_window_shapes=sides, strides=strides), expected, 1e-6)
    expected = captum.FeatureAblation(model).attribute(
        x, baseline, 1, feature_mask=groups.expand(1, 3, 83)
    )
    same(ours("feature_ablation", feature_mask=groups), expected, 1e-6)


def test_functions_layouts_padding_and_new_weights():
    model, data = xt.models.FCN(2, 2, n_filters=4), dataset(3, n_timesteps=80, n_dimensions=2)
    x, y, mask = data[:]
    methods = [
        "occlusion",
        {"method": "untrained", "of": "occlusion"},
        {"again": "feature_ablation"},
    ]
    for given, options, samples in [
        (lambda x: model(x).softmax(1), {"output": "probabilities"}, data),
        (Transposed(model), {"data_format": "channels_last"}, data),
        (model, {"forward": lambda m, x: m(x)}, dicts(x=x, y=y, mask=mask, length=[80, 61, 70])),
    ]:
        fast, whole = (
            xt.compare(
                xt.Predictor(given, incremental=flag, **options),
                samples,
                methods,
                ["rma", "ds_mean"],
            )
            for flag in (True, False)
        )
        same(fast.scores["value"], whole.scores["value"], 1e-4)
        assert (fast.settings["incremental"], whole.settings["incremental"]) == (True, False)


def test_points_that_equal_the_baseline_tie_at_zero():
    x = torch.randn(3, 1, 90).relu()
    assert not occluded(x, window=1)(xt.models.FCN(1, 2))[x == 0].any()


class Doubling(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, inputs, out: 2 * out)
    return layer


def untraceable(x):
    if torch._C._len_torch_dispatch_stack():
        raise RuntimeError("this cannot be traced")
    return x


UNKNOWN = {
    "a hook": hooked,
    "a subclass": lambda: Doubling(4, 4, 1),
    "instance norm": lambda: nn.InstanceNorm1d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "centred by hand": lambda: Wired(lambda x: x - x.mean(-1, keepdim=True)),
    "control flow": lambda: Wired(lambda x: x if x.abs().max() < 100 else -x),
    "control flow through a list": lambda: Wired(
        lambda x: x if x.flatten().tolist()[0] < 100 else -x
    ),
    "control flow through .data": lambda: Wired(lambda x: x if x.data.abs().max() < 100 else -x),
    "a failed trace": lambda: Wired(untraceable),
    "an edit through a view": lambda: Wired(lambda x: (x[:, :, 5:9].mul_(3), x)[1]),
    "circular padding": lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"),
    "a position code": lambda: Wired(lambda x: x * torch.arange(x.shape[-1])),
    "the number of rows": lambda: Wired(lambda x: x * (1 + (len(x) == 2))),
}


@pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")
@pytest.mark.parametrize("kind", UNKNOWN)
def test_what_is_unknown_means_whole_passes_and_leaves_no_trace(kind):
    model = nn.Sequential(
        nn.Conv1d(1, 4, 3),
        nn.BatchNorm1d(4),
        UNKNOWN[kind](),
        nn.ReLU(),
        Wired(POOLS[0]),
        nn.Linear(4, 2),
    )
    data = dataset(3, n_timesteps=80)
    mid_training(model)._forward_hooks.clear()
    before = snapshot(model, data["X"])
    expected = scores_of(xt.Predictor(model, incremental=False), data, "occlusion", "ds_zero")
    results = xt.compare(model, data, "occlusion", "ds_zero")
    assert results.scores["value"].tolist() == expected.tolist()
    assert (snapshot(model, data["X"]), results.settings["incremental"]) == (before, False)
    model[2] = nn.Identity()
    assert xt.compare(model, data, "occlusion").settings["incremental"]
    assert not xt.compare(Recurrent(1), data, "occlusion").settings["incremental"]


def test_few_looks_along_a_curve_are_whole_passes():
    model, data = xt.models.FCN(1, 2), dataset(2, n_timesteps=200)
    for step_size in (1, 50):
        metric = {"metric": "ds_zero", "n_points": 100, "step_size": step_size}
        assert xt.compare(model, data, "random", metric).settings["incremental"] == (step_size == 1)


def test_metrics_on_one_curve_cost_as_much_as_the_longest_alone():
    model, data = xt.models.FCN(1, 2), dataset(3, n_timesteps=80)
    metrics = [
        {f"{n} by {k}": {"metric": "ds_zero", "n_points": n, "step_size": k}}
        for n, k in [(20, 1), (12, 5), (30, 1)]
    ]
    (together, n_rows), (alone, n_rows_alone) = (
        counted(lambda m, some=some: scores_of(m, data, "saliency", some), model, False)
        for some in (metrics, metrics[2:])
    )
    assert n_rows == n_rows_alone
    same(together[2::3], alone)


def test_memory_follows_the_batch_size_and_not_the_samples():
    model = xt.models.FCN(1, 2)

    def peak(n, batch_size):
        x = torch.randn(n, 1, 200)
        return peak_tensor_bytes(
            lambda: (
                occluded(x, batch_size=batch_size)(model),
                xt.metrics.degradation_score(model, x, x, n_points=10, batch_size=batch_size),
            )
        )

    small = peak(4, 4)
    assert peak(32, 4) < 1.2 * small < peak(32, 32) / 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(8))
def test_cuda_runs_incrementally(seed):
    model, x = random_network(seed, 2).to(CARD), torch.randn(2, 2, 250)
    both(occluded(x, window=2, stride=2), model)
    both(lambda m: perturbation_curves(m, x, x, n_points=30), model)


READOUTS = [
    lambda maps: (maps.square().mean(-1) + 1e-12).log(),
    lambda maps: maps.square().sum(-1).sqrt().tanh(),
    lambda maps: (maps.pow(4).mean(-1) + 1e-12).log(),
    lambda maps: maps.abs().mean(-1).pow(0.3),
]


@pytest.mark.parametrize("seed", range(16))
def test_removing_most_of_a_sum_loses_no_precision(seed):
    torch.manual_seed(seed)
    trunk = [nn.Conv1d(1, 8, 3 + seed % 3, 1 + seed % 2, bias=False)]
    trunk += [nn.LeakyReLU(), nn.Conv1d(8, 8, 3, dilation=2, padding=2, bias=False)] * (
        seed % 3 > 0
    )
    model = nn.Sequential(*trunk, Wired(READOUTS[seed % 4]), nn.Linear(8, 2))
    x = torch.randn(3, 1, 200)
    x[1, 0, 70 + seed], x[2, 0, 3 + seed :] = (-9999, 1e6)[seed // 8], 0
    exact = xt.Predictor(copy.deepcopy(model).double(), incremental=False)
    for work in (
        lambda m, x: occluded(x, window=1 + seed % 3)(m),
        lambda m, x: perturbation_curves(m, x, x.abs(), n_points=40, target=0).morf,
    ):
        got, n_rows = counted(lambda m, work=work: work(m, x), model)
        assert n_rows < 60
        torch.testing.assert_close(got.double(), work(exact, x.double()), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::xts_torch.ValidityWarning")
def test_half_precision_takes_whole_passes():
    for _ in range(4):
        model = xt.models.FCN(1, 2, n_filters=8).to(torch.bfloat16)
        model.head.weight.data.zero_()  # so that rounding cannot be what gives it away
        assert not xt.compare(model, dataset(2, n_timesteps=99), "occlusion").settings[
            "incremental"
        ]


def test_one_batch_norm_over_all_of_a_convolutions_channels():
    norm = [nn.Unflatten(1, (1, 16)), nn.BatchNorm2d(1), nn.Flatten(1, 2), nn.ReLU()]
    trunk = [nn.Conv1d(1, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 5, bias=False), *norm]
    both(
        occluded(torch.randn(64, 1, 120)), nn.Sequential(*trunk, Wired(POOLS[0]), nn.Linear(16, 2))
    )


def trunk(n_in=1):
    return nn.Sequential(
        nn.Conv1d(n_in, 24, 5, padding=2), nn.ReLU(), nn.Conv1d(24, 24, 7), nn.GELU()
    )


def mean_over_time(*layers, width=24):
    return nn.Sequential(*layers, Wired(POOLS[0]), nn.Linear(width, 2))


def with_old_weight_norm():
    model = mean_over_time(trunk())
    nn.utils.weight_norm(model[0][2])
    return model


def conv_next(x, mix, norm, widen, narrow):
    return x + narrow(F.gelu(widen(norm(mix(x).transpose(1, 2))))).transpose(1, 2)


def gate(x):
    values, gates = x.chunk(2, 1)
    return values.tanh() * gates.sigmoid()


DESIGNS = {
    "flatten and linear": lambda: nn.Sequential(
        trunk(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(24 * 97, 2)
    ),
    "several positions": lambda: nn.Sequential(
        trunk(), nn.AdaptiveAvgPool1d(3), nn.Flatten(), nn.Linear(72, 2)
    ),
    "eeg net": lambda: eeg_net(3, 2, 200),
    "time down an image": lambda: nn.Sequential(
        Wired(lambda x: x.mT[:, None]),
        nn.Conv2d(1, 8, (9, 2), (2, 1), (3, 1)),
        Wired(lambda x: x.relu().amax(2).flatten(1)),
        nn.Linear(16, 2),
    ),
    "conv next": lambda: mean_over_time(
        trunk(),
        Wired(
            conv_next,
            nn.Conv1d(24, 24, 7, padding=3, groups=24),
            nn.LayerNorm(24),
            nn.Linear(24, 40),
            nn.Linear(40, 24),
        ),
    ),
    "glu": lambda: mean_over_time(trunk(), nn.GLU(1), width=12),
    "chunk": lambda: mean_over_time(trunk(), Wired(gate), width=12),
    "mean and deviation": lambda: nn.Sequential(
        trunk(), Wired(lambda x: torch.cat([x.mean(-1), x.std(-1)], 1)), nn.Linear(48, 2)
    ),
    "share of positives": lambda: nn.Sequential(
        trunk(),
        Wired(lambda x: torch.cat([(x > 0).float().mean(-1), x.amax(-1)], 1)),
        nn.Linear(48, 2),
    ),
    "weight norm": with_old_weight_norm,
    "squeeze": lambda: nn.Sequential(
        trunk(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 1), Wired(torch.squeeze)
    ),
    "stack and sum": lambda: mean_over_time(
        Wired(lambda x, *paths: torch.stack([path(x) for path in paths]).sum(0), trunk(), trunk())
    ),
    "softmax over channels": lambda: mean_over_time(trunk(), nn.Softmax(1)),
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize("design", DESIGNS)
def test_common_designs_run_incrementally(design):
    model, x = DESIGNS[design](), torch.randn(2, 3 if design == "eeg net" else 1, 200)
    both(occluded(x), model)
    both(lambda m: perturbation_curves(m, x, x, n_points=100), model)


def test_the_settings_say_what_stopped_the_engine():
    for model, reason in [
        (Recurrent(1), "LSTM is not local in time"),
        (mean_over_time(nn.GroupNorm(1, 1), trunk()), "native_group_norm is not local in time"),
    ]:
        assert (
            reason in xt.compare(model, dataset(2), "occlusion").settings["incremental_stopped_by"]
        )


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize("seed", range(24))
def test_the_three_ways_to_sets_of_segments_agree(seed):
    n_channels, design = 1 + (seed % 6 == 5), [*DESIGNS][seed % 13]
    model = random_network(seed, n_channels) if seed < 16 else DESIGNS[design]()
    x, fill = torch.randn(2, 2, n_channels if seed < 16 else 1, 200)
    cuts = torch.tensor([1, 2, 3, 4]) * 40 + torch.randint(-12, 12, (4,))
    numbers = torch.bucketize(torch.arange(200), cuts) + 5 * torch.arange(x.shape[1])[:, None]
    segments = Segments.of(torch.randperm(int(numbers.max()) + 2)[numbers])  # one may be empty
    order = torch.rand(2, 3, segments.count).argsort(-1)
    batch = Batch.of(x)
    with prepared(model, batch, Options()) as runner:
        outputs = BatchModel(runner, batch)
        turns = segments.points(order.argsort(-1).flatten(0, 1)).view(2, 3, 1, *x.shape[1:])
        replaced = turns < torch.arange(segments.count + 1).view(-1, 1, 1)
        series = torch.where(replaced, fill[:, None, None], x[:, None, None])
        whole = outputs(series.flatten(0, 2)).view(*series.shape[:3], -1)
        torch.testing.assert_close(SetOutputs(outputs, x, fill, segments, 8, 1).along(order), whole)

        graph, patches = graph_of(outputs, x), segments.patches
        table = Table(TablePlan(graph, segments.numbers, segments.count), x, fill, 8)
        sets = order.argsort(-1)[:, :, None] < torch.arange(segments.count + 1)[:, None]
        by_table = table.outputs(
            torch.arange(2).repeat_interleave(sets[0, ..., 0].numel()), sets.flatten(0, 2)
        )
        torch.testing.assert_close(runner.kind.as_columns(by_table).view_as(whole), whole)

        wanted = torch.ones(6, segments.count + 1, dtype=torch.bool)
        edits = Orderings(
            torch.arange(6) // 3,
            turns.flatten(0, 2),
            wanted,
            patches.starts[order.flatten(0, 1)],
            patches.width,
        )
        edited = along_orderings(
            runner, EditPlan(graph, patches.width, x.device), x, fill, edits, 8
        )
        torch.testing.assert_close(edited.view_as(whole), whole)


@pytest.mark.parametrize("method", ["shapley_value_sampling", "kernel_shap", "lime"])
@pytest.mark.parametrize(
    "options", [{"baseline": "gaussian"}, {"feature_mask": torch.arange(200) ** 2 // 4000}]
)
def test_sampling_methods_read_few_whole_series(method, options):
    x = torch.randn(3, 1, 200)
    both(
        lambda m: xt.CaptumAdapter(m, method, sign="signed", **options).attribute(
            x, lengths=[200, 200, 170]
        ),
        mean_over_time(trunk()),
    )


@pytest.mark.parametrize("method", ["shapley_typical", "occlusion", "halving"])
def test_a_model_may_make_a_tensor_of_the_batch_size(method):
    def model(x):
        return torch.stack([torch.zeros(len(x)), 5 * x[:, 1, 20:30].mean(1)], 1)

    data = xt.RecordedTSDataset(torch.randn(20, 3, 60), None)
    fast, whole = (
        xt.compare(xt.Predictor(model, incremental=flag), data, method, "faithfulness", n_samples=4)
        for flag in (True, False)
    )
    assert fast.scores["value"].tolist() == pytest.approx(whole.scores["value"].tolist(), abs=1e-5)
