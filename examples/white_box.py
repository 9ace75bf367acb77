"""The white-box experiments of Crabbe and van der Schaar (2021), where the truth is in the model.

Nothing is planted: the model sums the squares of 125 of the 2500 points at each step, and a method
should find those points. `python examples/white_box.py` takes some minutes.
"""

import argparse

import torch
from scipy.signal import lfilter

from xts_torch import CaptumAdapter
from xts_torch.metrics import aup, aur

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--samples", type=int, default=10)
parser.add_argument("--steps", type=int, default=1000, help="of Dynamask; ExtremalMask takes twice")
args = parser.parse_args()

METHODS = {
    "integrated_gradients": {"n_steps": 50},
    "occlusion": {"baseline": "mean", "window": 1},
    "dynamask": {
        "perturbation": "blur",
        "area": [k / 1000 for k in range(1, 51)],
        "n_steps": args.steps,
        "size_weight": 1,
        "size_growth": 1000,
        "learning_rate": 1,
        "loss": "mse",
    },
    "extremal_mask": {"n_steps": 2 * args.steps, "loss": "mse"},
}


def salient_cells(experiment):
    mask = torch.zeros(50, 50, dtype=torch.bool)
    if experiment == "rare feature":
        mask[torch.randperm(50)[:5], 12:37] = True
    else:
        first = int(torch.randint(45, ()))
        mask[12:37, first : first + 5] = True
    return mask


def explain(method, x, mask):
    def each_step(x):
        return (mask * x.square()).sum(1)

    if "loss" in METHODS[method]:  # a mask keeps all 50 outputs; the others explain their sum
        adapter = CaptumAdapter(each_step, method, sign="abs", output="logits", **METHODS[method])
    else:
        adapter = CaptumAdapter(
            lambda x: each_step(x).sum(1), method, output="regression", **METHODS[method]
        )
    maps = adapter.attribute(x[None])
    return (maps - maps.min()) / (maps.max() - maps.min())


torch.manual_seed(0)
for experiment in ("rare feature", "rare time"):
    series = torch.tensor(
        lfilter([1], [1, 0.25, 0.1, 0.05], torch.randn(args.samples, 50, 50))
    ).float()
    masks = torch.stack([salient_cells(experiment) for _ in series])
    for method in METHODS:
        maps = torch.cat([explain(method, *sample) for sample in zip(series, masks, strict=True)])
        pooled = maps.view(1, -1), masks.view(1, -1)  # all samples make one curve
        print(
            f"{experiment:<14}{method:<22}AUP {aup(*pooled):.3f}  AUR {aur(*pooled):.3f}",
            flush=True,
        )
