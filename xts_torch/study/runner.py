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
from xts_torch.results.results import Results
from xts_torch.study.cells import FinishedCell, make_cell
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
    content = config if isinstance(config, Mapping) else find_file(str(config))
    study = Study(content, v1_defaults=out is not None and StudyFolder(Path(out)).has_v1_defaults)
    cells, made = study.cells(), dict[Cell, FinishedCell]()
    if out is None:
        with _repeatable_device(device) as chosen:
            if (trials := study.tuning()) and len(_in_memory(trials, made, chosen)) < len(cells):
                study.choose_settings(_joined(trials, made))
            failures = _in_memory(study, made, chosen)
    else:
        failures, _ = run_in_folder(study, cells, StudyFolder(Path(out)), device, overwrite)
    if len(failures) >= len(cells):
        raise RuntimeError(failures[0])
    if out is None:
        results = _joined(study, made)
    else:
        StudyFolder(Path(out)).write_report(study.order)
        results = Results.load(out)
    for failure in failures:
        warn("failed_cell", failure)
        results.settings["warnings"].append(failure)
    return results


def _in_memory(study: Study, made: dict[Cell, FinishedCell], device: torch.device) -> list[str]:
    """Make each cell, on the network that `made` has for it, if any. Return what went wrong."""

    def keep(cell: Cell) -> str:
        trained = made.pop(cell, None)
        made[cell] = make_cell(study, cell, device, sys.stderr.isatty(), trained=trained)
        return made[cell].remark

    return [why for cell in study.cells() if (why := _attempt(cell, keep, Processes()))]


def _joined(study: Study, made: dict[Cell, FinishedCell]) -> Results:
    return joined_cells([(cell.scores, cell.run) for cell in made.values()], study.order)


def choose_from(study: Study, folder: StudyFolder) -> None:
    """Give a study the settings that are best in its folder's tuning so far."""
    if (trials := study.tuning()) and (done := folder.tuning.finished(trials, trials.cells())):
        study.choose_settings(joined_cells(done, trials.order))


def run_in_folder(
    study: Study,
    cells: Sequence[Cell],
    folder: StudyFolder,
    device: str | torch.device,
    overwrite: bool,
) -> tuple[list[str], Processes]:
    """Run the unfinished `cells`. Return what went wrong, and this process's place among all."""
    failures = list[str]()
    with _repeatable_device(device) as chosen, _torchrun_ranks() as processes:
        if trials := study.tuning():
            _say("Tuning on the validation split")
            # A model's choice rests on all data sets, also on those that were not asked for.
            whole = trials.cells(models=[cell.model for cell in cells])
            failures = _complete(trials, whole, folder.tuning, chosen, processes, overwrite)
            if processes.rank == 0:
                folder.tuning.join(trials.order)
            choose_from(study, folder)
            _say("Scoring the test split")
        failures += _complete(study, cells, folder, chosen, processes, overwrite)
    return list(dict.fromkeys(failures)), processes


def _complete(
    study: Study,
    cells: Sequence[Cell],
    folder: StudyFolder,
    chosen: torch.device,
    processes: Processes,
    overwrite: bool,
) -> list[str]:
    with ExitStack() as stack:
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
