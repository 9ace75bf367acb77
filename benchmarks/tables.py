"""Reading a long table: its time, and the memory of windows that overlap."""

import tracemalloc
from functools import partial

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
    few, many = race(partial(read, small), partial(read, large), rounds=3)
    yield (
        "`from_frame`, 5 million shuffled rows",
        f"{many:.1f} s",
        "a tenth of the rows",
        f"{many / few:.1f}x",
    )
    tracemalloc.start()
    data = read(large)
    held, peak = np.array(tracemalloc.get_traced_memory()) / large[CHANNELS].to_numpy().nbytes
    tracemalloc.stop()
    work = f"memory of its {len(data):,} windows of 500 steps; while reading"
    yield work, "", "the values in float32", f"{held:.2f}x; {peak:.2f}x"
