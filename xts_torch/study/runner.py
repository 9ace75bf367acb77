"""Work through a study's cells."""

import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import chain, repeat

import torch
import torch.distributed as dist

from xts_torch.evaluation.processes import Processes
from xts_torch.results.report.terminal import terminal_summary
from xts_torch.results.storage import FIGURE
from xts_torch.study.cells import run_cell
from xts_torch.study.folder import StudyFolder
from xts_torch.study.plan import Cell, Study
from xts_torch.support.devices import usable_device


def run_study(
    study: Study, cells: Sequence[Cell], folder: StudyFolder, device_name: str, overwrite: bool
) -> list[str]:
    """Run the unfinished `cells`, write the report and print the scores; return the failures."""
    device = _own_device(device_name)
    # cuDNN would otherwise pick kernels whose sums vary from run to run.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

    with _torchrun_ranks() as processes, ExitStack() as stack:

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
                        failures.append(_attempt(study, cell, folder, device, processes))
            return failures

        pending = processes.gather(plan)[0]
        if processes.rank == 0 and len(pending) < len(cells):
            _say(f"{len(cells) - len(pending)} of {len(cells)} cells are finished already")
        outcomes = processes.gather(lambda: work(pending[processes.rank :: processes.count]))

    if processes.rank > 0:  # a failing rank would make torchrun stop the first before it reports
        return []
    if results := folder.write_report():
        print(f"Wrote scores.csv, {FIGURE} and report.html to {folder.path}\n")
        print(terminal_summary(results))
    return [failure for shard in outcomes for failure in shard if failure]


def _attempt(
    study: Study, cell: Cell, folder: StudyFolder, device: torch.device, processes: Processes
) -> str:
    """Run a cell; return what went wrong, if anything."""
    name = f"{cell} (rank {processes.rank})" if processes.count > 1 else str(cell)
    _say(f"{name}: started")
    begun = time.monotonic()
    try:
        how = run_cell(
            study, cell, folder, device, progress=processes.count == 1 and sys.stderr.isatty()
        )
    except Exception as error:
        failure = f"{cell} failed: {type(error).__name__}: {error}"
        origin = traceback.extract_tb(error.__traceback__)[-1]
        _say(f"{failure} ({origin.filename}, line {origin.lineno})")
        return failure
    _say(f"{name}: finished in {time.monotonic() - begun:.0f} s{how}")
    return ""


def _own_device(name: str) -> torch.device:
    """Resolve `auto`, and give each rank of torchrun its own GPU."""
    device = usable_device(
        name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    )
    if device.type == "cuda" and device.index is None:
        rank = int(os.environ.get("LOCAL_RANK", "0"))
        device = torch.device("cuda", rank % torch.cuda.device_count())
    return device


@contextmanager
def _torchrun_ranks() -> Iterator[Processes]:
    if not dist.is_torchelastic_launched():
        yield Processes()
        return
    dist.init_process_group("gloo", timeout=timedelta(days=30))  # ranks wait for the slowest
    try:
        yield Processes.current()
    finally:
        dist.destroy_process_group()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
