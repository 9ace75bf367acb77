"""Argument parsing for `xts` and `python -m xts_torch`."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from xts_torch import __version__


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    """Offer the keywords of `RecordedTSDataset.from_file`."""
    group = parser.add_argument_group("how to read a table", argument_default=argparse.SUPPRESS)
    flag = partial(group.add_argument, metavar="COLUMN")
    flag("--channels", nargs="+", help="the values, if each row is one step")
    flag("--label", help="the labels or targets")
    flag("--id", nargs="+", help="what names each row's series")
    flag("--time", nargs="+", help="what orders a series' rows")
    flag("--mask", help="0 and 1, where the features are")
    flag = partial(group.add_argument, type=int, metavar="N")
    flag("--window", help="cut each series into samples of N steps")
    flag("--stride", help="the steps from one window to the next")
    flag("--horizon", help="forecast the label's next N values")
    flag("--skip-rows", help="pass over the first N lines")
    group.add_argument(
        "--window-label", metavar="RULE", help="uniform, majority, last, max or per_step"
    )
    group.add_argument("--max-gap", metavar="SPAN", help="the longest step in time that is no gap")
    group.add_argument("--missing", metavar="RULE", help="error, interpolate or zero")
    group.add_argument("--sampling-rate", type=float, metavar="HZ", help="steps in a second")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="default: the rows tell"
    )
    parser.set_defaults(table_keys=[action.dest for action in group._group_actions])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "xts", description="Test time-series explanations against planted ground truth."
    )
    parser.add_argument("--version", action="version", version=f"xts_torch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, action: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    diagnose = command("diagnose", "diagnose", "say what a trained model relies on")
    explain = command("explain", "explain", "say why a trained model gave one series its answer")
    assess = command("assess", "assess", "find out which explanation to trust for a trained model")
    for subparser, out in ((diagnose, "NAME.html"), (explain, "NAME-N.png"), (assess, "runs/NAME")):
        flag = subparser.add_argument
        flag("test", type=Path, help="a file of series, such as the test set")
        flag(
            "--model",
            required=True,
            help="module:function that returns your model, or a network of ours to train, as fcn",
        )
        flag("--donors", type=Path, help="a file of other series, such as the training set")
        flag("--out", type=Path, help=f"where to write (default: {out})")
        flag("--output", help="what your model returns (default: logits)")
        flag("--outputs", nargs="+", metavar="N", help="which horizons or steps")
        flag("--epochs", type=int, help="for a network of ours (default: by the data's size)")
        flag("--normalization", help="zscore, minmax or none (default)")
        flag("--seed", type=int, default=0, help="default: 0")
        flag("--device", help="default: the model's")
        flag("--overwrite", action="store_true", help="replace what --out holds")
        _add_table_flags(subparser)
    diagnose.add_argument(
        "--compared-with", type=Path, metavar="FILE", help="older series: say why answers changed"
    )
    explain.add_argument("--sample", type=int, required=True, help="its number, counted from 0")
    explain.add_argument("--method", help="default: integrated_gradients_typical, or halving")
    explain.add_argument("--towards", help="the other class, or a value to pass")
    assess.add_argument("--methods", nargs="+", metavar="NAME", help="in place of the default ones")
    assess.add_argument("--n-samples", type=int, default=32, help="how many (default: 32)")
    assess.add_argument("--domain", default="time", help="time (default) or frequency")

    run = command("run", "run", "train, explain and score each cell of a study; resume if begun")
    run.add_argument("study", help="a study file, or the name of a shipped one such as quickstart")
    run.add_argument("--out", type=Path, help="the result folder (default: runs/NAME)")
    run.add_argument("--datasets", nargs="+", metavar="NAME", help="run only these data sets")
    run.add_argument("--models", nargs="+", metavar="NAME", help="run only these models")
    run.add_argument("--seeds", nargs="+", type=int, help="in place of the file's seeds")
    run.add_argument("--n-samples", type=int, help="how many test samples to explain")
    run.add_argument("--device", default="auto", help="cpu, cuda or mps (default: cuda if present)")
    run.add_argument("--dry-run", action="store_true", help="validate, and list the cells")
    run.add_argument(
        "--rescore",
        nargs="+",
        action="extend",
        default=[],
        metavar="LABEL",
        help="score these methods or metrics, or all, again on the stored or published weights",
    )
    run.add_argument(
        "--add",
        nargs="+",
        action="extend",
        default=[],
        metavar="METHOD",
        help="also score module.function, on the stored or published weights",
    )
    run.add_argument("--overwrite", action="store_true", help="use a folder that is not a study's")

    report = command("report", "report", "write report.html again from a study's folder")
    report.add_argument("folder", type=Path)

    audit = command("audit", "audit", "check whether a data set's class leaks outside its mask")
    audit.set_defaults(n_samples=None, split="train")
    plot = command("plot", "plot", "draw background, features and sum for each class")
    generate = command("generate", "generate", "write X, y and the masks to an .npz file")
    for subparser in (audit, plot, generate):
        subparser.add_argument("source", help="a preset, a data or study file, or recorded data")
        subparser.add_argument(
            "--name", help="which data set of the file (default: a study's first)"
        )
        subparser.add_argument("--seed", type=int, help="default: the file's, or 0")
        subparser.add_argument("--normalization", help="zscore, minmax, background or none")
        _add_table_flags(subparser)
    for subparser in (plot, generate):
        subparser.add_argument("--n-samples", type=int, help="default: the definition's")
        subparser.add_argument("--split", default="train", help="default: train")
        subparser.add_argument("--out", type=Path, help="default: named after the source")
        subparser.add_argument("--overwrite", action="store_true", help="replace an existing file")

    topics = ("components", "presets", "methods", "metrics", "models", "files")
    listing = command("list", "list_names", "show the names that files and code can use")
    listing.add_argument("topic", nargs="?", choices=topics)
    return parser


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"xts: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    args.table = {k: v for k, v in vars(args).items() if k in getattr(args, "table_keys", ())}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may outrun the locale
    try:
        from xts_torch import commands

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = getattr(commands, args.action)(args)
    except (ValueError, OSError, MemoryError) as error:
        print(f"xts: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("xts: interrupted; finished work is kept", file=sys.stderr)
        return 130
    return status
