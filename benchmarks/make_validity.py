"""Write docs/reports/validity.md: does a metric rank maps as the truth does?

    python -m benchmarks.make_validity

It needs the packages aeon, quantus and time-interpret. Finished models are kept in runs/.
"""

import math
import warnings

import numpy as np
import pandas as pd
import quantus
import torch
from tint.metrics import comprehensiveness, sufficiency

import xts_torch as xt
from benchmarks.pages import REPORTS, fill
from benchmarks.tasks import KEPT, archive, trained, wide, with_events

METHODS = [
    "saliency",
    "input_x_gradient",
    "smoothgrad",
    "integrated_gradients",
    "integrated_gradients_typical",
    {"donor": {"method": "integrated_gradients", "baseline": "donor", "n_steps": 16}},
    "halving",
    "occlusion_typical",
    "random",
    "magnitude",
    "energy",
    "contrast",
]


def preset(name):
    return xt.SyntheticTSDataset(name, seed=0).splits(train=2000, test=64).values()


def long_and_wide(*shape):
    return wide(*shape, 1000, seed=0), wide(*shape, 64, seed=1)


def moving(n_channels, n_steps):
    noise = torch.randn(1064, n_channels, n_steps, generator=torch.Generator().manual_seed(0))
    return [with_events(x, 10, [0], (-3, 3), k) for k, x in enumerate(noise.split(1000))]


def spiked(name):
    (train, _), (test, _) = archive(name)
    width, copies = max(3, train.shape[-1] // 30), math.ceil(600 / len(train))
    parts = (train.repeat(copies, 1, 1), test[:64])
    return [with_events(x, width, [0], (-2, 2), k) for k, x in enumerate(parts)]


MODELS = [
    ("presets", "fcn", preset, "pulse_not_sine"),
    ("presets", "fcn", preset, "sine_not_pulse"),
    ("presets", "gru", preset, "first_not_second"),
    ("presets", "fcn", preset, "amplitude_sine"),
    ("presets", "fcn", preset, "length_level"),
    ("presets", "gru", preset, "cbf"),
    ("presets", "fcn", preset, "freq_shapes"),
    ("presets", "fcn", preset, "seq_comb_mv"),
    ("wide series", "transformer", long_and_wide, 12, 1000),
    ("wide series", "transformer", long_and_wide, 64, 256),
    ("wide series", "fcn", long_and_wide, 12, 400),
    ("moving events", "fcn", moving, 1, 120),
    ("moving events", "gru", moving, 3, 80),
    ("moving events", "transformer", moving, 2, 240),
    ("archive series", "fcn", spiked, "GunPoint"),
    ("archive series", "gru", spiked, "ItalyPowerDemand"),
    ("archive series", "fcn", spiked, "ArrowHead"),
    ("archive series", "gru", spiked, "BasicMotions"),
    ("archive series", "transformer", spiked, "OSULeaf"),
    ("archive series", "fcn", spiked, "PickupGestureWiimoteZ"),
]


def peers(network, x, maps):
    """Score one method's maps, so that higher is better. Quantus gets about 40 passes."""
    target, size = network(x).argmax(1), x[0].numel()
    batches = {"x_batch": x.numpy(), "y_batch": target.numpy(), "a_batch": maps.numpy()}
    shared = {"disable_warnings": True, "normalise": False, "return_aggregate": False}
    # Its step must divide T, so a wide series takes more passes.
    divisors = [k for k in range(1, x.shape[-1] + 1) if x.shape[-1] % k == 0]
    step = min(divisors, key=lambda k: abs(math.log(40 * k / size)))
    flipping = quantus.PixelFlipping(step, return_auc_per_sample=True, **shared)
    subset = min(size // 10, x.shape[-1] - 1)
    correlation = quantus.FaithfulnessCorrelation(nr_runs=40, subset_size=subset, **shared)
    np.random.seed(0)
    calling = {"model": network, "channel_first": True, "device": "cpu", **batches}
    return {
        "Quantus, pixel flipping": -np.mean(flipping(**calling)),
        "Quantus, faithfulness correlation": np.nanmean(correlation(**calling)),
        "time_interpret, comprehensiveness": comprehensiveness(network, x, maps, target=target),
        "time_interpret, sufficiency": -sufficiency(network, x, maps, target=target),
    }


def scored(name, kind, train, test):
    """Return each map's mean score under each metric."""
    network = trained(kind, train, len(train.classes), name, n_steps=500)
    marked = torch.utils.data.Subset(test, test["mask"].flatten(1).any(1).nonzero()[:, 0].tolist())
    metrics = ["average_precision", "faithfulness", "ds_donor"]
    results = xt.compare(
        network, marked, METHODS, metrics, n_samples=24, donors=train, keep_attributions=True
    )
    table = results.summary().pivot(index="method", columns="metric", values="mean")[metrics]
    x = marked[results.scores["sample"].unique().tolist()][0]
    others = {method: peers(network, x, maps) for method, maps in results.attributions.items()}
    accuracy = (network(test["x"]).argmax(1) == test["y"]).float().mean().item()
    return table.join(pd.DataFrame(others).T).assign(accuracy=accuracy)


def agreements():
    for group, kind, make, *arguments in MODELS:
        name = " x ".join(map(str, arguments))
        if not (path := KEPT / f"validity-{name}-{kind}.csv").exists():
            scored(name, kind, *make(*arguments)).to_csv(path)
        table = pd.read_csv(path, index_col=0)
        truth, accuracy = table.pop("average_precision"), table.pop("accuracy").iloc[0]
        for metric, values in table.items():
            yield {
                "group": group,
                "data": name,
                "network": kind,
                "accuracy": accuracy,
                "metric": metric,
                "correlation": values.corr(truth, "spearman"),
                "winner": truth[values.idxmax()] / truth.max(),
            }


def main():
    warnings.simplefilter("ignore")  # the peers warn of each perturbation that changes nothing
    table = pd.DataFrame(agreements())
    table.to_csv(REPORTS / "validity.csv", index=False, float_format="%.3f")
    means = table.groupby("metric", sort=False)[["correlation", "winner"]].mean()
    ours = table.query("metric == 'faithfulness'").groupby("group", sort=False)
    groups = ours[["correlation", "winner"]].mean().map("{:.2f}".format).assign(models=ours.size())
    fill("validity.md", metrics=means.map("{:.2f}".format).style, groups=groups.style)


if __name__ == "__main__":
    main()
