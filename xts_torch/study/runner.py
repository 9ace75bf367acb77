"""Work through a study's cells."""

import dataclasses
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from xts_torch.core.errors import warn
from xts_torch.core.tensors import usable_device
from xts_torch.predict.processes import Processes
from xts_torch.results.results import Results
from xts_torch.study.datasets import find_file
from xts_torch.study.folder import StudyFolder, joined_cells
from xts_torch.study.plan import Cell, Study


def run_study(
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Results:
    """Train, explain and score each combination of data set, model and seed, as `xts run` does.

    A combination that fails is left out, with a `ValidityWarning`. If all fail, that is an error.

    Args:
        config: The path of a study file, the name of a shipped one such as `"quickstart"`, or the
            content of such a file as a dict. Paths in a dict count from the working directory.
        out: A folder for the scores, the weights and the report. A study that was begun there is
            resumed. Without it, nothing is kept.
        device: Where to train and explain. `"auto"` is CUDA if there is one, and otherwise the CPU.
        overwrite: Write to `out` even if it holds other results, which are not a study's.

    Returns:
        The results, with the columns `dataset`, `model` and `seed`. With `out`, they cover
        every cell of the folder that does not contradict the study.

    Examples:
        >>> study = {"datasets": "cbf", "models": "fcn", "methods": "saliency", "metrics": "rma"}
        >>> small = {"splits": {"train": 9, "val": 3, "test": 6}, "training": {"max_epochs": 1}}
        >>> len(run_study(study | small).scores)
        6
    """
    content = config if isinstance(config, Mapping) else find_file(str(config))
    with tempfile.TemporaryDirectory() as scratch:
        folder = StudyFolder(Path(scratch if out is None else out))
        study = Study.read(content, v1_defaults=folder.has_v1_defaults, draws=out is not None)
        cells = study.cells()
        study, failures, _ = run_in_folder(study, cells, folder, device, overwrite)
        if len(failures) >= len(cells):
            raise RuntimeError(failures[0])
        results, remarks = folder.join(study, report=out is not None)
    assert results is not None
    for problem in (*failures, *remarks):
        warn("failed_cell", problem)
        results.settings["warnings"].append(problem)
    return results


def tuned(study: Study, folder: StudyFolder) -> Study:
    """Return the study with the settings that are best in its folder's tuning so far."""
    if trials := dataclasses.replace(study, rescore=()).tuning():  # by now, that is done
        done = [cell for cell in trials.cells() if folder.tuning.is_finished(trials, cell)]
        if parts := [part for cell in done if (part := folder.tuning.saved(trials, cell))]:
            return study.with_best_of(joined_cells(parts, trials.order))
    return study


def run_in_folder(
    study: Study,
    cells: Sequence[Cell],
    folder: StudyFolder,
    device: str | torch.device,
    overwrite: bool,
) -> tuple[Study, list[str], Processes]:
    """Run the unfinished `cells`.

    Returns:
        The study as it was tuned, what went wrong, and this process's place among all.
    """
    failures: list[str] = []
    with _repeatable_device(device) as chosen, _torchrun_ranks() as processes:
        folder.prepare(overwrite)
        if trials := study.tuning():
            _say("Tuning on the validation split")
            folder.tuning.prepare(overwrite)
            # A model's choice rests on all data sets, also on those that were not asked for.
            whole = trials.cells(models=[cell.model for cell in cells])
            failures = _complete(trials, whole, folder.tuning, chosen, processes)
            if processes.rank == 0:
                folder.tuning.join(trials, report=False)
            study = tuned(study, folder)
            _say("Scoring the test split")
        failures += _complete(study, cells, folder, chosen, processes)
    return study, list(dict.fromkeys(failures)), processes


def _complete(
    study: Study,
    cells: Sequence[Cell],
    folder: StudyFolder,
    chosen: torch.device,
    processes: Processes,
) -> list[str]:
    progress = processes.count == 1 and sys.stderr.isatty()
    complete = partial(folder.complete, study, device=chosen, progress=progress)

    def work(own: list[Cell]) -> list[str]:
        failures = []
        elsewhere: list[Cell] = []
        # Cells that another run has in hand come last, in case that run dies.
        for cell, wait in chain(zip(own, repeat(False)), zip(elsewhere, repeat(True))):
            with folder.working_on(cell, wait) as ours:
                if not ours:
                    _say(f"{cell}: another run is working on it")
                    elsewhere.append(cell)
                elif not folder.is_finished(study, cell):
                    failures.append(_attempt(cell, complete, processes))
        return failures

    if processes.rank == 0:
        folder.begin(study)
    pending = processes.gather(lambda: [k for k in cells if not folder.is_finished(study, k)])[0]
    if processes.rank == 0 and len(pending) < len(cells):
        _say(f"{len(cells) - len(pending)} of {len(cells)} cells are finished already")
    outcomes = processes.gather(lambda: work(pending[processes.rank :: processes.count]))
    return [failure for shard in outcomes for failure in shard if failure]


def _attempt(cell: Cell, make: Callable[[Cell], str], processes: Processes) -> str:
    """Run a cell; return what went wrong, if anything."""
    name = f"{cell} (rank {processes.rank})" if processes.count > 1 else str(cell)
    _say(f"{name}: started")
    begun = time.monotonic()
    try:
        how = make(cell)
    except Exception as error:
        failure = f"{cell} failed: {type(error).__name__}: {error}"
        origin = traceback.extract_tb(error.__traceback__)[-1]
        _say(f"{failure} ({origin.filename}, line {origin.lineno})")
        return failure
    _say(f"{name}: finished in {time.monotonic() - begun:.0f} s{how}")
    return ""


@contextmanager
def _repeatable_device(name: str | torch.device) -> Iterator[torch.device]:
    """Resolve `auto`, give each rank of torchrun its own GPU, and make its kernels repeatable."""
    device = usable_device(
        name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    )
    if device.type == "cuda" and device.index is None:
        rank = int(os.environ.get("LOCAL_RANK", "0"))
        device = torch.device("cuda", rank % torch.cuda.device_count())
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield device
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def _torchrun_ranks() -> Iterator[Processes]:
    if not dist.is_torchelastic_launched() or dist.is_initialized():
        yield Processes.current()
        return
    dist.init_process_group("gloo", timeout=timedelta(days=30))  # ranks wait for the slowest
    try:
        yield Processes.current()
    finally:
        dist.destroy_process_group()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
