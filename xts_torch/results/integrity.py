"""Tell whole results from damaged ones, in folders of any release."""

import math
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from xts_torch.results import storage
from xts_torch.results.columns import RUN_KEYS, SCORE_KEYS, item_keys
from xts_torch.results.migration import current
from xts_torch.results.record import Run

Stored = tuple[pd.DataFrame, Run]

REMEDY = "`xts run` with the study file and this --out redoes a damaged cell"


class DamageError(ValueError):
    """A study's files are missing, cut short or changed."""


def cell_folders(study: Path) -> list[Path]:
    """Return the folders of a study's cells, whole or not."""
    return sorted(path for path in (study / storage.CELLS).glob("[!.]*-seed*") if path.is_dir())


def rows_of(scores: pd.DataFrame, run: Run) -> pd.DataFrame:
    """Return a cell's rows of a table, or raise unless they are all there."""
    part = scores[(scores[list(RUN_KEYS)] == [getattr(run, key) for key in RUN_KEYS]).all(axis=1)]
    each = math.prod(part[key].nunique() for key in item_keys(part) if key != "sample")
    n_pairs = len(part.drop_duplicates(list(SCORE_KEYS)))
    # What version 0.1 stored need not have a score for each pair of a method and a metric.
    n_current = len(current(run.methods)) * len(current(run.metrics))
    expected = (run.n_samples or 0) * each * max(n_pairs, n_current)
    if len(part) != expected or part.duplicated([*item_keys(part), *SCORE_KEYS]).any():
        raise DamageError(f"{storage.SCORES} has {len(part)} of its {expected} rows")
    return part


def read_cell(folder: Path) -> Stored:
    """Return a cell's results, after checking each of its files."""
    try:
        manifest, scores = storage.read_manifest(folder), storage.read_scores(folder)
        rows_of(scores, run := Run.model_validate(manifest["settings"]))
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
    return scores, run


def _is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError):
        return False


def read_verified(folder: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the scores and settings of a study, of one of its cells, or of `Results.save`."""
    cells = cell_folders(folder)
    try:
        if folder.resolve() in cell_folders(folder.resolve().parent.parent):
            scores, run = read_cell(folder)
            return scores, run.settings
        for cell in cells:
            read_cell(cell)
    except DamageError as error:
        raise DamageError(f"{error}. {REMEDY}") from None
    try:
        manifest, scores = storage.read_manifest(folder), storage.read_scores(folder)
        for listed in manifest["settings"].get("cells", ()) if cells else ():
            rows_of(scores, Run.model_validate(listed))
    except (ValueError, KeyError, FileNotFoundError) as error:
        if not cells or isinstance(error, storage.LaterFormatError):
            raise
        raise DamageError(
            f"{folder}: {error}. Its cells are whole, and `xts report` joins them again"
        ) from None
    if (saved := manifest.get("scores", {}).get("n_rows", len(scores))) != len(scores):
        raise DamageError(
            f"{folder / storage.SCORES} has {len(scores)} rows, and {saved} were saved. To read a "
            "table that you have edited, use Results(pandas.read_csv(path))"
        )
    return scores, manifest["settings"]
