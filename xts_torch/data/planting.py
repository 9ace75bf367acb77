"""A pair of tasks with a known truth, on the user's own series."""

import statistics
from functools import partial
from typing import Any

from torch.utils.data import Subset

from xts_torch.core.schema import Positive, parse
from xts_torch.data.reading import read, require_dataset, rows_apart
from xts_torch.data.recorded.dataset import RecordedTSDataset
from xts_torch.data.synthetic.builder import TimeSeriesBuilder
from xts_torch.data.synthetic.components.recordings import recordings
from xts_torch.data.synthetic.components.shapes import gaussian_pulse, seasonal
from xts_torch.data.synthetic.distributions import Choice

_MOST_SERIES = 1024
_SHORTEST_WINDOW = 6


def plant(
    data: Any, strength: float = 1.0, *, data_format: str | None = None
) -> dict[str, TimeSeriesBuilder]:
    """Plant a feature and a decoy in your own series, so that the truth is known.

    Each sample is one of your series plus a pulse and a sine. They lie in two disjoint windows of
    one random channel, each of a fifth of the steps and at least 6. The pulse points up or down,
    and the sine has a period of 3 or 6 steps. In one task the pulse gives the class and the sine is
    a decoy; in the other their roles are swapped. Your labels are not used.

    Args:
        data: Any dataset that `compare` takes. Of a large one, 1024 series are used. If their
            lengths differ, the samples have the median length, and shorter series are left out.
        strength: A factor for the heights. At 1, the pulse is 2.5 and the sine 1.5 standard
            deviations of its channel.
        data_format: `channels_last` for samples `(T, C)`. Our datasets bring their own.

    Returns:
        The builders `pulse_not_sine` and `sine_not_pulse`. Their series are in your data's units.

    Examples:
        >>> import torch
        >>> own = RecordedTSDataset(torch.randn(10, 3, 50), [0, 1] * 5)
        >>> plant(own)["pulse_not_sine"].build()[0].mask.sum().item()
        10
    """
    strength = parse(Positive, strength, "strength")
    require_dataset(data)
    data = data if (rows := rows_apart(data)) is None else Subset(data, rows)
    n = min(len(data), _MOST_SERIES)
    batch = read(data, [k * len(data) // n for k in range(n)], data_format, wanted=())
    lengths = batch.lengths.tolist()
    n_steps = statistics.median_low(lengths)
    if n_steps < 2 * _SHORTEST_WINDOW:
        raise ValueError(
            f"data: planting needs {2 * _SHORTEST_WINDOW} steps or more, got {n_steps}"
        )
    series = [x[:, :k] for x, k in zip(batch.x.cpu(), lengths, strict=True) if k >= n_steps]
    signal = recordings(RecordedTSDataset(series, None), standardize=False)
    deviations = signal.params["source"].deviations
    place: dict[str, Any] = {
        "random_location": True,
        "length": max(_SHORTEST_WINDOW, n_steps // 5),
        "n_channels": 1,
        "scale": (strength * deviations).tolist(),
    }
    parts: dict[str, Any] = {
        "pulse": (gaussian_pulse, (-2.5, 2.5)),
        "sine": (partial(seasonal, amplitude=1.5), (3, 6)),
    }
    tasks = {}
    for telling, idle in (("pulse", "sine"), ("sine", "pulse")):
        task = TimeSeriesBuilder(
            n_steps,
            n_dimensions=len(deviations),
            normalization="none",
            data_format=batch.layout.data_format,
        )
        (feature, values), (decoy, choices) = parts[telling], parts[idle]
        for label, value in enumerate(values):
            task.for_class(label, windows="disjoint", channels="same").add_signal(signal)
            task.add_feature(feature(value), **place).add_decoy(decoy(Choice(choices)), **place)
        tasks[f"{telling}_not_{idle}"] = task
    return tasks
