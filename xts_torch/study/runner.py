"""Work through a study's cells."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from xts_torch.evaluation.processes import Processes
from xts_torch.results.integrity import Stored
from xts_torch.results.results import Results
from xts_torch.study.cells import make_cell
from xts_torch.study.datasets import find_file
from xts_torch.study.folder import StudyFolder, joined_cells
from xts_torch.study.plan import Cell, Study
from xts_torch.support.devices import usable_device
from xts_torch.support.validity import warn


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
            resumed. Without it, nothing is written.
        device: Where to train and explain. `"auto"` is CUDA if there is one, and otherwise the CPU.
        overwrite: Replace results in `out` that were made with other settings.

    Returns:
        The results, with the columns `dataset`, `model` and `seed`. With `out`, they cover
        everything that the folder holds.

    Examples:
        >>> study = {"datasets": "cbf", "models": "fcn", "methods": "saliency", "metrics": "rma"}
        >>> small = {"splits": {"train": 9, "val": 3, "test": 6}, "training": {"max_epochs": 1}}
        >>> len(run_study(study | small).scores)
        6
    """
    study = Study(config if isinstance(config, Mapping) else find_file(str(config)))
    cells, made = study.cells(), list[Stored]()
    if out is None:

        def keep(cell: Cell) -> str:
            finished = make_cell(study, cell, chosen, sys.stderr.isatty())
            made.append((finished.scores, finished.run))
            return finished.remark

        with _repeatable_device(device) as chosen:
            failures = [why for cell in cells if (why := _attempt(cell, keep, Processes()))]
    else:
        failures, _ = run_in_folder(study, cells, StudyFolder(Path(out)), device, overwrite)
    if len(failures) == len(cells):
        raise RuntimeError(failures[0])
    if out is None:
        results = joined_cells(made, study.order)
    else:
        StudyFolder(Path(out)).write_report(study.order)
        results = Results.load(out)
    for failure in failures:
        warn("failed_cell", failure)
        results.settings["warnings"].append(failure)
    return results


def run_in_folder(
    study: Study,
    cells: Sequence[Cell],
    folder: StudyFolder,
    device: str | torch.device,
    overwrite: bool,
) -> tuple[list[str], Processes]:
    """Run the unfinished `cells`. Return what went wrong, and this process's place among all."""
    with _repeatable_device(device) as chosen, _torchrun_ranks() as processes, ExitStack() as stack:
        progress = processes.count == 1 and sys.stderr.isatty()
        complete = partial(folder.complete, study, device=chosen, progress=progress)

        def plan() -> list[Cell]:
            if processes.rank == 0:
                for note in stack.enter_context(folder.claimed(study, cells, overwrite)):
                    _say(note)
            return [cell for cell in cells if not folder.is_finished(study, cell)]

        def work(own: list[Cell]) -> list[str]:
            failures, elsewhere = [], list[Cell]()
            # Cells that another run has in hand come last, in case that run dies.
            for cell, wait in chain(zip(own, repeat(False)), zip(elsewhere, repeat(True))):
                with folder.working_on(cell, wait) as ours:
                    if not ours:
                        _say(f"{cell}: another run is working on it")
                        elsewhere.append(cell)
                    elif not folder.is_finished(study, cell):
                        failures.append(_attempt(cell, complete, processes))
            return failures

        pending = processes.gather(plan)[0]
        if processes.rank == 0 and len(pending) < len(cells):
            _say(f"{len(cells) - len(pending)} of {len(cells)} cells are finished already")
        outcomes = processes.gather(lambda: work(pending[processes.rank :: processes.count]))

    return [failure for shard in outcomes for failure in shard if failure], processes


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
    before, cudnn.deterministic, cudnn.benchmark = (
        (cudnn.deterministic, cudnn.benchmark),
        True,
        False,
    )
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
