import argparse
import platform
from importlib import import_module

import torch

TOPICS = [
    "generation",
    "tables",
    "scoring",
    "attribution",
    "edits",
    "sets",
    "assessment",
    "diagnosis",
    "wide",
    "trust",
    "counterfactuals",
    "horizons",
    "published",
    "overhead",
    "scaling",
]


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Time xts_torch beside its peers."
    )
    parser.add_argument("topics", nargs="*", default=TOPICS, help=f"any of {', '.join(TOPICS)}")
    parser.add_argument("--device", default="cpu", type=torch.device)
    args = parser.parse_args()
    if unknown := set(args.topics) - set(TOPICS):
        parser.error(f"unknown topic {unknown.pop()}")

    # xts_torch explains in full float32, so its peers do too.
    torch.backends.cudnn.allow_tf32 = False
    cuda = args.device.type == "cuda"
    hardware = (
        torch.cuda.get_device_name(args.device)
        if cuda
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}\n")
    print("| work | xts_torch | against | ratio |\n|---|---|---|---|")
    for topic in args.topics:
        for row in import_module(f"benchmarks.{topic}").rows(args.device):
            print("|", " | ".join(row), "|", flush=True)


main()
