"""The `meta` device holds no values, so a stray CPU tensor or a hidden wait fails on it."""

import copy
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Subset, TensorDataset

import xts_torch as xt
from tests.helpers import (
    BUILT_IN,
    CARD,
    FEW_STEPS,
    METHOD_NAMES,
    METRIC_NAMES,
    Masked,
    Module,
    Operations,
    Recurrent,
    cnn,
    dataset,
    dicts,
    every_component,
    every_metric,
    mid_training,
    same,
    scores_of,
    snapshot,
    task,
    trainer,
)
from xts_torch.attribution.registry import METHODS
from xts_torch.metrics.maps import _sort_packed
from xts_torch.metrics.registry import METRICS
from xts_torch.synthetic.presets import PRESETS
from xts_torch.synthetic.processes import PROCESSES

NORMALIZATIONS = ["zscore", "minmax", "background", "none"]


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
def test_every_component_is_made_on_the_device_without_float64(normalization):
    data = xt.SyntheticTSDataset(
        every_component().clone(normalization=normalization), device="meta"
    )
    with Operations() as seen:
        tensors = [*data[:64], *data[3], data.background([1, 2])]
    assert all(tensor.is_meta for tensor in tensors)
    assert torch.float64 not in seen.dtypes


@every_metric
def test_metrics_run_on_the_device_without_float64(metric):
    x, _, mask = dataset(n_dimensions=2).to("meta")[:]
    with Operations() as seen:
        scores = [
            metric(x, mask, validate=False, average=average, sample_indices=[1, 2])
            for average in ("macro", "per_dimension", None)
        ]
    assert all(score.is_meta for score in scores)
    assert torch.float64 not in seen.dtypes


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "manual"])
def test_operations_do_not_grow_with_batch_steps_or_channels(name, device):
    def count(n, steps, channels):
        component = xt.list_components()[name]()
        builder = (
            xt.TimeSeriesBuilder(steps, n, channels, random_state=0)
            .for_class(0)
            .add_signal(component)
        )
        builder.add_feature(
            component, length_pct=(0.2, 0.5), random_location=True, shared_location=False
        )
        data = xt.SyntheticTSDataset(builder, device=device)
        data[0]  # makes the constants that later batches reuse
        with Operations() as seen:
            data[:]
        return len(seen.names)

    assert count(4, 40, 2) == count(400, 40, 2) == count(4, 4000, 2) == count(4, 40, 200)


@every_metric
def test_a_metrics_operations_do_not_grow(metric):
    def count(*shape):
        maps, mask = torch.rand(shape), torch.rand(shape) < 0.3
        with Operations() as seen:
            metric(maps, mask)
        return len(seen.names)

    assert count(4, 2, 40) == count(400, 2, 40) == count(4, 2, 4000) == count(4, 200, 40)


def test_an_absent_device_says_what_to_do():
    with pytest.raises(ValueError, match=r"'cuda:99' is not available.*device='cpu'"):
        dataset().to("cuda:99")
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        xt.SyntheticTSDataset(task(), device="gpu")


def test_a_forked_worker_refuses_cuda_before_it_touches_the_card(monkeypatch):
    data = dataset()
    data.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(DataLoader(data, num_workers=1, multiprocessing_context="fork")))


@contextmanager
def no_waiting():
    torch.get_device_module(CARD).set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.get_device_module(CARD).set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("source", [*NORMALIZATIONS, *PRESETS])
def test_cuda_gives_the_same_samples(source):
    data = xt.SyntheticTSDataset(
        source if source in PRESETS else every_component(150).clone(normalization=source),
        10**9,
        seed=0,
    )
    on_card = data.to(CARD)

    def columns(data):
        return [*data[-512:]] + ([] if source in PROCESSES else [data.background(slice(512))])

    with no_waiting():
        got = columns(on_card)
    assert all(column.device.type == CARD for column in got)
    torch.testing.assert_close([c.cpu() for c in got], columns(data), atol=1e-5, rtol=1e-5)
    if source in PROCESSES:  # which have no components either
        return
    torch.testing.assert_close(
        on_card.components([0, 5]),
        data.components([0, 5]),
        atol=1e-5,
        rtol=1e-5,
        check_device=False,
        equal_nan=True,
    )


@pytest.mark.cuda
@every_metric
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_cuda_gives_the_same_metrics(metric, dtype):
    mask = dataset(200, n_dimensions=3)["mask"]
    maps = (3 * torch.randn(mask.shape)).round(decimals=1).relu().to(dtype)
    on_card = maps.to(CARD), mask.to(CARD)
    with no_waiting():
        got = metric(*on_card, average=None, validate=False)
    assert got.device.type == CARD
    torch.testing.assert_close(got.cpu(), metric(maps, mask, average=None), atol=1e-5, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_cuda_explains_a_cnn_and_an_lstm_in_eval_mode(method):
    x = torch.randn(4, 2, 8)
    hooked = ("grad_cam", "deep_lift", "deep_lift_shap", "guided_backprop", "deconvolution")
    for model in [cnn(2)] if method in hooked else [cnn(2), Recurrent(2)]:
        on_card = mid_training(copy.deepcopy(model).to(CARD))
        before = snapshot(on_card, x), torch.get_device_module(CARD).get_rng_state().tolist()
        got = xt.CaptumAdapter(on_card, method, **FEW_STEPS.get(method, {})).attribute(x.to(CARD))
        assert (
            snapshot(on_card, x),
            torch.get_device_module(CARD).get_rng_state().tolist(),
        ) == before
        assert got.device.type == CARD
        assert torch.equal(
            xt.CaptumAdapter(on_card, method, **FEW_STEPS.get(method, {})).attribute(x), got.cpu()
        )
        if METHODS[method].batching in ("rows", "pairs"):
            torch.testing.assert_close(
                got.cpu(),
                xt.CaptumAdapter(model, method, **FEW_STEPS.get(method, {})).attribute(x),
                atol=1e-5,
                rtol=1e-4,
            )


@pytest.mark.cuda
def test_cuda_gives_the_same_comparison_and_audit():
    model, data = xt.models.ResNet(1, 2), dataset(16)
    on_card, on_host = (
        xt.compare(
            model,
            data,
            ["occlusion", "random"],
            [n for n in METRIC_NAMES if n != "runtime"],
            device=d,
        )
        for d in (CARD, "cpu")
    )
    pd.testing.assert_frame_equal(on_card.scores, on_host.scores, atol=1e-3)
    assert (on_card.settings["device"], next(model.parameters()).device.type) == (CARD, "cpu")
    assert xt.audit(data.to(CARD), model.to(CARD)).probe_accuracy == pytest.approx(
        xt.audit(data).probe_accuracy, abs=2e-3
    )


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_cuda_training_is_bit_identical_with_the_callback(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def fit(*callbacks):
        module, data = (
            Module(),
            xt.SyntheticTSDataModule(
                task(), n_train=64, n_val=8, batch_size=16, seed=0, resample=True, on_device=True
            ),
        )
        there = SingleDeviceStrategy(torch.device(CARD, 0))
        trainer(*callbacks, accelerator=CARD, devices=1, strategy=there, precision=precision).fit(
            module, data
        )
        assert data.val_dataloader().dataset.device.type == CARD
        return module.state_dict()

    watcher = xt.AttributionCallback(methods=["gradient_shap", "smoothgrad"])
    torch.testing.assert_close(fit(watcher), fit(), atol=0, rtol=0)
    assert len(watcher.history) == 2 * 8 * 2 * 3


@pytest.mark.cuda
@pytest.mark.skipif(CARD != "cuda", reason="needs a real card")
def test_cuda_data_in_forked_workers_says_what_to_do():
    data = dataset().to("cuda")
    data[0]
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(DataLoader(data, num_workers=1, multiprocessing_context="fork")))


@pytest.mark.cuda
def test_cuda_takes_a_subset_whose_indices_are_there():
    model, data = cnn().to(CARD), dataset().to(CARD)
    there, here = (Subset(data, rows) for rows in (torch.tensor([7, 2, 5]).to(CARD), [7, 2, 5]))
    assert xt.compare(model, there, "saliency").scores.equals(
        xt.compare(model, here, "saliency").scores
    )
    x = next(iter(DataLoader(there, 3))).x
    assert xt.metrics.nac_score(x, there) == xt.metrics.nac_score(x, here)


@pytest.mark.cuda
def test_cuda_takes_padding_and_further_inputs_from_the_host():
    model, (x, y, mask) = Masked(), dataset(n_dimensions=2)[:]
    data = dicts(x=x, y=y, mask=mask, length=[24, 17] * 6)
    methods = ["saliency", "occlusion", lambda model, x, target: x.cpu()]
    same(
        scores_of(model, data, methods, None, device=CARD),
        scores_of(model, data, methods, None),
        1e-4,
    )


simulated_only = pytest.mark.skipif(CARD != "sim", reason="needs XTS_SIMULATE=1")


@pytest.mark.cuda
@simulated_only
def test_a_device_without_float64_or_exact_remainders(monkeypatch):
    monkeypatch.setattr(torch.sim, "narrow", True)
    data, model = xt.SyntheticTSDataset(every_component(), 64), cnn(2)
    assert not torch.equal(
        data.to(CARD)["mask"].cpu(), data["mask"]
    )  # the fault, until it is known
    monkeypatch.setattr("xts_torch.core.streams.NARROW", {CARD})
    monkeypatch.setattr("xts_torch.core.tensors.NARROW", {CARD})
    assert torch.equal(data.to(CARD)["mask"].cpu(), data["mask"])

    x, y, mask = dataset(n_dimensions=2)[:]
    wide, there = x.double(), copy.deepcopy(model).to(CARD)
    for call in (
        lambda m: xt.CaptumAdapter(m, "occlusion", baseline=wide.flip(0)).attribute(wide),
        lambda m: xt.metrics.degradation_score(m, wide, wide, perturbation=-wide, average=None),
        lambda m: scores_of(m, TensorDataset(wide, y, mask), "saliency", None),
    ):
        same(call(there), call(model))


FAULTS = {
    "constants made on the host": (
        "xts_torch.core.streams._salts",
        lambda name, n, device: torch.arange(n),
    ),
    "rows left on the host": (
        "xts_torch.synthetic.drawing.send",
        lambda tensor, device: tensor,
    ),
    "NumPy on the device": ("xts_torch.metrics.maps._sort", _sort_packed),
    "a baseline left on the host": ("xts_torch.core.fills.send", lambda tensor, device: tensor),
}


@pytest.mark.cuda
@simulated_only
@pytest.mark.filterwarnings("error:.*simulated")  # one metric's failure is only a warning
@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_catches_a_planted_fault(fault, monkeypatch):
    def work():
        method = {"method": "occlusion", "baseline": torch.ones(24)}
        xt.compare(cnn(), dataset().to(CARD), method, ["auc_pr", "ds_zero"], device=CARD)

    work()
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises((RuntimeError, TypeError, xt.ValidityWarning), match="simulated"):
        work()


@pytest.mark.cuda
@simulated_only
def test_the_simulation_notices_a_wait():
    x = torch.ones(2, 3, device=CARD)
    with no_waiting(), pytest.raises(RuntimeError, match="waits"):
        xt.metrics.relevance_mass_accuracy(x, x, validate=True)


@pytest.mark.cuda
def test_cuda_draws_the_same_recordings_and_targets():
    builder = xt.TimeSeriesBuilder(20, n_dimensions=2, target="value").for_class(0)
    builder.add_signal(xt.recordings([torch.randn(2, n) for n in (30, 50, 25, 40, 60)]))
    builder.add_feature(xt.constant(xt.Uniform(1, 2)), 0.2, 0.5, dim=0)
    data = xt.SyntheticTSDataset(builder, 50, seed=0)
    with no_waiting():
        got = data.to(CARD)[:]
    torch.testing.assert_close([column.cpu() for column in got], list(data[:]))


class NoOverlappingWrites(TorchDispatchMode):
    """With deterministic algorithms, CUDA writes to a copy of a view, and copies all of it back."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags and args[0].numel():
            target = args[0]
            reach = 1 + sum(
                (n - 1) * step for n, step in zip(target.shape, target.stride(), strict=True)
            )
            assert target.numel() <= reach, func
        return func(*args, **(kwargs or {}))


def test_nothing_is_written_through_a_view_that_overlaps_itself():
    data = xt.SyntheticTSDataset(every_component(), 40)
    with NoOverlappingWrites():
        data[:], data.components([0, 1]), xt.SyntheticTSDataset("pulse_not_sine", 4, seed=0)[:]
        results = xt.compare(xt.models.FCN(1, 2), dataset(2, n_timesteps=99), "occlusion")
        with pytest.raises(AssertionError):
            torch.zeros(9).unfold(0, 3, 1).index_put_((torch.tensor([0]),), torch.ones(3))
    assert results.settings["incremental"]


@pytest.mark.cuda
def test_assess_gives_the_scores_of_the_cpu():
    model, data = xt.models.FCN(1, 2, n_filters=4).eval(), dataset(8, n_timesteps=90)
    with torch.no_grad():
        list(model.parameters())[-1].sub_(model(data["x"]).mean(0))
    options = {"metrics": "faithfulness", "n_donors": 2}
    here, there = (xt.assess(model, data, device=d, **options).scores for d in ("cpu", CARD))
    assert here["value"].notna().all()
    assert there["value"].to_numpy() == pytest.approx(here["value"].to_numpy(), abs=1e-4)


@pytest.fixture
def deterministic():
    """As under `Trainer(deterministic=True)`."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
@simulated_only
@pytest.mark.usefixtures("deterministic")
def test_the_simulation_refuses_what_cuda_cannot_repeat():
    x = torch.ones(2, 1, 4, device=CARD)
    for work in (
        lambda: x.cumsum(-1),
        lambda: x.median(-1),
        lambda: torch.ops.aten._adaptive_avg_pool2d_backward(x, x),
    ):
        with pytest.raises(RuntimeError, match="no deterministic form"):
            work()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("deterministic")
def test_nothing_of_ours_is_refused_under_deterministic_algorithms():
    made = xt.SyntheticTSDataset(every_component(), 40)
    same(made.to(CARD)["X"].cpu(), made["X"], 1e-4)
    model = xt.models.FCN(1, 2, n_filters=4).eval()
    model.features.append(torch.nn.MaxPool1d(2))
    data = dataset(16, n_timesteps=30).to(CARD)
    with torch.no_grad():
        model.head.bias.sub_(model(data["X"].cpu()).mean(0))
    few = {"n_samples": 2, "device": CARD}
    methods = {name: {"method": name, **FEW_STEPS.get(name, {})} for name in METHODS}
    del methods["augmented_occlusion"]["reference"]
    for results in (
        xt.compare(model, data, methods, "rma", **few),
        xt.compare(model, data, "saliency", [*METRICS], **few),
        xt.compare(model, data, "saliency", "auc_pr", domain="frequency", **few),
        xt.assess(xt.models.FCN(1, 2), dataset(2, n_timesteps=99), "occlusion", **few),
    ):
        assert not [warning for warning in results.settings["warnings"] if "failed" in warning]
    assert "could not" not in str(xt.diagnose(model, data, device=CARD))
    assert xt.explain(model.to(CARD), data[0], donors=data).counterfactual is not None
    assert xt.audit(data).probe_accuracy == pytest.approx(xt.audit(data.to("cpu")).probe_accuracy)
