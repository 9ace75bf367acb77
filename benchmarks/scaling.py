"""Time at ten times the samples, steps and channels; and memory against the dataset's size."""

from functools import partial

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

import xts_torch as xt
from benchmarks.generation import sine_in
from benchmarks.timing import race
from xts_torch import metrics


def generate(device, n, steps, channels):
    data = xt.SyntheticTSDataset(
        sine_in(xt.gaussian_noise(), steps, channels), n, seed=0, device=device
    )
    return lambda: data[:]


def score(metric, device, *size):
    x, _, mask = generate(device, *size)()
    return partial(metric, x, mask)


def peak_megabytes(work, device):
    """Return the most memory that tensors took at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max() / 1e6


def rows(device):
    sizes = [(1000, 150, 1), (10_000, 150, 1), (1000, 1500, 1), (1000, 150, 10)]
    for name, prepare in [
        ("generation", generate),
        ("AUC-PR", partial(score, metrics.auc_pr_score)),
        ("RMA", partial(score, metrics.relevance_mass_accuracy)),
    ]:
        base, *larger = race(*(prepare(device, *size) for size in sizes), rounds=3)
        growth = ", ".join(f"{seconds / base:.1f}x" for seconds in larger)
        yield (
            f"{name}, 1000 x 150",
            f"{base * 1e3:.2f} ms",
            "10x the samples, steps, channels",
            growth,
        )

    model = xt.models.FCN(1, 2, n_filters=8).to(device)
    chosen = ["auc_pr_norm", {"metric": "ds_zero", "step_size": 30}]
    for name, work in [
        ("a batch of 256", lambda data: data[-256:]),
        (
            "`compare`",
            lambda data: xt.compare(
                model, data, "saliency", chosen, batch_size=250, progress=False
            ),
        ),
    ]:
        datasets = (
            xt.SyntheticTSDataset("amplitude_sine", n, seed=0, device=device)
            for n in (1000, 10_000)
        )
        small, large = (peak_megabytes(partial(work, data), device) for data in datasets)
        yield (
            f"tensor memory of {name}, 10,000 samples",
            f"{large:.1f} MB",
            f"1000 samples, {small:.1f} MB",
            f"{large / small:.2f}x",
        )
