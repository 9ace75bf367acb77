"""Each against a slow rewrite of its formula, for one sample."""

import captum.attr as captum
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import xts_torch as xt
from tests.helpers import Transposed, cnn, same
from xts_torch.attribution import temporal

X = torch.linspace(-30, 30, 72).sin().view(3, 2, 12).double() * torch.linspace(1, 2, 12)


@pytest.fixture
def model():
    network = cnn(2, 3).double().eval()
    network[-1].weight.data *= 5
    return network


def ours(model, method, x=X, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **options).attribute(x)


def each(model, slow, x=X):
    return torch.stack([slow(one, int(model(one[None]).argmax())) for one in x]).detach()


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def test_timing(model, monkeypatch):
    drawn, free_points = [], temporal.free_points
    monkeypatch.setattr(
        temporal, "free_points", lambda *a: drawn.append(free_points(*a)) or drawn[-1]
    )
    got = ours(model, "timing", n_steps=7, baseline=0.3, batch_size=9)
    masks = iter(torch.cat(drawn).transpose(0, 1))

    def slow(x, target):
        total, own = 0, next(masks)
        for k, free in enumerate(own):
            point = free * (0.3 + k / 7 * (x - 0.3)) + (1 - free) * x
            total += free * gradient(lambda z: model(z[None]).softmax(1)[0, target], point)
        return (x - 0.3) * total / (own.sum(0) + 2**-10)

    same(got, each(model, slow), 1e-7)
    plain = captum.IntegratedGradients(lambda x: model(x).softmax(1))
    expected = plain.attribute(X, target=model(X).argmax(1), method="riemann_left", n_steps=2000)
    same(ours(model, "timing", n_segments=0, n_steps=2000), expected, 2e-3)


def test_timings_segments_are_uniform_up_to_both_ends(model, monkeypatch):
    drawn, free_points = [], temporal.free_points
    monkeypatch.setattr(
        temporal, "free_points", lambda *a: drawn.append(free_points(*a)) or drawn[-1]
    )
    ours(model, "timing", X[:1], n_steps=8000, n_segments=1, min_length=2, max_length=3)
    expected = [
        sum(sum(s <= t < s + n for s in range(13 - n)) / (13 - n) for n in (2, 3)) / 4
        for t in range(12)
    ]
    same(1 - torch.cat(drawn).mean(0)[0], [expected] * 2, 0.012)


def blurred(x, mask):
    distance = torch.arange(12)[:, None] - torch.arange(12)
    weights = (-(distance**2) / (2 * (2 * (1 + 1e-7 - mask[..., None])) ** 2)).exp()
    return (weights * x[:, None]).sum(-1) / weights.sum(-1)


def averaged(x):
    return torch.stack([x[:, max(0, t - 2) : t + 3].sum(1) / 5 for t in range(12)], 1)


PERTURBATIONS = {
    "blur": blurred,
    "fade": lambda x, m: m * x + (1 - m) * x.mean(1, keepdim=True),
    "moving_average": lambda x, m: m * x + (1 - m) * averaged(x),
    "baseline": lambda x, m: m * x,
}
LOSSES = {
    "log": lambda out, clean: -out.log_softmax(0)[clean.argmax()],
    "cross_entropy": lambda out, clean: -(clean.softmax(0) * out.log_softmax(0)).sum(),
    "mse": lambda out, clean: (out - clean).square().mean(),
}


@pytest.mark.parametrize(
    "options",
    [
        {"perturbation": "fade", "loss": "log", "area": [0.5]},
        {"perturbation": "blur", "loss": "mse", "area": [0.1, 0.3, 0.6], "smoothness": 0.2},
        {
            "perturbation": "moving_average",
            "loss": "cross_entropy",
            "area": [0.25],
            "deletion": True,
        },
        {"perturbation": "baseline", "loss": "log", "area": [0.2, 0.5, 0.9], "choice": "extremal"},
    ],
)
def test_dynamask(model, options):
    def slow(x, _):
        clean, masks = model(x[None])[0].detach(), []

        def error(mask):
            kept = 1 - mask if "deletion" in options else mask
            value = LOSSES[options["loss"]](
                model(PERTURBATIONS[options["perturbation"]](x, kept)[None])[0], clean
            )
            return -value if "deletion" in options else value

        for area in options["area"]:
            mask = torch.full_like(x, 0.5, requires_grad=True)
            ideal = torch.arange(24) >= int((1 - area) * 24)
            optimizer = torch.optim.SGD([mask], 0.5, momentum=0.9)
            for step in range(20):
                size = (mask.mT.flatten().sort(stable=True).values - ideal.double()).square().mean()
                loss = (
                    error(mask)
                    + 0.5 * 100 ** (step / 20) * size
                    + options.get("smoothness", 0) * mask.diff().abs().mean()
                )
                optimizer.zero_grad()
                (loss / len(options["area"])).backward()
                optimizer.step()
                mask.data.clamp_(0, 1)
            masks.append(mask)
        good = [m for m in masks if "choice" in options and error(m) < error(torch.ones_like(x))]
        return good[0] if good else min(masks, key=error)

    same(
        ours(model, "dynamask", n_steps=20, learning_rate=0.5, batch_size=7, **options),
        each(model, slow),
        1e-4,
    )


@pytest.mark.parametrize("loss", [None, "mse"])
def test_extremal_mask(model, loss):
    def slow(x, _):
        mask = torch.full_like(x, 0.5, requires_grad=True)
        optimizer = torch.optim.Adam([mask], 0.01)
        for _ in range(80):
            kept = mask.clamp(0, 1)
            out = model((kept * x + (1 - kept) * 0.2)[None])[0]
            optimizer.zero_grad()
            (LOSSES[loss or "log"](out, model(x[None])[0].detach()) + mask.abs().mean()).backward()
            optimizer.step()
        return mask.clamp(0, 1)

    same(ours(model, "extremal_mask", n_steps=80, baseline=0.2, loss=loss), each(model, slow))


@pytest.mark.parametrize("n_channels", [1, 3])
def test_tsr(n_channels):
    model, series = (
        nn.Sequential(nn.Flatten(), nn.Linear(9 * n_channels, 5), nn.Tanh(), nn.Linear(5, 2)),
        torch.randn(2, n_channels, 9),
    )

    def unit(values):
        values = torch.stack(values)
        return (values - values.min()) / (values.max() - values.min())

    def slow(x, target):
        def moved(*cell):
            masked = x.clone()
            masked[cell] = x[0, 0]
            before, after = (
                gradient(lambda z: model(z[None])[0, target], v).abs() for v in (x, masked)
            )
            return (before - after).abs().sum()

        by_step, by_cell = unit([moved(slice(None), t) for t in range(9)]), torch.full_like(x, 0.1)
        if n_channels == 1:
            return by_step[None]
        for t in (by_step > by_step.quantile(0.55)).nonzero().flatten().tolist():
            by_cell[:, t] = unit([moved(c, t) for c in range(n_channels)])
        return by_step * by_cell

    same(ours(model, "tsr", series, batch_size=5), each(model, slow, series), 1e-4)
    assert not ours(model, "tsr", series, of="random").any()  # the same noise every time


def test_augmented_occlusion(model):
    reference, target = torch.randn(2, 2, 12).double(), model(X).argmax(1)
    expected = [
        captum.Occlusion(model).attribute(X, (1, 3), (1, 2), one[None], target) for one in reference
    ]
    options = {"window": 3, "stride": 2}
    same(ours(model, "augmented_occlusion", reference=reference[:1], **options), expected[0])
    pairs = [(one, 0.5) for one in reference]
    mean = ours(model, "augmented_occlusion", reference=pairs, n_samples=300, **options)
    assert (mean - sum(expected) / 2).abs().max() < 0.1 * (expected[0] - expected[1]).abs().max()


@pytest.mark.slow
def test_each_is_selective_at_its_defaults():
    means = []
    for name in ("pulse_not_sine", "sine_not_pulse"):
        train, test = xt.SyntheticTSDataset(name, seed=0).splits(train=8000, test=16).values()
        network = xt.models.FCN(train.n_channels, 2)
        optimizer = torch.optim.Adam(network.parameters(), 3e-3)
        for x, y, _ in DataLoader(train, 64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()
        methods = [
            "timing",
            "dynamask",
            "extremal_mask",
            "tsr",
            {"method": "augmented_occlusion", "reference": train},
        ]
        means.append(
            xt.compare(network, test, methods, "selectivity").summary().set_index("method")["mean"]
        )
    print(over_pair := sum(means) / 2)
    assert over_pair.min() > 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["TemporalIntegratedGradients", "TemporalOcclusion", "DynaMask", "ExtremalMask"]
)
def test_time_interprets_explainers_run_through_the_adapter(name):
    import pytorch_lightning
    import tint.attr

    from tests.helpers import QUIET, mid_training, snapshot

    def options():
        if "Mask" in name:
            return {"trainer": pytorch_lightning.Trainer(max_epochs=3, accelerator="cpu", **QUIET)}
        return {"sliding_window_shapes": (1,)} if "Occlusion" in name else {"n_steps": 4}

    network, x, explainer = Transposed(mid_training(cnn(2))), X.mT.float(), getattr(tint.attr, name)
    before = snapshot(network, x)
    got = xt.CaptumAdapter(
        network, explainer, sign="signed", data_format="channels_last", **options()
    ).attribute(x, 1)
    assert snapshot(network, x) == before
    target = {} if name == "DynaMask" else {"target": torch.ones(3).long()}
    same(got, explainer(network.eval()).attribute(x, **target, **options()).detach())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_diagonal_of_a_labeller_is_time_interprets_map():
    from tint.attr import TimeForwardTunnel

    torch.manual_seed(0)
    network, x = xt.models.GRU(2, 2, n_hidden=4, readout="per_step").eval(), X.float()
    adapter = xt.CaptumAdapter(
        network, "integrated_gradients", output="per_step", sign="signed", n_steps=8
    )
    ours = adapter.attribute(x, outputs="all").diagonal(dim1=1, dim2=3)
    last_step = captum.IntegratedGradients(lambda prefix: network(prefix.mT)[..., -1])
    theirs = TimeForwardTunnel(last_step).attribute(x.mT, task="binary", n_steps=8)
    torch.testing.assert_close(ours, theirs.mT.float(), atol=1e-5, rtol=1e-4)
