"""A study's folder: one subfolder for each finished cell, and their sum at the top."""

from pathlib import Path
from typing import Any

import pandas as pd

from xts_torch.evaluation import storage
from xts_torch.evaluation.results import Results
from xts_torch.study.plan import Cell, Study
from xts_torch.support.files import atomic, discard, sweep_drafts

REPORT, FIGURE, WEIGHTS = "report.html", "attributions.png", "weights.pt"
_SUMMARY_FILES = (storage.SCORES, REPORT, FIGURE)


def cell_of(record: dict[str, Any]) -> Cell:
    """Return the cell that a cell's settings describe."""
    return Cell(record["dataset"], record["model"], record["seed"])


class StudyFolder:
    """The top `manifest.json` lists the cells' settings, and marks the folder as a study's."""

    def __init__(self, path: Path) -> None:
        self.path, self._cells = path, path / "cells"

    def cell_path(self, cell: Cell) -> Path:
        """Return a cell's folder, which exists only once the cell is finished."""
        return self._cells / cell.folder_name

    def check(self, study: Study) -> tuple[list[Cell], list[str]]:
        """Return the finished cells that the study contradicts, and what stands in its way."""
        listed = self._listed()
        names = (storage.MANIFEST, *_SUMMARY_FILES) if listed is None else ()
        problems = [f"{name} is not a study's" for name in names if (self.path / name).exists()]
        stale = {}
        for record in [*(listed or []), *self._finished()]:
            cell = cell_of(record)
            if changed := [
                k for k, value in study.settings(cell).items() if record.get(k) != value
            ]:
                stale[cell] = f"{cell} was run with other settings ({', '.join(changed)})"
        return list(stale), problems + list(stale.values())

    def prepare(self, study: Study, overwrite: bool) -> None:
        """Make the folder ready for the study, replacing nothing unless asked to."""
        stale, problems = self.check(study)
        if problems and not overwrite:
            raise FileExistsError(
                f"{self.path}: {problems[0]}. Choose another --out, or pass --overwrite to replace "
                "what conflicts"
            )
        for name in _SUMMARY_FILES if problems else ():
            (self.path / name).unlink(missing_ok=True)
        for cell in stale:
            if self.cell_path(cell).exists():
                discard(self.cell_path(cell))
        for folder in (self.path, self._cells):
            sweep_drafts(folder)
        if problems or self._listed() is None:
            storage.write_manifest(self.path, {"cells": []})

    def collect(self) -> Results | None:
        """Join the finished cells into the top `scores.csv`, manifest and figure."""
        if self._listed() is None:
            raise FileNotFoundError(f"{self.path} holds no study; `xts run` writes one")
        cells = [cell_of(record) for record in self._finished()]
        if not cells:
            return Results.load(self.path) if (self.path / storage.SCORES).exists() else None
        parts = [Results.load(self.cell_path(cell)) for cell in cells]
        scores = pd.concat([part.scores for part in parts], ignore_index=True)
        doubts = [
            f"{cell}: {message}"
            for cell, part in zip(cells, parts, strict=True)
            for message in part.settings.get("warnings", ())
        ]
        results = Results(scores, {"cells": [part.settings for part in parts], "warnings": doubts})
        results.save(self.path, overwrite=True)
        if (figure := self.cell_path(cells[0]) / FIGURE).exists():
            with atomic(self.path / FIGURE) as draft:
                draft.write_bytes(figure.read_bytes())
        return results

    def _finished(self) -> list[dict[str, Any]]:
        manifests = self._cells.glob(f"[!.]*/{storage.MANIFEST}")
        records = [storage.read_settings(manifest.parent) for manifest in manifests]
        return sorted(records, key=lambda r: (r["position"], r["dataset"], r["model"], r["seed"]))

    def _listed(self) -> list[dict[str, Any]] | None:
        try:
            return storage.read_settings(self.path).get("cells")
        except (FileNotFoundError, ValueError):
            return None
