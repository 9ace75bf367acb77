"""Weights and scores, named by the hash of all that they depend on. Nothing here is ever changed.

store/TRAINING/WEIGHTS/weights.pt    a network that was trained with those settings
store/TRAINING/WEIGHTS/SCORES/       a cell's results on that network
"""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from xts_torch.core.files import atomic, current, write_folder
from xts_torch.results import storage
from xts_torch.results.record import Run

Pair = tuple[str, str]  # the labels of a method and of a metric

_EPOCHS = "epochs.json"


def _hash(*settings: Any) -> str:
    return storage.sha256(json.dumps(settings, sort_keys=True).encode())[:16]


def training_key(run: Run) -> str:
    """Hash what a cell's weights depend on."""
    extra = run.model_extra or {}
    sizes = [extra.get("splits", {}).get(name) for name in ("train", "val")]
    return _hash(
        *map(extra.get, ("definition", "architecture", "training")), sizes, run.code or "", run.seed
    )


def score_keys(run: Run) -> dict[Pair, str]:
    """Hash what each method's scores under each metric depend on."""
    extra = run.model_extra or {}
    samples = [*map(extra.get, ("splits", "split", "names")), run.n_samples, run.select]
    shared = _hash(training_key(run), samples, run.target, run.outputs, run.domain)
    methods, metrics = (
        {k: _hash(v, run.sources.get(kind, {}).get(k)) for k, v in getattr(run, kind).items()}
        for kind in ("methods", "metrics")
    )
    return {(a, b): _hash(shared, methods[a], metrics[b]) for a in methods for b in metrics}


@dataclass(frozen=True)
class Saved:
    """One cell's results, and the folder that holds them."""

    folder: Path
    scores: pd.DataFrame
    run: Run

    @classmethod
    def read(cls, folder: Path) -> "Saved | None":
        """Return a folder's results, unless they are missing, damaged or edited."""
        try:
            scores, settings = storage.read(folder, exactly=True)
        except storage.LaterFormatError:
            raise
        except (OSError, ValueError):
            return None
        return cls(folder, scores, Run.model_validate(settings))

    @property
    def keys(self) -> dict[Pair, str]:
        """The hash of each pair that it has scored."""
        if self.run.keys is None:  # format 1 has the settings from which they follow
            return score_keys(self.run)
        return {(a, b): key for a, own in self.run.keys.items() for b, key in own.items()}

    @property
    def pictures(self) -> dict[str, bytes]:
        paths = {name: current(self.folder, name) for name in storage.CELL_PICTURES}
        return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


@dataclass(frozen=True)
class Trained:
    """Stored weights, with the `epochs` and the `best_epoch` of their training."""

    folder: Path
    epochs: dict[str, int]

    @property
    def path(self) -> Path:
        return self.folder / storage.WEIGHTS

    def saved(self) -> Iterator[Saved]:
        """Yield the results on these weights, the newest first."""
        folders = sorted(self.folder.glob("[!.]*/"), key=lambda path: -path.stat().st_mtime_ns)
        yield from filter(None, map(Saved.read, filter(Path.is_dir, folders)))


class Store:
    """The folder `store` of a study."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, run: Run, preferred: str | None) -> Trained | None:
        """Return whole weights for those settings; if there are several, the `preferred` ones."""
        paths = self.path.glob(f"{training_key(run)}/[!.]*/{storage.WEIGHTS}")
        for path in sorted(paths, key=lambda path: (path.parent.name != preferred, path)):
            if weights_name(path.read_bytes()) == path.parent.name:
                with suppress(OSError, ValueError):
                    return Trained(path.parent, json.loads(path.with_name(_EPOCHS).read_bytes()))
        return None

    def add_weights(self, run: Run, weights: bytes, epochs: dict[str, int]) -> Trained:
        files = {storage.WEIGHTS: weights, _EPOCHS: json.dumps(epochs).encode()}
        folder = self.path / training_key(run) / weights_name(weights)
        if folder.exists():  # it may have lost them
            for name, content in files.items():
                with atomic(folder / name) as draft:
                    draft.write_bytes(content)
        _add(folder, files)
        return Trained(folder, epochs)

    def add_results(self, run: Run, files: dict[str, bytes]) -> None:
        name = storage.sha256(files[storage.MANIFEST])[:16]
        _add(self.path / training_key(run) / (run.weights or "unknown") / name, files)

    def adopt(self, saved: Saved) -> Saved:
        """Take in a cell that the store may lack: one of format 1, or one that was passed on."""
        run = saved.run
        path = current(saved.folder, storage.WEIGHTS)
        weights = path.read_bytes() if zipfile.is_zipfile(path) else b""
        if weights and run.weights in (None, name := weights_name(weights)):
            run = run.model_copy(update={"weights": name})
            if (found := self.find(run, name)) is None or found.folder.name != name:
                self.add_weights(run, weights, run.model_dump(include={"epochs", "best_epoch"}))
        run = run.model_copy(update={"keys": nested(saved.keys)})
        self.add_results(run, storage.files_of(saved.scores, run.settings, saved.pictures))
        return Saved(saved.folder, saved.scores, run)


def weights_name(content: bytes) -> str:
    return storage.sha256(content)[:16]


def nested(keys: dict[Pair, str]) -> dict[str, dict[str, str]]:
    """Return keys by method and then by metric, as a record holds them."""
    found: dict[str, dict[str, str]] = {}
    for (method, metric), key in keys.items():
        found.setdefault(method, {})[metric] = key
    return found


def _add(folder: Path, files: dict[str, bytes]) -> None:
    try:
        if not folder.exists():
            write_folder(folder, files)
    except OSError:
        if not folder.exists():  # otherwise another run has just written the same
            raise
