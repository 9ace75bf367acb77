"""Tell whole results from damaged ones, in folders of any release."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from xts_torch.results import storage
from xts_torch.support.validity import warn

Stored = tuple[pd.DataFrame, dict[str, Any]]  # scores and settings

REMEDY = "`xts run` with the study file and this --out redoes a damaged cell"


class DamageError(ValueError):
    """A study's files are missing, cut short or changed."""


def cell_folders(study: Path) -> list[Path]:
    """Return the folders of a study's cells, whole or not."""
    return sorted(path for path in (study / storage.CELLS).glob("[!.]*-seed*") if path.is_dir())


def rows_of(scores: pd.DataFrame, record: Mapping[str, Any]) -> pd.DataFrame:
    """Return a cell's rows of a table, or raise unless they are all there."""
    keys = list(storage.STUDY_COLUMNS)
    part = scores[(scores[keys] == [record[key] for key in keys]).all(axis=1)]
    expected = record["n_samples"] * len(record["methods"]) * len(record["metrics"])
    if len(part) != expected or part.duplicated(["sample", "method", "metric"]).any():
        raise DamageError(f"{storage.SCORES} has {len(part)} of its {expected} rows")
    return part


def read_cell(folder: Path) -> Stored:
    """Return a cell's results, after checking each of its files."""
    try:
        manifest, scores = storage.read_manifest(folder), storage.read_scores(folder)
        rows_of(scores, manifest["settings"])
        if manifest.get("scores") not in (None, storage.fingerprint(scores)):
            raise DamageError(f"the values in {storage.SCORES} have changed")
        # Weights may be deleted to save space, but must not be there in part.
        if (weights := folder / storage.WEIGHTS).exists() and not _is_whole_archive(weights):
            raise DamageError(f"{storage.WEIGHTS} is cut short or corrupt")
    except storage.LaterFormatError:
        raise
    except FileNotFoundError as error:
        raise DamageError(f"{folder} is damaged: {Path(error.filename).name} is missing") from None
    except (ValueError, KeyError) as error:
        raise DamageError(f"{folder} is damaged: {error}") from None
    return scores, manifest["settings"]


def _is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError):
        return False


def read_verified(folder: Path) -> Stored:
    """Return the results of a study, of one of its cells, or of `Results.save`."""
    cells = cell_folders(folder)
    try:
        if folder.resolve() in cell_folders(folder.resolve().parent.parent):
            return read_cell(folder)
        for cell in cells:
            read_cell(cell)
    except DamageError as error:
        raise DamageError(f"{error}. {REMEDY}") from None
    try:
        manifest, scores = storage.read_manifest(folder), storage.read_scores(folder)
        for record in manifest["settings"].get("cells", ()) if cells else ():
            rows_of(scores, record)
    except (ValueError, KeyError, FileNotFoundError) as error:
        if not cells or isinstance(error, storage.LaterFormatError):
            raise
        raise DamageError(
            f"{folder}: {error}. Its cells are whole, and `xts report` joins them again"
        ) from None
    if (saved := manifest.get("scores", {}).get("n_rows", len(scores))) != len(scores):
        warn("rows", f"{folder / storage.SCORES} has {len(scores)} rows, and {saved} were saved")
    return scores, manifest["settings"]
