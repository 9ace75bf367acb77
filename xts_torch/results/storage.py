"""The result folder: `scores.csv` and `manifest.json`."""

import csv
import hashlib
import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from xts_torch.predict.outputs import KINDS, Logits
from xts_torch.results.columns import COLUMNS, key_types
from xts_torch.results.migration import from_v1, migrated
from xts_torch.support.entries import name_of
from xts_torch.support.files import atomic
from xts_torch.support.tensors import as_tensor
from xts_torch.support.version import __version__

FORMAT_VERSION = 2
SCORES, MANIFEST, CELLS, WEIGHTS = "scores.csv", "manifest.json", "cells", "weights.pt"
FIGURE, EXTREMES, IMPORTANCE = "attributions.png", "extremes.png", "importance.png"
PICTURES = "pictures"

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


def write_json(path: Path, content: Any) -> None:
    """Write JSON atomically."""
    with atomic(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def fingerprint(scores: pd.DataFrame) -> dict[str, Any]:
    """Return what tells a whole table from a damaged one, whatever its line ends."""
    values = np.nan_to_num(scores["value"].to_numpy(float), nan=np.inf).astype("<f8")
    return {"n_rows": len(scores), "sha256": hashlib.sha256(values.tobytes()).hexdigest()}


def write_manifest(
    folder: Path, settings: Mapping[str, Any], scores: pd.DataFrame | None = None
) -> None:
    """Write the settings, with the table's fingerprint and the format's and libraries' versions."""
    versions = {"xts_torch": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "captum", "lightning", "numpy")}
    manifest = {
        "format_version": FORMAT_VERSION,
        "settings": as_json(settings),
        "versions": versions,
    }
    if scores is not None:
        manifest["scores"] = fingerprint(scores)
    write_json(folder / MANIFEST, manifest)


class LaterFormatError(ValueError):
    """What a later release wrote. It is not damaged, and must not be replaced."""


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, whose `settings` are migrated to this release."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        format_version, settings = int(manifest["format_version"]), dict(manifest["settings"])
        if format_version <= FORMAT_VERSION:
            settings = from_v1(settings) if format_version == 1 else settings
            return {**manifest, "settings": migrated(settings)}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: not a manifest of xts_torch ({error!r})") from None
    raise LaterFormatError(f"{path}: format {format_version} is from a later xts_torch; upgrade it")


def _text_columns(scores: pd.DataFrame) -> list[str]:
    return [name for name, kind in key_types().items() if kind is str and name in scores]


def write_scores(folder: Path, scores: pd.DataFrame) -> None:
    """Write the score table."""
    guarded = {
        name: scores[name].str.replace(f"^({_FORMULA_START})", r"'\1", regex=True)
        for name in _text_columns(scores)
    }
    # The csv module does not see a lone carriage return as a reason to quote.
    breaks = any("\r" in str(label) for column in guarded.values() for label in column.unique())
    with atomic(folder / SCORES) as draft:
        quoting: Any = csv.QUOTE_NONNUMERIC if breaks else csv.QUOTE_MINIMAL
        scores.assign(**guarded).to_csv(draft, index=False, quoting=quoting)


def read_scores(folder: Path) -> pd.DataFrame:
    """Read the score table, exactly as it was written."""
    path = folder / SCORES
    types: Any = key_types() | dict.fromkeys(Logits.columns, np.int64)
    # pandas' own parser may drop a bit.
    reals = [name for kind in KINDS.values() if not kind.has_classes for name in kind.columns]
    exact = dict.fromkeys(("value", *reals), lambda cell: float(cell or "nan"))
    with path.open("rb") as file:  # format 1 left a carriage return in a label unquoted
        end = None if b"\r" in file.readline(10_000) else "\n"
    try:
        scores = pd.read_csv(
            path, dtype=types, converters=exact, keep_default_na=False, lineterminator=end
        )
    except ValueError as error:
        raise ValueError(
            f"{path}: not a score table in UTF-8 with decimal points ({error})"
        ) from None
    if missing := [name for name in COLUMNS if name not in scores]:
        raise ValueError(f"{path}: expected the comma-separated columns {', '.join(missing)}")
    for name in _text_columns(scores):
        scores[name] = scores[name].str.replace(f"^'({_FORMULA_START})", r"\1", regex=True)
    return scores


def write_pictures(folder: Path, pictures: Mapping[str, bytes]) -> list[str]:
    """Write PNG files, numbered in the order of the captions, which are returned."""
    for number, picture in enumerate(pictures.values()):
        with atomic(folder / PICTURES / f"{number}.png") as draft:
            draft.write_bytes(picture)
    return list(pictures)


def read_pictures(folder: Path, captions: list[str]) -> dict[str, bytes]:
    """Read those of the pictures that are still there."""
    paths = {caption: folder / PICTURES / f"{k}.png" for k, caption in enumerate(captions)}
    return {caption: path.read_bytes() for caption, path in paths.items() if path.exists()}
