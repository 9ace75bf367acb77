"""A study's folder: one subfolder for each finished cell, and their sum at the top.

Several runs may share it. All that changes it happens under one short lock; a run holds a second
lock on the cell that it works on, and a third on a note of its settings.
"""

import io
import itertools
import json
import shutil
import tarfile
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from xts_torch.results import integrity, storage
from xts_torch.results.columns import in_order, stacked
from xts_torch.results.findings import Findings
from xts_torch.results.integrity import DamageError, Stored
from xts_torch.results.record import Record, Run
from xts_torch.results.report.page import write_page
from xts_torch.results.report.pictures import stored_pictures
from xts_torch.results.results import Results
from xts_torch.results.storage import FIGURE
from xts_torch.study.cells import Earlier, make_cell
from xts_torch.study.plan import Cell, Study
from xts_torch.support.files import atomic, discard, locked, sweep_drafts

Order = dict[str, list[str]]  # the labels of the `methods` and of the `metrics`

REPORT, SUPERSEDED, TUNING = "report.html", "superseded", "tuning"
_EPOCHS = {"epochs", "best_epoch"}
_SUMMARY_FILES = (storage.SCORES, REPORT, FIGURE)


def joined_cells(cells: Iterable[Stored], order: Order) -> Results:
    """Return cells as a study's results, with the methods and metrics in that order."""
    parts = sorted(cells, key=lambda part: (part[1].position, *vars(Cell.of(part[1])).values()))
    tables = [in_order(scores, **order) if order else scores for scores, _ in parts]
    scores = stacked(tables)
    settings = {"cells": [run.settings for _, run in parts], "warning_records": []}
    return Results(scores, Record.of(scores, settings).settings("cells") | {"order": order})


def _conflicts(study: Study, runs: Iterable[Run]) -> dict[Cell, str]:
    """Return the cells whose settings the study contradicts, with the keys that differ."""
    changes = {Cell.of(run): study.differences(run) for run in runs}
    return {cell: ", ".join(keys) for cell, keys in changes.items() if keys}


class StudyFolder:
    """The top `manifest.json` lists the cells' settings, and marks the folder as a study's."""

    def __init__(self, path: Path) -> None:
        self.path, self._cells = path, path / storage.CELLS

    @property
    def tuning(self) -> "StudyFolder":
        """The folder of the scores on the validation split."""
        return StudyFolder(self.path / TUNING)

    @property
    def has_v1_defaults(self) -> bool:
        """Whether version 0.1 began this study."""
        runs = [run for folder in (self, self.tuning) for run in folder._listed() or ()]
        for path in integrity.cell_folders(self.path)[:1]:  # which a killed run has not listed
            with suppress(DamageError):
                runs.append(integrity.read_cell(path)[1])
        return any(run.v1_defaults for run in runs)

    def finished(self, study: Study, cells: Sequence[Cell]) -> list[Stored]:
        """Return those of the cells that are whole, and have the study's scores and settings."""
        return [
            (scores, run)
            for scores, run in self._read_cells()[0]
            if Cell.of(run) in cells and not (study.lacks(run) or study.differences(run))
        ]

    def pack(self, archive: Path) -> None:
        """Write the cells' scores and weights as one small file, from which `unpack` starts."""
        kept = (storage.SCORES, storage.MANIFEST, storage.WEIGHTS)
        cells = [*integrity.cell_folders(self.path), *integrity.cell_folders(self.tuning.path)]
        with atomic(archive) as draft, tarfile.open(draft, "w:xz", preset=9) as packed:
            for path in (cell / name for name in kept for cell in cells):
                member = tarfile.TarInfo(path.relative_to(self.path).as_posix())
                member.size = path.stat().st_size
                packed.addfile(member, io.BytesIO(path.read_bytes()))

    def unpack(self, archive: Path) -> None:
        """Start a new folder from a published one. A folder that holds anything is left alone."""
        if not self.path.exists() or not any(self.path.iterdir()):
            with atomic(self.path) as draft, tarfile.open(archive) as packed:
                for member in packed:
                    inside = (draft / member.name).resolve().is_relative_to(draft.resolve())
                    if inside and (content := member.isfile() and packed.extractfile(member)):
                        (draft / member.name).parent.mkdir(parents=True, exist_ok=True)
                        (draft / member.name).write_bytes(content.read())

    def cell_path(self, cell: Cell) -> Path:
        """Return a cell's folder, which exists only once the cell is finished."""
        return self._cells / cell.folder_name

    def is_finished(self, study: Study, cell: Cell) -> bool:
        """Tell whether a cell has all of the study's scores."""
        try:
            return not study.lacks(Run(**storage.read_manifest(self.cell_path(cell))["settings"]))
        except FileNotFoundError:
            return False

    def complete(self, study: Study, cell: Cell, device: torch.device, progress: bool) -> str:
        """Do what a cell still lacks, and write its folder; return a remark on how."""
        earlier = self._earlier(study, cell)
        made = make_cell(study, cell, device, progress, earlier, draw=study.scored == "test")
        # What the new folder replaces is kept until the new one stands.
        with self.exclusive():
            with atomic(self.cell_path(cell)) as draft:
                Results(made.scores, made.run.settings).save(draft)
                torch.save(made.network.state_dict(), draft / storage.WEIGHTS)
                for name in (FIGURE, storage.EXTREMES, storage.IMPORTANCE):
                    if picture := made.pictures.get(name):
                        (draft / name).write_bytes(picture)
                    elif not made.pictures and earlier and (earlier.folder / name).exists():
                        shutil.copy(earlier.folder / name, draft)
                self._put_aside(cell)
            if self._aside_path(cell).exists():
                discard(self._aside_path(cell))
        return made.remark

    def write_report(self, order: Order | None = None) -> Findings | None:
        """Join the finished cells and write the report; return its findings, if there are cells."""
        if self._listed() is None:
            raise FileNotFoundError(f"{self.path} holds no study; `xts run` writes one")
        with self.exclusive():
            if not (results := self._collect(order or self._top().get("order", {}))):
                return None
            findings = Findings(results.scores, Record.of(results.scores, results.settings))
            title = self.path.resolve().name
            write_page(findings, self.path / REPORT, title, stored_pictures(self.path))
        return findings

    def join(self, order: Order) -> None:
        """Join the finished cells, so that `Results.load` reads the folder."""
        with self.exclusive():
            self._collect(order)

    def exclusive(self) -> AbstractContextManager[bool]:
        """Keep other runs from changing the folder."""
        return locked(self.path / ".xts.lock")

    def working_on(self, cell: Cell, wait: bool) -> AbstractContextManager[bool]:
        """Take a cell in hand; without `wait`, tell whether it was free."""
        return locked(self.path / f".xts-{cell.folder_name}.lock", wait)

    def statuses(self, study: Study, cells: Sequence[Cell]) -> dict[Cell, str]:
        """Say where each cell stands."""
        whole, damaged = self._read_cells()
        stale = _conflicts(study, [*(self._listed() or []), *(run for _, run in whole)])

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

    def _earlier(self, study: Study, cell: Cell) -> Earlier | None:
        """Return an earlier run whose training serves this cell too, if there is one."""
        for path in (self.cell_path(cell), self._aside_path(cell)):
            with suppress(DamageError):
                if study.trained_alike((stored := integrity.read_cell(path))[1]):
                    return Earlier(path, stored)
        with suppress(DamageError):  # of the tuning, only the weights serve
            scores, run = integrity.read_cell(path := self.tuning.cell_path(cell))
            if study.trained_alike(run):
                return Earlier(path, (scores[:0], Run(**run.model_dump(include=_EPOCHS))))
        return None

    def _collect(self, order: Order) -> Results | None:
        """Join the cells into the top table, manifest and figure; refuse if one is damaged."""
        parts, damaged = self._read_cells()
        if damaged:
            raise DamageError(f"{'; '.join(damaged.values())}. {integrity.REMEDY}")
        present = {Cell.of(run) for _, run in parts}
        # A cell whose folder is gone keeps its rows, as in a study that was passed on without them.
        if gone := [run for run in self._listed() or [] if Cell.of(run) not in present]:
            try:
                table = storage.read_scores(self.path)
                parts += [(integrity.rows_of(table, run), run) for run in gone]
            except (ValueError, KeyError, FileNotFoundError) as error:
                raise DamageError(
                    f"{self.path}: the folder of {Cell.of(gone[0])} is gone, and the joined table "
                    f"cannot stand in for it ({error}). {integrity.REMEDY}"
                ) from None
        if not parts:
            return None
        results = joined_cells(parts, order)
        results.save(self.path, overwrite=True)
        if (
            figure := self.cell_path(Cell.of(Run(**results.settings["cells"][0]))) / FIGURE
        ).exists():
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
                elif conflicts := _conflicts(
                    study, (Run(**run) for run in json.loads(note.read_bytes()))
                ):
                    cell, keys = next(iter(conflicts.items()))
                    raise FileExistsError(
                        f"{self.path}: another run is at work on {cell} with other settings "
                        f"({keys}). Choose another --out"
                    )

    def _prepare(self, study: Study, cells: Sequence[Cell], overwrite: bool) -> list[str]:
        listed, (whole, damaged) = self._listed(), self._read_cells()
        names = (storage.MANIFEST, *_SUMMARY_FILES) if listed is None else ()
        problems = [f"{name} is not a study's" for name in names if (self.path / name).exists()]
        stale = _conflicts(study, [*(listed or []), *(run for _, run in whole)])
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
            kept = [run for run in listed or [] if Cell.of(run) not in stale]
            for name in _SUMMARY_FILES[bool(kept) :]:  # the table may stand in for a kept cell
                (self.path / name).unlink(missing_ok=True)
            storage.write_manifest(self.path, {"cells": [run.settings for run in kept]})
        return done

    def _aside_path(self, cell: Cell) -> Path:
        return self._cells / f".{cell.folder_name}"

    def _put_aside(self, cell: Cell) -> None:
        """Take a cell out of the study's sum. Its weights and some scores may serve again."""
        if self.cell_path(cell).exists():
            if self._aside_path(cell).exists():
                discard(self._aside_path(cell))
            self.cell_path(cell).rename(self._aside_path(cell))

    def _supersede(self, cell: Cell, listed: list[Run]) -> str:
        """Keep a conflicting cell that was not asked for, but out of the study's sum."""
        names = (f"{cell.folder_name}-{number}" for number in itertools.count(1))
        place = next(p for name in names if not (p := self.path / SUPERSEDED / name).exists())
        place.parent.mkdir(exist_ok=True)
        if self.cell_path(cell).exists():
            self.cell_path(cell).rename(place)
        else:
            run = next(run for run in listed if Cell.of(run) == cell)
            Results(integrity.rows_of(storage.read_scores(self.path), run), run.settings).save(
                place
            )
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

    def _top(self) -> dict[str, Any]:
        """Return the top manifest's settings."""
        try:
            return dict(storage.read_manifest(self.path)["settings"])
        except storage.LaterFormatError:
            raise
        except (OSError, ValueError):  # cells show whose a damaged manifest was
            return {"cells": []} if integrity.cell_folders(self.path) else {}

    def _listed(self) -> list[Run] | None:
        """Return the top manifest's cells; None if the folder is no study's."""
        cells = self._top().get("cells")
        return None if cells is None else [Run(**cell) for cell in cells]
