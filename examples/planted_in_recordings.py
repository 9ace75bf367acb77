"""Which method can be trusted on your own signals? Plant a feature and a decoy in them, and see.

    python examples/planted_in_recordings.py BasicMotions_TRAIN.ts

The two tasks are a pair: the same series, with the roles of the pulse and the sine swapped.
"""

import argparse
from functools import partial
from pathlib import Path

import xts_torch as xts

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("recordings", type=Path)
parser.add_argument("--steps", type=int, default=60, help="of a sample; at most a recording's")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

n_channels = xts.RecordedTSDataset.from_file(args.recordings).n_channels
PULSE = (xts.gaussian_pulse, (-4, 4))
SINE = (partial(xts.seasonal, amplitude=3), (3, 6))


def task(feature, decoy):
    builder = xts.TimeSeriesBuilder(args.steps, n_dimensions=n_channels, normalization="none")
    where = {"dim": 0, "random_location": True, "length_pct": 0.25}
    for label, value in enumerate(feature[1]):
        builder.for_class(label, windows="disjoint").add_signal(xts.recordings(args.recordings))
        builder.add_feature(feature[0](value), **where)
        builder.add_decoy(decoy[0](xts.Choice(decoy[1])), **where)
    return builder.to_config()


study = {
    "datasets": {"pulse_not_sine": task(PULSE, SINE), "sine_not_pulse": task(SINE, PULSE)},
    "models": ["fcn"],
    "splits": {"train": 1000, "val": 200, "test": 200},
    "training": {"max_epochs": args.epochs, "learning_rate": 3e-3},
    "methods": ["saliency", "integrated_gradients", "grad_cam"],
    "references": True,
    "metrics": ["selectivity"],
}
results = xts.run_study(study)
print(results, results.leaderboard(), sep="\n\n")
