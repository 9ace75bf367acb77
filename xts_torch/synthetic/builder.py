"""The public builder, and the ways to get one: from a preset, a file or a user's own series."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Subset

from xts_torch.core.errors import choose
from xts_torch.core.schema import Positive, known_keys, parse
from xts_torch.core.tensors import resolve_indices
from xts_torch.data.reading import read, require_dataset, rows_apart
from xts_torch.synthetic.components import gaussian_pulse, seasonal
from xts_torch.synthetic.config import read_definitions
from xts_torch.synthetic.dataset import SyntheticTSDataset
from xts_torch.synthetic.definition_builder import DefinitionBuilder
from xts_torch.synthetic.distributions import Choice
from xts_torch.synthetic.presets import cbf, preset
from xts_torch.synthetic.user_components import recordings

if TYPE_CHECKING:
    import pandas as pd

_MOST_SERIES = 1024
_SHORTEST_WINDOW = 6


def stages(source: SyntheticTSDataset, rows: Sequence[int]) -> dict[str, torch.Tensor]:
    """Return `background`, `features`, `aggregated` and `mask`, and any `decoys` and `decoy_mask`.

    Each is `(N, C, T)` on the CPU.
    """
    decoys = ["decoys", "decoy_mask"] if source.definition.has_decoys else []
    columns = source.columns(["background", "features", "x", "mask", *decoys], rows)
    return {"aggregated" if k == "x" else k: v.cpu().double() for k, v in columns.items()}


def long_frame(
    source: SyntheticTSDataset,
    samples: Sequence[int] | None,
    classes: Sequence[int] | None,
    components: Sequence[str] | None,
    dimensions: Sequence[int] | None,
    format_classes: bool,
) -> "pd.DataFrame":
    """See `TimeSeriesBuilder.to_df`."""
    import pandas as pd

    task = source.definition
    rows = resolve_indices(slice(None) if samples is None else list(samples), len(source))
    ids = np.array([spec.id for spec in task.classes])[source.draw(rows, ())[0].kinds]
    if classes is not None:
        rows = rows[np.isin(ids, classes)]
        ids = ids[np.isin(ids, classes)]
    dims = resolve_indices(
        slice(None) if dimensions is None else list(dimensions), task.n_dimensions
    )

    values = stages(source, rows.tolist())
    for name, mask in (("features", "mask"), ("decoys", "decoy_mask")):
        if name in values:
            values[name] = values[name].where(values.pop(mask) > 0, torch.nan)
    names = [choose("component", name, values) for name in components or sorted(values)]
    axes: list[Any] = [names, rows, dims, range(task.n_timesteps)]
    index = pd.MultiIndex.from_product(axes, names=["component", "sample", "dim", "time"])
    frame: pd.DataFrame = index.to_frame(index=False)
    frame["value"] = torch.stack([values[name][:, dims] for name in names]).flatten().numpy()
    labels = [f"Class {label}" for label in ids] if format_classes else ids
    frame["class"] = frame["sample"].map(dict(zip(rows, labels, strict=True)))
    return frame[["time", "value", "class", "sample", "component", "dim"]]


class TimeSeriesBuilder(DefinitionBuilder):
    """Describes series as background signals plus windowed features, class by class.

    Args:
        n_dimensions: C, the number of channels.
        normalization: Per series and channel: `zscore`, `minmax`, `none`, or `background`, a
            z-score by the background's own statistics, which keeps the class inside the mask.
        random_state: The seed of datasets that are given none.
        normalization_kwargs: `epsilon` (smaller scales count as 1) and `feature_range`.
        data_format: `channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`.
        target: Makes a regression task: `y` is this drawn parameter of the one class's one feature.
        n_timesteps: T, the length of a series.
        n_samples: The size of datasets that are given none.
        shuffle: If False, the samples stand class by class, in the order of definition.
        deterministic_class_counts: If False, the number of samples in each class is a multinomial
            draw.

    Examples:
        >>> from xts_torch import gaussian_noise, peak
        >>> task = (
        ...     TimeSeriesBuilder(n_timesteps=50, n_samples=10, random_state=0)
        ...     .for_class(0).add_signal(gaussian_noise())
        ...     .for_class(1).add_signal(gaussian_noise())
        ...     .add_feature(peak(amplitude=4), random_location=True, length_pct=0.1)
        ... )
        >>> task.build()["X"].shape
        torch.Size([10, 1, 50])
    """

    def clone(self, **changes: Any) -> "TimeSeriesBuilder":
        """Copy the builder, with its classes.

        Args:
            **changes: Other values for arguments of the constructor, such as `n_timesteps`,
                `n_samples` and `random_state`. None keeps a value.
        """
        settings = self._settings()
        given = known_keys("argument", changes, settings)
        other = TimeSeriesBuilder(**settings | {k: v for k, v in given.items() if v is not None})
        other._process = self._process
        return other._set_classes(self._classes) if self._classes else other

    def build(
        self,
        return_components: bool = True,
        deterministic_class_counts: bool | None = None,
        shuffle: bool | None = None,
        *,
        split: str = "train",
    ) -> SyntheticTSDataset:
        """Make a dataset of this definition.

        Args:
            return_components: Has no effect: `dataset.components` makes them on request.
            deterministic_class_counts: If False, the counts are a multinomial draw.
            shuffle: If False, samples stand class by class, in the order of definition.
            split: Any name. Sets that differ in split share no series.
        """
        order = {"deterministic_class_counts": deterministic_class_counts, "shuffle": shuffle}
        changes = {key: bool(value) for key, value in order.items() if value is not None}
        dataset = SyntheticTSDataset(self._define().changed(**changes), split=split)
        identity = (dataset.seed, split, dataset._labelling)
        if identity in self._built:
            warnings.warn(
                "build() gives the same samples as before. For other ones pass split=, "
                "as in build(split='test')",
                stacklevel=2,
            )
        self._built.add(identity)
        return dataset

    def to_df(
        self,
        dataset: SyntheticTSDataset,
        samples: Sequence[int] | None = None,
        classes: Sequence[int] | None = None,
        components: Sequence[str] | None = None,
        dimensions: Sequence[int] | None = None,
        format_classes: bool = False,
    ) -> "pd.DataFrame":
        """Lay out samples as a long table.

        Args:
            samples: The numbers of the samples; by default all.
            classes: Keep only the samples with these class ids.
            components: Any of `aggregated` (which is x), `background`, `features` and `decoys`. The
                last two are NaN outside their masks. By default all.
            dimensions: The channels; by default all.
            format_classes: Write a class as "Class 0" and not as its id.

        Returns:
            One row for each component, sample, channel and step, with the columns `time, value,
            class, sample, component` and `dim`.
        """
        return long_frame(dataset, samples, classes, components, dimensions, format_classes)


def load_builders_from_config(
    config_path: str | Path | None = None,
    config_dict: Mapping[str, Any] | None = None,
    config_str: str | None = None,
    path_key: str | None = None,
    dataset_names: Sequence[str] | None = None,
) -> dict[str, TimeSeriesBuilder]:
    """Read data sets from a YAML file, a dict or a YAML text. Give one of the three.

    Blocks without `classes` are passed over, so that they can hold anchors.

    Args:
        path_key: Where the data sets stand, as keys joined by `/`.
        dataset_names: Load only these.

    Returns:
        A builder for each data set, by name. A definition at the top with no name is called
        `dataset`.
    """
    definitions = read_definitions(config_path, config_dict, config_str, path_key, dataset_names)
    return {
        name: TimeSeriesBuilder._from_definition(definition)
        for name, definition in definitions.items()
    }


def load_preset(name: str) -> TimeSeriesBuilder:
    """Load a ready-made task.

    Args:
        name: Its name; `xts list presets` shows them all.

    Examples:
        >>> load_preset("amplitude_sine").clone(normalization="background").n_timesteps
        150
    """
    return TimeSeriesBuilder._from_definition(preset(name))


def generate_cylinder_bell_funnel(
    n_samples: int = 300,
    n_timesteps: int = 128,
    weights: Sequence[float] | None = None,
    random_state: int | None = None,
    normalization: str = "none",
    data_format: str = "channels_first",
) -> SyntheticTSDataset:
    """Make the preset `cbf`: in noise, a level (class 0), a rise (1) or a fall (2).

    Args:
        weights: The relative sizes of the three classes; by default equal.
    """
    shares = (1, 1, 1) if weights is None else weights
    task = TimeSeriesBuilder._from_definition(
        cbf(parse(tuple[Positive, Positive, Positive], shares, "weights"))._define()
    )
    return task.clone(
        n_samples=n_samples,
        n_timesteps=n_timesteps,
        random_state=random_state,
        normalization=normalization,
        data_format=data_format,
    ).build()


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
        >>> from xts_torch import RecordedTSDataset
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
    from xts_torch.data.recorded import RecordedTSDataset  # pandas loads slowly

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
        feature, values = parts[telling]
        decoy, choices = parts[idle]
        for label, value in enumerate(values):
            task.for_class(label, windows="disjoint", channels="same").add_signal(signal)
            task.add_feature(feature(value), **place).add_decoy(decoy(Choice(choices)), **place)
        tasks[f"{telling}_not_{idle}"] = task
    return tasks
