"""The adapter, against plain Captum at the best of several hand-picked settings."""

from functools import partial

import captum.attr
import torch

import xts_torch as xt
from benchmarks.timing import faster, race, relative

# By method, the options that make ours do the work of the Captum calls below.
AS_CAPTUM = {"occlusion": {"window": 1}, "integrated_gradients": {"n_steps": 50}}


def adapter(model, name):
    return xt.CaptumAdapter(model, name, sign="abs", **AS_CAPTUM.get(name, {}))


def integrated_gradients(model, x, target, rows):
    explainer = captum.attr.IntegratedGradients(model)
    return explainer.attribute(x, target=target, internal_batch_size=rows)


def occlusion(model, x, target, rows):
    explainer = captum.attr.Occlusion(model)
    return explainer.attribute(x, (1, 1), target=target, perturbations_per_eval=rows // len(x))


def by_hand(method, model, x, rows):
    with torch.no_grad():
        target = model(x).argmax(1)
    parts = zip(x.split(rows), target.split(rows), strict=True)
    return torch.cat([method(model, *part, rows) for part in parts]).abs().float()


def kept_adapters(device):
    """A small network, so that what the adapter adds to each call shows."""
    model = xt.models.FCN(1, 2).to(device).eval()
    x = xt.SyntheticTSDataset("amplitude_sine", 32, seed=0, device=device)["X"]
    target = torch.ones(32, dtype=torch.long, device=device)
    plain = [partial(integrated_gradients, model, x, target, size) for size in (32, 64, 128)]
    ours = partial(adapter(model, "integrated_gradients").attribute, x, target)
    seconds, *tuned = race(ours, *plain)
    work = "a kept adapter, integrated gradients, FCN, 32 samples"
    yield relative(work, seconds, "Captum at its best size", min(tuned))
    one, saliency = x[:1].clone().requires_grad_(), captum.attr.Saliency(model)
    times = race(
        partial(adapter(model, "saliency").attribute, one, 1), partial(saliency.attribute, one, 1)
    )
    yield relative("a kept adapter, saliency, FCN, 1 sample", times[0], "Captum", times[1])


def rows(device):
    yield from kept_adapters(device)
    n, sizes = (32, (32, 64, 128, 256)) if device.type == "cpu" else (256, (512, 1024, 4096))
    x = xt.SyntheticTSDataset("amplitude_sine", n, seed=0, device=device)["X"]
    model = xt.models.ResNet(1, 2, n_filters=32).to(device).eval()
    ours = partial(adapter(model, "integrated_gradients").attribute, x)
    plain = [partial(by_hand, integrated_gradients, model, x, size) for size in sizes]
    torch.testing.assert_close(ours(), plain[0](), atol=1e-5, rtol=1e-3)
    seconds, *tuned = race(ours, *plain, rounds=3)
    best = f"Captum at its best size ({sizes[tuned.index(min(tuned))]})"
    yield relative(
        f"integrated gradients, half-width ResNet, {n} samples", seconds, best, min(tuned)
    )

    wide = xt.models.ResNet(1, 2).to(device)
    ways = (wide, lambda x: wide.head(wide.features(x).mean(-1)))
    seconds, layer_by_layer = race(*(lambda way=way: way(x).sum().backward() for way in ways))
    yield faster(
        f"ResNet's gradient in training, {n} samples",
        seconds,
        "its layers as they are",
        layer_by_layer,
    )
