"""Shapley sampling, KernelSHAP and other methods, against Captum at its best batch size."""

from functools import partial

import captum.attr
import torch
from torch import nn

from benchmarks.attribution import adapter, by_hand, integrated_gradients, occlusion
from benchmarks.timing import faster, race, relative
from xts_torch.models import FCN, GRU, ResNet


def eeg_net(n_channels, n_classes, n_steps=1000):
    """EEGNet (Lawhern et al., 2018), which convolves an image of channels and time."""
    return nn.Sequential(
        nn.Unflatten(1, (1, n_channels)),
        nn.Conv2d(1, 8, (1, 64), padding=(0, 32), bias=False),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 16, (n_channels, 1), groups=8, bias=False),
        *(nn.BatchNorm2d(16), nn.ELU(), nn.AvgPool2d((1, 4))),
        nn.Conv2d(16, 16, (1, 16), padding=(0, 8), groups=16, bias=False),
        nn.Conv2d(16, 16, 1, bias=False),
        *(nn.BatchNorm2d(16), nn.ELU(), nn.AvgPool2d((1, 8))),
        *(nn.Flatten(), nn.Linear(16 * (n_steps // 32), n_classes)),
    )


def flatten_linear(n_channels, n_classes, n_steps=1000):
    blocks = [
        nn.Sequential(nn.Conv1d(n_in, n_out, 7, padding=3), nn.ReLU(), nn.MaxPool1d(2))
        for n_in, n_out in ((n_channels, 32), (32, 64))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * (n_steps // 4), n_classes))


def segments(x):
    """The default: runs of T / 15 steps in one channel."""
    _, n_channels, n_steps = x.shape
    run = torch.arange(n_steps, device=x.device) // round(n_steps / 15)
    return (torch.arange(n_channels, device=x.device)[:, None] * (run[-1] + 1) + run)[None]


def shapley(model, x, target, rows):
    explainer = captum.attr.ShapleyValueSampling(model)
    return explainer.attribute(
        x, 0, target, feature_mask=segments(x), perturbations_per_eval=rows // len(x)
    )


def kernel_shap(model, x, target, rows):
    options = {"feature_mask": segments(x), "n_samples": 100, "perturbations_per_eval": rows}
    explain = partial(captum.attr.KernelShap(model).attribute, **options)
    return torch.cat([explain(one[None], 0, k) for one, k in zip(x, target, strict=True)])


def saliency(model, x, target, rows):
    return captum.attr.Saliency(model).attribute(x.clone().requires_grad_(), target)


# The method, Captum's call, the network, the samples' shape, and the batch sizes that Captum tries.
CASES = [
    ("shapley_value_sampling", shapley, ResNet, (32, 1, 150), (32, 64)),
    ("shapley_value_sampling", shapley, ResNet, (4, 1, 1000), (4, 8)),
    ("shapley_value_sampling", shapley, FCN, (32, 1, 150), (32, 64, 160, 480)),
    ("shapley_value_sampling", shapley, ResNet, (2, 6, 500), (8, 16)),
    ("shapley_value_sampling", shapley, GRU, (32, 1, 150), (160, 480)),
    ("kernel_shap", kernel_shap, ResNet, (32, 1, 150), (25, 50)),
    ("kernel_shap", kernel_shap, ResNet, (4, 1, 1000), (5, 10)),
    ("occlusion", occlusion, eeg_net, (2, 4, 1000), (8, 32, 64)),
    ("occlusion", occlusion, flatten_linear, (8, 1, 1000), (8, 32, 64)),
    ("integrated_gradients", integrated_gradients, FCN, (32, 1, 150), (32, 64, 128, 256)),
    ("integrated_gradients", integrated_gradients, GRU, (32, 1, 150), (128, 256, 512)),
    ("saliency", saliency, FCN, (1, 1, 150), (1,)),
]


def rows(device, cases=CASES):
    for name, plain, network, shape, sizes in cases:
        torch.manual_seed(0)
        model, x = network(shape[1], 2).to(device).eval(), torch.randn(shape, device=device)
        sizes = sizes if device.type == "cpu" else [64 * size for size in sizes]
        ours = partial(adapter(model, name).attribute, x)
        theirs = [partial(by_hand, plain, model, x, size) for size in sizes]
        if plain not in (shapley, kernel_shap):  # whose draws differ, since Captum shares them
            torch.testing.assert_close(ours(), theirs[0](), atol=1e-5, rtol=1e-3)
        seconds, *tuned = race(ours, *theirs, rounds=3)
        work = f"`{name}`, {network.__name__}, {' x '.join(map(str, shape))}"
        row = relative if plain in (integrated_gradients, saliency) else faster
        yield row(work, seconds, f"Captum at {sizes[tuned.index(min(tuned))]} rows", min(tuned))
