"""A study's folder. `store` holds all that was ever made; `cells` and the top show what is current.

Several runs may share it. All that changes `cells` or the top happens under one short lock, and a
run holds a second lock on the cell that it works on.
"""

import dataclasses
import io
import json
import tarfile
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch

from xts_torch.core.columns import RUN_KEYS
from xts_torch.core.files import atomic, finish_writing, locked, sweep_drafts, write_folder
from xts_torch.results import storage
from xts_torch.results.grouping import in_order, stacked
from xts_torch.results.pictures import read_pictures
from xts_torch.results.record import Record, Run, differing
from xts_torch.results.results import Results
from xts_torch.study.cells import make_cell, with_added
from xts_torch.study.plan import ANY_CELL, Cell, Study
from xts_torch.study.store import Saved, Store, score_keys, training_key

Order = dict[str, list[str]]  # the labels of the `methods` and of the `metrics`

_TUNING = "tuning"
_STORE = "store"
_OUTDATED = "outdated.json"
_TOP = (storage.MANIFEST, storage.SCORES, storage.REPORT, storage.FIGURE)


def joined_cells(cells: Iterable[Saved], order: Order) -> Results:
    """Return cells as a study's results, with the methods and metrics in that order."""
    parts = sorted(cells, key=lambda part: (part.run.position, *vars(Cell.of(part.run)).values()))
    scores = stacked(in_order(part.scores, **order) if order else part.scores for part in parts)
    settings = {"cells": [part.run.settings for part in parts], "warning_records": []}
    return Results(scores, Record.of(scores, settings).settings("cells") | {"order": order})


class StudyFolder:
    """The scores on the test split; or, as its `tuning`, those on the validation split."""

    def __init__(self, path: Path, store: Store | None = None) -> None:
        self.path = path
        self.store = store or Store(path / _STORE)

    @property
    def tuning(self) -> "StudyFolder":
        return StudyFolder(self.path / _TUNING, self.store)

    @property
    def has_v1_defaults(self) -> bool:
        """Whether version 0.1 began this study."""
        for folder in (self, self.tuning):
            for path in (folder.path, *folder._cell_folders()[:1]):
                settings = _settings(path)
                if any(run.get("v1_defaults") for run in settings.get("cells", [settings])):
                    return True
        return False

    def cell_path(self, cell: Cell) -> Path:
        return self.path / storage.CELLS / storage.cell_name(**vars(cell))

    def saved(self, study: Study, cell: Cell) -> Saved | None:
        """Return what a cell's folder holds. Format 1 left out two facts, which are added."""
        saved = Saved.read(self.cell_path(cell))
        if saved is None or saved.run.keys is not None:
            return saved
        implied = study.record(cell).model_dump(include={"code", "split", "names"})
        return dataclasses.replace(saved, run=saved.run.model_copy(update=implied))

    def is_finished(self, study: Study, cell: Cell) -> bool:
        """Tell whether a cell shows the study's scores, and no others but those of `--add`."""
        wanted = study.record(cell)
        saved = self.saved(study, cell)
        # Under format 1, a later change of the user's code would never be seen.
        if saved is None or study.redone or (wanted.code and saved.run.keys is None):
            return False
        allowed = score_keys(with_added(wanted, saved))
        return score_keys(wanted).items() <= saved.keys.items() <= allowed.items()

    def status(self, study: Study, cell: Cell) -> str:
        """Say where a cell stands."""
        wanted = study.record(cell)
        saved = self.saved(study, cell)
        if self.is_finished(study, cell):
            return "finished"
        is_trained = saved and training_key(saved.run) == training_key(wanted)
        has_weights = is_trained or self.store.find(wanted, None)
        return "trained, with scores to add" if has_weights else "to do"

    def working_on(self, cell: Cell, wait: bool) -> AbstractContextManager[bool]:
        """Take a cell in hand; without `wait`, tell whether it was free."""
        return locked(self.path / f".xts-{self.cell_path(cell).name}.lock", wait)

    def complete(self, study: Study, cell: Cell, device: torch.device, progress: bool) -> str:
        """Do what a cell still lacks, and write its folder; return a remark on how."""
        earlier = self.saved(study, cell)
        earlier = earlier and self.store.adopt(earlier)
        made, trained, was_stored = make_cell(study, cell, self.store, earlier, device, progress)
        self.store.add_results(
            made.run, storage.files_of(made.scores, made.run.settings, made.pictures)
        )
        others = made.pictures | {storage.WEIGHTS: trained.path.read_bytes()}
        with self._exclusive():
            storage.write(
                self.cell_path(cell), storage.files_of(made.scores, made.run.settings, others)
            )
        return ", on the stored weights" if was_stored else ""

    def prepare(self, overwrite: bool) -> None:
        """Refuse a folder that holds someone else's results, and clear up after killed runs."""
        is_study = "cells" in _settings(self.path) or (self.path / storage.CELLS).is_dir()
        taken = [name for name in _TOP if (self.path / name).exists()]
        if taken and not (is_study or overwrite):
            cure = "Choose another --out, or pass --overwrite"
            raise FileExistsError(f"{self.path}: {taken[0]} is not a study's. {cure}")
        try:
            (self.path / storage.CELLS).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise OSError(
                f"cannot write to {self.path} ({error.strerror}); choose another --out"
            ) from None
        with self._exclusive():
            for folder in (self.path, *self._cell_folders()):
                finish_writing(folder)
                sweep_drafts(folder)
            self._restore_cells()

    def join(
        self, study: Study | None = None, report: bool = True
    ) -> tuple[Results | None, list[str]]:
        """Write the top files from the cells. Return the results, and why any cell is left out.

        A cell is left out if its settings contradict the `study`; without one, the latest run's.
        """
        if not (self.path / storage.CELLS).is_dir() and "cells" not in _settings(self.path):
            raise FileNotFoundError(f"{self.path} holds no study; `xts run` writes one")
        with self._exclusive():
            self._restore_cells()
            top = _settings(self.path)
            parts = []
            remarks = []
            left_out = self._outdated(study) if study else self._noted_as_outdated(top)
            for folder in self._cell_folders():
                if (saved := Saved.read(folder)) is None:
                    remarks.append(
                        f"{folder} is damaged, and is left out; `xts run` makes it again"
                    )
                    continue
                if left_out.get(folder.name) == _mark(saved):
                    remarks.append(f"{Cell.of(saved.run)} has other settings, and is left out")
                else:
                    parts.append(saved)
            if not parts:
                return None, remarks
            results = joined_cells(parts, study.order if study else top.get("order", {}))
            if left_out:
                results.settings["left_out"] = left_out
            others = {}
            drawn = read_pictures(self.path, results.settings)
            if report:
                shown = dataclasses.replace(results, _drawn=drawn)
                others[storage.REPORT] = shown.page(self.path.resolve().name)
                first = min(parts, key=lambda part: (part.run.position, part.run.seed)).pictures
                others |= {k: v for k, v in first.items() if k == storage.FIGURE}
            storage.write(self.path, storage.files_of(results.scores, results.settings, others))
        return dataclasses.replace(results, _drawn=drawn, _title=self.path.resolve().name), remarks

    def begin(self, study: Study) -> None:
        """Note the cells that have other settings, in case the run ends before it replaces them."""
        with self._exclusive():
            outdated = self._outdated(study)
            if outdated or (self.path / _OUTDATED).exists():
                with atomic(self.path / _OUTDATED) as draft:
                    draft.write_text(json.dumps(outdated), encoding="utf-8")

    def _outdated(self, study: Study) -> dict[str, str]:
        cells = {folder.name: Saved.read(folder) for folder in self._cell_folders()}
        return {k: _mark(one) for k, one in cells.items() if one and self._contradicts(study, one)}

    def _noted_as_outdated(self, top: dict[str, Any]) -> dict[str, str]:
        """If the latest run finished no cell, the report stays that of the run before it."""
        with suppress(FileNotFoundError):
            noted = json.loads((self.path / _OUTDATED).read_bytes())
            cells = {folder.name: Saved.read(folder) for folder in self._cell_folders()}
            if any(one and noted.get(name) != _mark(one) for name, one in cells.items()):
                return dict(noted)
        return dict(top.get("left_out", {}))

    def pack(self, archive: Path) -> None:
        """Write the cells' scores and weights as one small file, from which `unpack` starts."""
        cells = [*self._cell_folders(), *self.tuning._cell_folders()]
        kept = (storage.SCORES, storage.MANIFEST, storage.WEIGHTS)
        with atomic(archive) as draft, tarfile.open(draft, "w:xz", preset=9) as packed:
            for path in (cell / name for name in kept for cell in cells):
                member = tarfile.TarInfo(path.relative_to(self.path).as_posix())
                member.size = path.stat().st_size
                packed.addfile(member, io.BytesIO(path.read_bytes()))

    def unpack(self, archive: Path) -> None:
        """Start a new folder from a published one. A folder that holds anything is left alone."""
        with suppress(OSError):
            self.path.rmdir()  # if it is empty; Windows cannot rename a folder onto another
        if not self.path.exists():
            with tarfile.open(archive) as packed:
                files = {
                    member.name: content.read()
                    for member in packed
                    if (self.path / member.name).resolve().is_relative_to(self.path.resolve())
                    and (content := member.isfile() and packed.extractfile(member))
                }
            write_folder(self.path, files)

    def _contradicts(self, study: Study, saved: Saved) -> bool:
        cell = Cell.of(saved.run)
        if cell.dataset not in study.file.datasets or cell.model not in study.file.models:
            return bool(differing(saved.run, study.record(ANY_CELL)))
        saved = self.saved(study, cell) or saved
        wanted = study.record(cell)
        shown = {
            kind: getattr(saved.run, kind) | getattr(wanted, kind)
            for kind in ("methods", "metrics")
        }
        sources = {k: saved.run.sources.get(k, {}) | wanted.sources.get(k, {}) for k in shown}
        allowed = score_keys(wanted.model_copy(update=shown | {"sources": sources}))
        return not saved.keys.items() <= allowed.items()

    def _restore_cells(self) -> None:
        """Write a cell that is gone or damaged again, if the top table has its rows."""
        try:
            scores, settings = storage.read(self.path, exactly=True)
        except (OSError, ValueError):
            return
        for run in map(Run.model_validate, settings.get("cells", ())):
            if Saved.read(path := self.cell_path(cell := Cell.of(run))) is None:
                rows = scores[(scores[list(RUN_KEYS)] == [*vars(cell).values()]).all(axis=1)]
                storage.write(path, storage.files_of(rows, run.settings, {}))

    def _cell_folders(self) -> list[Path]:
        folders = (self.path / storage.CELLS).glob("[!.]*-seed*")
        return sorted(path for path in folders if path.is_dir() and any(path.glob("*")))

    def _exclusive(self) -> AbstractContextManager[bool]:
        return locked(self.path / ".xts.lock")


def _mark(saved: Saved) -> str:
    return storage.sha256(repr(sorted(saved.keys.items())).encode())


def _settings(folder: Path) -> dict[str, Any]:
    """Return the settings in a folder's manifest; none if it has no whole one."""
    try:
        return dict(storage.read_manifest(folder)["settings"])
    except storage.LaterFormatError:
        raise
    except (OSError, ValueError):
        return {}
