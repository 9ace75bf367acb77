"""The public builder, and the ways to get one: from a preset, a file or a dict."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xts_torch.core.schema import Positive, known_keys, parse
from xts_torch.data.synthetic.config import read_definitions
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.data.synthetic.draft import DefinitionBuilder
from xts_torch.data.synthetic.frame import long_frame
from xts_torch.data.synthetic.presets import cbf, preset

if TYPE_CHECKING:
    import pandas as pd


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
            **changes: Other values for arguments of the constructor. None keeps a value.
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
