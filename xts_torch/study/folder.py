"""A study's folder: one subfolder for each finished cell, and their sum at the top.

Several runs may share it. All that changes it happens under one short lock; a run holds a second
lock on the cell that it works on, and a third on a note of its settings.
"""

import itertools
import json
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from xts_torch.results import integrity, storage
from xts_torch.results.integrity import DamageError, Stored
from xts_torch.results.joining import warnings_of
from xts_torch.results.report.page import write_page
from xts_torch.results.report.pictures import stored_pictures
from xts_torch.results.results import Results
from xts_torch.results.storage import FIGURE
from xts_torch.study.plan import Cell, Study
from xts_torch.support.files import atomic, discard, locked, sweep_drafts

Record = dict[str, Any]

REPORT, SUPERSEDED = "report.html", "superseded"
_SUMMARY_FILES = (storage.SCORES, REPORT, FIGURE)


def cell_of(record: Record) -> Cell:
    """Return the cell that a cell's settings describe."""
    return Cell(record["dataset"], record["model"], record["seed"])


def _conflicts(study: Study, records: Sequence[Record]) -> dict[Cell, str]:
    """Return the cells whose settings the study contradicts, with the keys that differ."""
    changes = {cell_of(record): study.differences(record) for record in records}
    return {cell: ", ".join(keys) for cell, keys in changes.items() if keys}


class StudyFolder:
    """The top `manifest.json` lists the cells' settings, and marks the folder as a study's."""

    def __init__(self, path: Path) -> None:
        self.path, self._cells = path, path / storage.CELLS

    def cell_path(self, cell: Cell) -> Path:
        """Return a cell's folder, which exists only once the cell is finished."""
        return self._cells / cell.folder_name

    def is_finished(self, study: Study, cell: Cell) -> bool:
        """Tell whether a cell has all of the study's scores."""
        try:
            return not study.lacks(storage.read_manifest(self.cell_path(cell))["settings"])
        except FileNotFoundError:
            return False

    def earlier(self, study: Study, cell: Cell) -> Path | None:
        """Return the folder of an earlier run whose training serves this cell too, if any."""
        for path in (self.cell_path(cell), self._aside_path(cell)):
            with suppress(DamageError):
                if study.trained_alike(integrity.read_cell(path)[1]):
                    return path
        return None

    @contextmanager
    def replacing(self, cell: Cell) -> Iterator[Path]:
        """Yield a draft of a cell's folder. What it replaces is kept until it stands."""
        with self.exclusive():
            with atomic(self.cell_path(cell)) as draft:
                yield draft
                self._put_aside(cell)
            if self._aside_path(cell).exists():
                discard(self._aside_path(cell))

    def write_report(self) -> Results | None:
        """Join the finished cells and write the report; return the results, if there are any."""
        if self._listed() is None:
            raise FileNotFoundError(f"{self.path} holds no study; `xts run` writes one")
        with self.exclusive():
            if results := self._collect():
                title = self.path.resolve().name
                write_page(results, self.path / REPORT, title, stored_pictures(self.path))
        return results

    def exclusive(self) -> AbstractContextManager[bool]:
        """Keep other runs from changing the folder."""
        return locked(self.path / ".xts.lock")

    def working_on(self, cell: Cell, wait: bool) -> AbstractContextManager[bool]:
        """Take a cell in hand; without `wait`, tell whether it was free."""
        return locked(self.path / f".xts-{cell.folder_name}.lock", wait)

    def statuses(self, study: Study, cells: Sequence[Cell]) -> dict[Cell, str]:
        """Say where each cell stands."""
        whole, damaged = self._read_cells()
        stale = _conflicts(study, [*(self._listed() or []), *(record for _, record in whole)])

        def status(cell: Cell) -> str:
            if self.cell_path(cell) in damaged:
                return "damaged"
            if cell in stale:
                return "finished with other settings"
            if self.is_finished(study, cell):
                return "finished"
            return "trained, with scores to add" if self.cell_path(cell).exists() else "to do"

        return {cell: status(cell) for cell in cells}

    @contextmanager
    def claimed(self, study: Study, cells: Sequence[Cell], overwrite: bool) -> Iterator[list[str]]:
        """Make the folder ready for `cells`, and tell later runs their settings while they run.

        Yields what had to be done for that.
        """
        note = self.path / f".xts-run-{uuid.uuid4().hex}.json"
        with ExitStack() as stack:
            self._require_writable(self.path)
            with self.exclusive():
                self._refuse_conflicting_runs(study)
                done = self._prepare(study, cells, overwrite)
                stack.enter_context(locked(note.with_suffix(".lock")))
                stack.callback(note.unlink, missing_ok=True)
                storage.write_json(note, [vars(cell) | study.settings(cell) for cell in cells])
            yield done

    def _collect(self) -> Results | None:
        """Join the cells into the top table, manifest and figure; refuse if one is damaged."""
        parts, damaged = self._read_cells()
        if damaged:
            raise DamageError(f"{'; '.join(damaged.values())}. {integrity.REMEDY}")
        present = {cell_of(record) for _, record in parts}
        # A cell whose folder is gone keeps its rows, as in a study that was passed on without them.
        if gone := [record for record in self._listed() or [] if cell_of(record) not in present]:
            try:
                table = storage.read_scores(self.path)
                parts += [(integrity.rows_of(table, record), record) for record in gone]
            except (ValueError, KeyError, FileNotFoundError) as error:
                raise DamageError(
                    f"{self.path}: the folder of {cell_of(gone[0])} is gone, and the joined table "
                    f"cannot stand in for it ({error}). {integrity.REMEDY}"
                ) from None
        if not parts:
            return None
        parts.sort(key=lambda part: [part[1][key] for key in ("position", *storage.STUDY_COLUMNS)])
        records = [record for _, record in parts]
        scores = pd.concat([scores for scores, _ in parts], ignore_index=True)
        results = Results(scores, {"cells": records, "warnings": warnings_of(records)})
        results.save(self.path, overwrite=True)
        if (figure := self.cell_path(cell_of(records[0])) / FIGURE).exists():
            with atomic(self.path / FIGURE) as draft:
                draft.write_bytes(figure.read_bytes())
        return results

    def _require_writable(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(
                f"cannot write to {folder} ({error.strerror}); choose another --out"
            ) from None

    def _refuse_conflicting_runs(self, study: Study) -> None:
        """Refuse settings that contradict a run in progress, and clear up after killed ones."""
        for path in sorted(self.path.glob(".xts-*.lock")):
            note = path.with_suffix(".json")
            with locked(path, wait=False) as abandoned, suppress(FileNotFoundError):
                if abandoned:
                    note.unlink()
                elif conflicts := _conflicts(study, json.loads(note.read_bytes())):
                    cell, keys = next(iter(conflicts.items()))
                    raise FileExistsError(
                        f"{self.path}: another run is at work on {cell} with other settings "
                        f"({keys}). Choose another --out"
                    )

    def _prepare(self, study: Study, cells: Sequence[Cell], overwrite: bool) -> list[str]:
        listed, (whole, damaged) = self._listed(), self._read_cells()
        names = (storage.MANIFEST, *_SUMMARY_FILES) if listed is None else ()
        problems = [f"{name} is not a study's" for name in names if (self.path / name).exists()]
        stale = _conflicts(study, [*(listed or []), *(record for _, record in whole)])
        problems += [f"{cell} was run with other settings ({keys})" for cell, keys in stale.items()]
        if problems and not overwrite:
            raise FileExistsError(
                f"{self.path}: {problems[0]}. Choose another --out, or pass --overwrite to replace "
                "what conflicts"
            )
        for folder in (self.path, self._cells):
            self._require_writable(folder)
            sweep_drafts(folder)
        done = []
        for cell in cells:
            if (path := self.cell_path(cell)) in damaged:
                done.append(f"{damaged[path]}; redoing it")
                discard(path)
            elif cell in stale:
                self._put_aside(cell)
        done += [self._supersede(cell, listed or []) for cell in stale if cell not in cells]
        if problems or listed is None:
            kept = [record for record in listed or [] if cell_of(record) not in stale]
            for name in _SUMMARY_FILES[bool(kept) :]:  # the table may stand in for a kept cell
                (self.path / name).unlink(missing_ok=True)
            storage.write_manifest(self.path, {"cells": kept})
        return done

    def _aside_path(self, cell: Cell) -> Path:
        return self._cells / f".{cell.folder_name}"

    def _put_aside(self, cell: Cell) -> None:
        """Take a cell out of the study's sum. Its weights and some scores may serve again."""
        if self.cell_path(cell).exists():
            if self._aside_path(cell).exists():
                discard(self._aside_path(cell))
            self.cell_path(cell).rename(self._aside_path(cell))

    def _supersede(self, cell: Cell, listed: list[Record]) -> str:
        """Keep a conflicting cell that was not asked for, but out of the study's sum."""
        names = (f"{cell.folder_name}-{number}" for number in itertools.count(1))
        place = next(p for name in names if not (p := self.path / SUPERSEDED / name).exists())
        place.parent.mkdir(exist_ok=True)
        if self.cell_path(cell).exists():
            self.cell_path(cell).rename(place)
        else:
            record = next(record for record in listed if cell_of(record) == cell)
            Results(integrity.rows_of(storage.read_scores(self.path), record), record).save(place)
        return f"{cell} has other settings and was not selected; it is kept in {place}"

    def _read_cells(self) -> tuple[list[Stored], dict[Path, str]]:
        """Return the whole cells, and what is wrong with each other."""
        whole, damaged = [], {}
        for folder in integrity.cell_folders(self.path):
            try:
                whole.append(integrity.read_cell(folder))
            except DamageError as error:
                damaged[folder] = str(error)
        return whole, damaged

    def _listed(self) -> list[Record] | None:
        """Return the top manifest's cells; None if the folder is no study's."""
        try:
            cells: list[Record] | None = storage.read_manifest(self.path)["settings"].get("cells")
        except storage.LaterFormatError:
            raise
        except (OSError, ValueError):  # cells show whose a damaged manifest was
            return [] if integrity.cell_folders(self.path) else None
        return cells
