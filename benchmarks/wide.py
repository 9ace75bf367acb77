"""What each call costs in passes, and what it finds in long and wide series with a short event."""

from itertools import product

import numpy as np
import shap
import torch

import xts_torch as xt
from benchmarks.tasks import counted, trained, wide
from xts_torch.metrics import average_precision_score

N_SAMPLES, N_PASSES = 32, 400
TASKS = {"an event in one class": (0, 3), "an event in both": (-3, 3)}


def partition(network, x, baseline):
    """SHAP's PartitionExplainer, whose masker for images also halves a box again and again."""
    target = int(network(x[None]).argmax())

    def log_odds(images):
        logits = network(torch.as_tensor(images[..., 0]).to(x))
        return (logits[:, target] - logits[:, 1 - target]).cpu().numpy()

    masker = shap.maskers.Image(baseline.cpu().numpy()[..., None], (*x.shape, 1))
    explainer = shap.PartitionExplainer(log_odds, masker)
    values = explainer(x.cpu().numpy()[None, ..., None], max_evals=N_PASSES, silent=True).values
    return values[0, ..., 0]


def rows(device):
    for shape, (task, heights) in product([(12, 1000), (64, 256)], TASKS.items()):
        train, test = wide(*shape, 1000, 0, heights), wide(*shape, 128, 1, heights)
        name = "{} x {}, {}".format(*shape, task)
        network = trained("transformer", train, 2, name, n_steps=500).to(device)
        yield from assessed(network, train, test, name, device)

        model, sizes = counted(network)
        found = {str(one.region) for one in xt.diagnose(model, test, device=device).findings}
        yield f"`diagnose`, {name}", f"{sum(sizes):,} passes", "", " and ".join(sorted(found))
        model, sizes = counted(network)
        donors = xt.explain(model, test[0], donors=train, device=device).donors
        first, counts = sum(sizes), []
        for row in range(1, 9):
            sizes.clear()
            xt.explain(model, test[row], donors=donors, device=device)
            counts.append(sum(sizes))
        yield f"`explain`, {name}", f"{first:,} passes", "", f"then at most {max(counts):,}"

        x, y, mask = (column[:16].to(device) for column in test[:])
        medians = [train["x"][train["y"] != k].median(0).values.to(device) for k in (0, 1)]
        ours = xt.CaptumAdapter(network, "halving", donors=train, n_passes=N_PASSES).attribute(x)
        with torch.no_grad():
            theirs = [partition(network, one, medians[k]) for one, k in zip(x, y, strict=True)]
        own, other = (
            average_precision_score(m, mask.cpu()) for m in (ours.cpu(), np.stack(theirs))
        )
        work = f"`halving`, {name}, {N_PASSES} passes"
        yield work, f"average precision {own:.2f}", f"SHAP's PartitionExplainer, {other:.2f}", ""


def assessed(network, train, test, name, device):
    for gradient in (True, False):
        model, sizes = counted(network, gradient)
        options = {"n_samples": N_SAMPLES, "diagnose": False, "device": device}
        results = xt.assess(model, test, donors=train, **options)
        best, explained = results.verdict().best, results.scores["sample"].unique().tolist()
        precision = average_precision_score(results.attributions[best], test[explained][2])
        work = f"`assess`, {name}, {'with' if gradient else 'without'} a gradient"
        found = f"{best}, average precision {precision:.2f}"
        yield work, f"{sum(sizes) // N_SAMPLES:,} passes a sample", "", found
