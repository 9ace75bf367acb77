"""Rank methods by degradation on data sets of the UCR and UEA archives.

    python examples/archive_study.py GunPoint_TRAIN.ts BasicMotions_TRAIN.ts

Each `_TEST` file is expected beside its `_TRAIN` file.
"""

import argparse
from pathlib import Path

from xts_torch import run_study

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("train", nargs="+", type=Path)
parser.add_argument("--epochs", type=int, default=300)
args = parser.parse_args()

study = {
    "datasets": [
        {"train": path, "test": path.with_name(path.name.replace("TRAIN", "TEST"))}
        for path in args.train
    ],
    "models": ["fcn"],
    # The archives' training sets are small, so an epoch is only a few steps.
    "training": {
        "max_epochs": args.epochs,
        "batch_size": 16,
        "learning_rate": 3e-3,
        "patience": None,
    },
    "methods": ["saliency", "integrated_gradients", "occlusion", "grad_cam"],
    "references": True,
    "metrics": ["ds_zero", "ds_gaussian"],
}
results = run_study(study)
print(results, results.leaderboard(), sep="\n\n")
