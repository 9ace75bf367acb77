"""Rank methods by degradation on data sets of the UCR and UEA archives.

    python examples/archive_study.py GunPoint_TRAIN.ts BasicMotions_TRAIN.ts

Each `_TEST` file is expected beside its `_TRAIN` file. The study file is left in the folder, to
edit.
"""

import argparse
import sys
from pathlib import Path

import yaml

from xts_torch.cli import main

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("train", nargs="+", type=Path)
parser.add_argument("--epochs", type=int, default=300)
args = parser.parse_args()

study = {
    "datasets": [
        {
            "train": str(path.resolve()),
            "test": str(path.resolve().with_name(path.name.replace("TRAIN", "TEST"))),
        }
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
Path("archive_study.yaml").write_text(yaml.safe_dump(study, sort_keys=False), encoding="utf-8")
sys.exit(main(["run", "archive_study.yaml"]))
