"""The result folder: `scores.csv` and `manifest.json`."""

import csv
import hashlib
import itertools
import json
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from xts_torch import __version__
from xts_torch.core.columns import COLUMNS, key_types
from xts_torch.core.files import current, finish_writing, write_together
from xts_torch.core.schema import name_of
from xts_torch.core.tensors import as_tensor
from xts_torch.predict.outputs import KINDS, Logits
from xts_torch.results.migration import list_key, migrated, scores_from_v1

FORMAT_VERSION = 3
SCORES = "scores.csv"
MANIFEST = "manifest.json"
CELLS = "cells"
WEIGHTS = "weights.pt"
FIGURE = "attributions.png"
EXTREMES = "extremes.png"
IMPORTANCE = "importance.png"
CELL_PICTURES = (IMPORTANCE, EXTREMES, FIGURE)
REPORT = "report.html"
PICTURES = "pictures"
ATTRIBUTIONS = "attributions.pt"

# A spreadsheet runs a cell that starts so as a formula. An apostrophe in front keeps it text.
_FORMULA_START = r"['=+\-@\t\r]"


def as_json(value: Any) -> Any:
    """Describe a setting in plain values: a tensor by shape and hash, an object by name."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, Tensor | np.ndarray):
        content = as_tensor(value).cpu().double().numpy().tobytes()
        return {"shape": list(value.shape), "sha256": hashlib.sha256(content).hexdigest()}
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else name_of(value)


def cell_name(dataset: str, model: str, seed: int) -> str:
    """Return a name for a cell's folder that is safe anywhere, and that no other cell has."""
    names = [re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40] for name in (dataset, model)]
    return f"{names[0]}-{names[1]}-seed{seed}-{sha256(json.dumps([dataset, model]).encode())[:8]}"


def fingerprint(scores: pd.DataFrame) -> dict[str, Any]:
    """Return what tells a whole table from a damaged one, whatever its line ends."""
    values = np.nan_to_num(scores["value"].to_numpy(float), nan=np.inf).astype("<f8")
    return {"n_rows": len(scores), "sha256": hashlib.sha256(values.tobytes()).hexdigest()}


class LaterFormatError(ValueError):
    """What a later release wrote. It is not damaged, and must not be replaced."""


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, whose `settings` are migrated to this release."""
    path = current(folder, MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        format_version = int(manifest["format_version"])
        settings = dict(manifest["settings"])
        if format_version <= FORMAT_VERSION:
            now = migrated(settings, format_version)
            return {**manifest, "settings": now, "as_stored": settings}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: not a manifest of xts_torch ({error!r})") from None
    raise LaterFormatError(f"{path}: format {format_version} is from a later xts_torch; upgrade it")


def _text_columns(scores: pd.DataFrame) -> list[str]:
    return [name for name, kind in key_types().items() if kind is str and name in scores]


def _as_csv(scores: pd.DataFrame) -> bytes:
    guarded = {
        name: scores[name].str.replace(f"^({_FORMULA_START})", r"'\1", regex=True)
        for name in _text_columns(scores)
    }
    # The csv module does not see a lone carriage return as a reason to quote.
    breaks = any("\r" in str(label) for column in guarded.values() for label in column.unique())
    quoting: Any = csv.QUOTE_NONNUMERIC if breaks else csv.QUOTE_MINIMAL
    table = scores.assign(**guarded)
    return table.to_csv(index=False, quoting=quoting, lineterminator="\n").encode()


def _read_scores(path: Path) -> pd.DataFrame:
    """Read the score table, exactly as it was written, or as a spreadsheet saved it again."""
    with path.open("rb") as file:
        header = file.readline(10_000).decode(errors="replace")
    end = None if "\r" in header else "\n"  # format 1 left a carriage return in a label unquoted
    separator = max(",;\t", key=header.count)

    def number(cell: str) -> float:  # pandas' own parser may drop a bit
        return float((cell if separator == "," else cell.replace(",", ".")) or "nan")

    types: Any = key_types() | dict.fromkeys(Logits.columns, np.int64)
    reals = [name for kind in KINDS.values() if not kind.has_classes for name in kind.columns]
    try:
        scores = pd.read_csv(
            path,
            sep=separator,
            lineterminator=end,
            dtype=types,
            converters=dict.fromkeys(("value", *reals), number),
            keep_default_na=False,
        )
    except ValueError as error:
        raise ValueError(f"{path}: not a score table in UTF-8 ({error})") from None
    if missing := [name for name in COLUMNS if name not in scores]:
        raise ValueError(f"{path}: the first line must name the columns {', '.join(missing)}")
    for name in _text_columns(scores):
        scores[name] = scores[name].str.replace(f"^'({_FORMULA_START})", r"\1", regex=True)
    return scores


def read(folder: Path, exactly: bool = False) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a folder's scores and settings. Refuse a table that has lost rows.

    Args:
        exactly: Also refuse one whose values have changed.
    """
    manifest = read_manifest(folder)
    scores = _read_scores(current(folder, SCORES))
    saved = manifest.get("scores")
    found = fingerprint(scores)
    if saved is None:  # the first release had no fingerprint, and a score for every combination
        runs = manifest["settings"].get("cells") or [manifest["settings"]]
        sizes = ((r.get("n_samples"), r.get("methods", ()), r.get("metrics", ())) for r in runs)
        saved = found | {
            "n_rows": sum((n or 0) * len(a) * len(b) for n, a, b in sizes) or len(scores)
        }
    if saved["n_rows"] != len(scores) or (exactly and saved != found):
        raise ValueError(
            f"{folder / SCORES} has changed: it has {len(scores)} rows, and {saved['n_rows']} were "
            "saved. `xts run` restores a study's table. To read one that you have edited, use "
            "Results(pandas.read_csv(path))"
        )
    if manifest["format_version"] == 1:
        scores = scores_from_v1(scores, manifest["as_stored"])
    return scores, manifest["settings"]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def format_of(settings: Mapping[str, Any]) -> int:
    """Return the oldest format that holds these settings, so that more releases can open them."""
    runs = settings[key] if (key := list_key(settings)) else [settings]
    return FORMAT_VERSION if any(run.get("diagnosis") for run in runs) else 2


def files_of(
    scores: pd.DataFrame, settings: Mapping[str, Any], others: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Return the files of a result folder. The manifest has the hash of each other one."""
    files = {SCORES: _as_csv(scores), **others}
    versions = {"xts_torch": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "captum", "lightning", "numpy")}
    manifest = {
        "format_version": format_of(settings),
        "settings": as_json(settings),
        "versions": versions,
        "scores": fingerprint(scores),
        "files": {name: sha256(content) for name, content in files.items()},
    }
    return files | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace a folder's results. A file that we did not write is kept, under another name."""
    finish_writing(folder)
    ours = _written_by_us(folder)
    for name in files.keys() - ours:
        if (path := folder / name).exists() and path.read_bytes() != files[name]:
            names = (path.with_stem(f"{path.stem}-kept-{k}") for k in itertools.count(1))
            path.rename(next(free for free in names if not free.exists()))
    write_together(folder, files)
    for name in ours - files.keys() - {WEIGHTS}:
        (folder / name).unlink()


def _written_by_us(folder: Path) -> set[str]:
    """Return the files that are still as the folder's manifest lists them."""
    try:
        manifest = read_manifest(folder)
        if "files" not in manifest:  # format 1 listed none
            read(folder, exactly=True)
    except LaterFormatError:
        raise
    except (OSError, ValueError):
        return set()
    listed = manifest.get("files") or dict.fromkeys(
        [SCORES, WEIGHTS, REPORT, *CELL_PICTURES, ATTRIBUTIONS]
    )
    inside = {
        p.relative_to(folder).as_posix()
        for p in (*folder.glob("*.*"), *folder.glob(f"{PICTURES}/*"))
    }
    same = (
        k for k in inside & listed.keys() if listed[k] in (None, sha256((folder / k).read_bytes()))
    )
    return {MANIFEST, *same}
