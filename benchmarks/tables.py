"""Reading a long table: its time, and the memory of windows that overlap."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import xts_torch as xt
from benchmarks.timing import race

CHANNELS = list("abcdef")


def table(n_rows):
    """A hundred recordings with dates and text labels, in shuffled rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((n_rows, 6), dtype=np.float32), columns=CHANNELS)
    frame["id"], step = np.divmod(np.arange(n_rows), n_rows // 100)
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(20 * step, unit="ms")
    frame["label"] = pd.Series(["walk", "run"]).take(step // 2000 % 2).array
    return frame.sample(frac=1, random_state=0)


def rows(device):
    layout = {"id": "id", "time": "time", "label": "label", "channels": CHANNELS}
    read = partial(xt.RecordedTSDataset.from_frame, window=500, stride=1, **layout)
    small, large = table(500_000), table(5_000_000)
    in_order = small.sort_index(), large.sort_index()
    for how, frames in (("shuffled", (small, large)), ("in order", in_order)):
        few, many = race(*(partial(read, frame) for frame in frames), rounds=3)
        work = f"`from_frame`, 5 million rows, {how}"
        yield work, f"{many:.1f} s", "a tenth of the rows", f"{many / few:.1f}x"
    tracemalloc.start()
    data = read(large)
    held, peak = np.array(tracemalloc.get_traced_memory()) / large[CHANNELS].to_numpy().nbytes
    tracemalloc.stop()
    work = f"memory of its {len(data):,} windows of 500 steps; while reading"
    yield work, "", "the values in float32", f"{held:.2f}x; {peak:.2f}x"
    yield from from_text()


def from_text():
    """Time against ten times the rows, and ten times the distinct labels."""
    layout = {"id": "id", "time": "time", "label": "label", "channels": CHANNELS}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{n}.csv") for n in (100_000, 1_000_000)]
        for path in paths:
            table(int(path.stem)).to_csv(path, index=False)
        read = partial(xt.RecordedTSDataset.from_file, window=500, **layout)
        few, many = race(*(partial(read, path) for path in paths), rounds=2)
    yield (
        "`from_file`, a million shuffled rows",
        f"{many:.1f} s",
        "a tenth of the rows",
        f"{many / few:.1f}x",
    )
    sets = [(np.zeros((n, 4)), [f"label {k}" for k in range(n)]) for n in (5_000, 50_000)]
    few, many = race(*(partial(xt.RecordedTSDataset, *arguments) for arguments in sets))
    yield "50,000 distinct labels", f"{many:.2f} s", "a tenth of them", f"{many / few:.1f}x"
