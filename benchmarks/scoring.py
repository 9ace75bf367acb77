"""Metrics, against xaitimesynth, torchmetrics, Quantus, bare forward passes and a plain loop."""

from functools import partial

import numpy as np
import quantus
import torch
import xaitimesynth
from torchmetrics.functional.classification import multilabel_average_precision
from xaitimesynth import metrics as peer

import xts_torch as xt
from benchmarks.timing import faster, race
from xts_torch import metrics
from xts_torch.metrics.maps import _sort, _sort_packed


def same(ours, theirs):
    np.testing.assert_allclose(float(ours), float(theirs), atol=1e-5)


def localisation(device):
    config = {"task": xt.load_preset("amplitude_sine").to_config()}
    built = xaitimesynth.load_builders_from_config(config_dict=config)["task"].build()
    marked = np.any(list(built["feature_masks"].values()), axis=0)[:, None]
    # In [0, 1], which torchmetrics needs; about a tenth of the points tie at zero.
    array = (np.abs(built["X"]) - 0.12).clip(0).astype("float32") / 10
    maps, mask = torch.tensor(array, device=device), torch.tensor(marked, device=device)
    pr, roc, rma = (
        partial(f, maps, mask)
        for f in (metrics.auc_pr_score, metrics.auc_roc_score, metrics.relevance_mass_accuracy)
    )
    peers = [
        partial(f, array, built)
        for f in (peer.auc_pr_score, peer.auc_roc_score, peer.relevance_mass_accuracy)
    ]
    linear = partial(pr, ties="linear")
    precision = partial(metrics.average_precision_score, maps, mask)
    multilabel = partial(multilabel_average_precision, maps[:, 0].T, mask[:, 0].T.long(), 1000)
    area = quantus.AUC(normalise=False, abs=False, disable_warnings=True)
    batched = partial(
        area,
        None,
        built["X"],
        built["y"],
        array,
        marked.astype(int),
        channel_first=True,
        batch_size=1000,
    )
    for ours, theirs in [
        *zip((linear, roc, rma), peers, strict=True),
        (precision, multilabel),
        (roc, batched),
    ]:
        same(ours(), torch.as_tensor(theirs()).mean())

    times = race(pr, linear, roc, rma, *peers, multilabel, batched, rounds=3)
    pr, linear, roc, rma, peer_pr, peer_roc, peer_rma, multilabel, batched = times
    yield faster("AUC-PR, 1000 x 150, with ties", pr, "xaitimesynth", peer_pr)
    yield faster('the same with `ties="linear"`', linear, "xaitimesynth", peer_pr)
    yield faster("AUC-PR", pr, "torchmetrics' multilabel average precision", multilabel)
    yield faster("AUC-ROC", roc, "xaitimesynth", peer_roc)
    yield faster("AUC-ROC", roc, "Quantus' AUC", batched)
    yield faster("RMA", rma, "xaitimesynth", peer_rma)

    if device.type == "cpu":
        [wide] = race(partial(metrics.auc_pr_score, maps.double(), mask))
        yield faster("AUC-PR of float64 maps", wide, "xaitimesynth", peer_pr)
        packed, general = race(
            *(partial(sort, maps[:, 0], mask[:, 0]) for sort in (_sort_packed, _sort))
        )
        yield faster(
            "the CPU's own sort, for float32 and narrower", packed, "the general one", general
        )


@torch.no_grad()
def loop(model, x, maps, mask):
    scores = []
    for series, relevance, marked in zip(x, maps, mask, strict=True):
        target, order = model(series[None]).argmax(), relevance[0].argsort(descending=True)
        curves = []
        for points in (order, order.flip(0)):
            changed = series[None].clone()
            curves.append(0)
            for point in points[: marked.sum()]:
                changed[0, 0, point] = 0
                curves[-1] += model(changed).softmax(1)[0, target]
        scores.append((curves[1] - curves[0]) / marked.sum())
    return torch.stack(scores).mean()


def degradation(device):
    x, _, mask = xt.SyntheticTSDataset("amplitude_sine", 8, seed=0, device=device)[:]
    maps = torch.rand_like(x)
    resnet, fcn = (network(1, 2).to(device).eval() for network in (xt.models.ResNet, xt.models.FCN))
    for model in (resnet, fcn):
        same(
            metrics.degradation_score(model, x[:4], maps[:4], mask[:4]),
            loop(model, x[:4], maps[:4], mask[:4]),
        )

    few = fcn, x, maps, mask
    ours, looped = race(partial(metrics.degradation_score, *few), partial(loop, *few))
    yield faster("degradation score, FCN, 8 samples", ours, "a loop over samples and steps", looped)


def rows(device):
    yield from localisation(device)
    yield from degradation(device)
