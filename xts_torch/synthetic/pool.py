"""Users' recordings as a source of random stretches, where no two splits share a point."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import send
from xts_torch.core.yaml_reader import existing_file
from xts_torch.data.recording import Recording, interpolate
from xts_torch.synthetic.distributions import exact_counts, golden_stride

_FOLDER: ContextVar[Path] = ContextVar("folder", default=Path())


@contextmanager
def paths_from(folder: Path) -> Iterator[None]:
    """Count the paths in a definition from the folder of its file."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def find(name: object) -> Path:
    """Return the absolute path of a file that a definition names."""
    return existing_file(name, _FOLDER.get()).resolve()


class RecordingPool:
    """Recordings end to end, `(C, steps)`, with the spans that belong to each split.

    Attributes:
        deviations: Each channel's standard deviation in the first split, which is trained on.
    """

    def __init__(
        self,
        recording: Recording,
        standardize: bool,
        holdout: Mapping[str, float],
        path: Path | None,
        sha256: str,
    ) -> None:
        self.path = path
        self.sha256 = sha256
        self._spans = _divide(recording.lengths, holdout)
        self._on_device: dict[Any, Any] = {}
        values = recording.values.astype(np.float64)
        if np.isnan(values).any():  # span by span, so that no value leaks into another split
            for first, length in np.hstack(list(self._spans.values())).T:
                for channel in values[:, first : first + length]:
                    if np.isnan(channel).all():
                        raise DefinitionError("a stretch has no value; use missing='zero'")
                    interpolate(channel)
        first_split = zip(*next(iter(self._spans.values())), strict=True)
        trained = np.hstack([values[:, first : first + length] for first, length in first_split])
        self.deviations = np.where((spread := trained.std(1)) > 0, spread, 1)
        if standardize:
            values = (values - trained.mean(1, keepdims=True)) / self.deviations[:, None]
        self.values = torch.from_numpy(values).float()

    def __repr__(self) -> str:
        return f"<{self.path or 'array'}, sha256 {self.sha256}>"

    def __deepcopy__(self, _: object) -> "RecordingPool":
        return self  # it never changes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    def to_config(self) -> dict[str, str]:
        if self.path is None:
            raise DefinitionError(
                "the recordings are an array, which a data file cannot hold; save them as .npz"
            )
        return {"path": str(self.path), "sha256": self.sha256}

    def check_fit(self, n_channels: int, n_steps: int) -> None:
        """Raise unless every split has stretches of that size."""
        if len(self.values) not in (1, n_channels):
            raise DefinitionError(
                f"the recordings have {len(self.values)} channels, and are to fill {n_channels}; "
                "set n_dimensions, or pick some with channels"
            )
        for split, (_, lengths) in self._spans.items():
            if lengths.max() < n_steps:
                raise DefinitionError(
                    f"the longest stretch of the recordings for {split} has {lengths.max()} steps, "
                    f"and {n_steps} are needed; lower n_timesteps, or change holdout"
                )

    def check_split(self, split: str) -> None:
        """Raise for a split that has no recordings of its own."""
        if split not in self._spans:
            raise DefinitionError(
                f"the recordings are divided among {', '.join(self._spans)}, so the split "
                f"{reprlib.repr(split)} would share their points; use one of those, or add it to "
                "holdout"
            )

    def draw(self, stream: Stream, split: str | None, n_steps: int) -> Tensor:
        """Return `(*stream.keys.shape, C, n_steps)`; the split's stretches are equally likely."""
        device = stream.keys.device
        split = split or next(iter(self._spans))
        if device not in self._on_device:
            self._on_device[device] = send(self.values, device)
        if (key := (device, split, n_steps)) not in self._on_device:
            firsts, lengths = self._spans[split]
            counts = (lengths - n_steps + 1).clip(min=0)
            tables = (counts.cumsum(), firsts - counts.cumsum() + counts)
            self._on_device[key] = (
                int(counts.sum()),
                *(send(torch.from_numpy(t), device) for t in tables),
            )
        total, ends, shifts = self._on_device[key]
        choice = stream.below(total).squeeze(-1)
        starts = choice + shifts[torch.searchsorted(ends, choice, right=True)]
        stretches: Tensor = self._on_device[device].unfold(1, n_steps, 1).transpose(0, 1)
        return stretches[starts]


def _divide(
    lengths: NDArray[np.int64], holdout: Mapping[str, float]
) -> dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Return each split's first steps and lengths. No seed enters, so it holds across seeds."""
    firsts = lengths.cumsum() - lengths
    shares = list(holdout.values())
    n = len(lengths)
    if n < len(shares):  # too few to go round, so each is cut into blocks
        blocks = np.array([exact_counts(shares, length) for length in lengths.tolist()])
        starts = firsts[:, None] + blocks.cumsum(1) - blocks
        return {split: (starts[:, k], blocks[:, k]) for k, split in enumerate(holdout)}
    counts = np.array(exact_counts(shares, n))
    while not counts.all():
        counts[counts.argmax()] -= 1
        counts[counts.argmin()] += 1
    # Archives are often sorted by class; a stride gives each split some of every kind.
    parts = np.split(np.arange(n) * golden_stride(n) % n, counts.cumsum()[:-1])
    return {split: (firsts[own], lengths[own]) for split, own in zip(holdout, parts, strict=True)}
