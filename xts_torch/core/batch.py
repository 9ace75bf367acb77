"""The one record of samples, always `(N, C, T)`, and conversions from other layouts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from xts_torch.core.errors import choose
from xts_torch.core.fills import Fill, broadcast_fill, fill_values, is_named
from xts_torch.core.names import Names
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import (
    TensorLike,
    as_float,
    as_tensor,
    cumulative,
    require_finite,
    send,
    whole_numbers,
)

_ENERGY = 0.9  # the share of a feature's energy that its mask holds
DataFormat = Literal["channels_first", "channels_last"]
RowIndex = Tensor | slice
MASKS = ("mask", "decoy_mask")
TWINS = ("twin", "decoy_twin")


def amplitudes(series: Tensor) -> Tensor:
    """Return `(..., T // 2 + 1)` for series `(..., T)`."""
    spectrum: Tensor = torch.fft.rfft(series, norm="ortho")
    return spectrum.abs()


def with_amplitudes(signal: Tensor, amplitude: Tensor, lender: Tensor | None = None) -> Tensor:
    """Return `signal` with each complex bin moved as far as `amplitude` differs from its own.

    A smaller amplitude moves the bin straight towards that of `lender`. Without one it moves
    towards 0, which keeps the phase.
    """
    signal = signal.to(amplitude.dtype)
    bins = torch.fft.rfft(signal, norm="ortho")
    away = bins if lender is None else torch.fft.rfft(signal - lender.to(signal), norm="ortho")
    # The phase of an empty bin is an accident of rounding.
    rounding = 64 * torch.finfo(signal.dtype).eps * signal.abs().amax(-1, keepdim=True)
    angle = away.angle().where(away.abs() > rounding, 0)
    distance = amplitude - bins.abs()
    moves = torch.complex(distance * angle.cos(), distance * angle.sin())
    series: Tensor = signal + torch.fft.irfft(moves, signal.shape[-1], norm="ortho")
    return series


def strongest_bins(series: Tensor) -> Tensor:
    """Mark the fewest bins that hold 90% of the energy of each sample of `(N, C, T)`."""
    energy = amplitudes(series).square()
    energy[..., 1 : (series.shape[-1] + 1) // 2] *= 2  # these stand for a negative frequency too
    falling, order = energy.flatten(1).sort(descending=True, stable=True)
    needed = cumulative(falling, 1) - falling < _ENERGY * falling.sum(1, keepdim=True)
    return torch.empty_like(needed).scatter_(1, order, needed).view(energy.shape)


@dataclass(frozen=True)
class Batch:
    """Samples. Every series, and every mask, is `(N, C, T)`.

    Attributes:
        ids: `(N,)`; they key each sample's random numbers, and name it in errors.
        y: The labels, on the host: `(N, k)` as given, until a `PreparedModel` has read them.
        valid: `(N, 1, T)`, False in the padding; None if there is none.
        extras: Further inputs of the model, one entry a sample.
        twin: The series without its features. `decoy_twin` is the series without its decoys.
        frequency_mask: `(N, C, T // 2 + 1)`, where the features are in the spectrum.
        output: `(N,)`: the horizon or step that each row explains. Before a `View` sets it, a mask
            may be `(N, outputs, C, T)`, and `y` may be `(N, outputs)`.
        signal: The series in time, if `x` is their amplitude spectrum.
        clean: `(N, K)`: the model's outputs for `x`. `target` is `(N,)`, the column to explain.
        donors: `(N, 2, D, C, T)`: D donors for the methods, and D others for the metrics.
        has_donor: `(N,)`. A sample without one has copies of itself in `donors`.
        typical: The median of the series that may serve as donors. Both are always in time.
        lender: In frequency, the series whose bins take the place of removed ones.
        layout: How the user's own samples are laid out. `names` is what the user calls things.
    """

    x: Tensor
    ids: Tensor
    y: Tensor | None = None
    mask: Tensor | None = None
    decoy_mask: Tensor | None = None
    valid: Tensor | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    twin: Tensor | None = None
    donors: Tensor | None = None
    has_donor: Tensor | None = None
    typical: Tensor | None = None
    lender: Tensor | None = None
    decoy_twin: Tensor | None = None
    frequency_mask: Tensor | None = None
    output: Tensor | None = None
    signal: Tensor | None = None
    clean: Tensor | None = None
    target: Tensor | None = None
    layout: "Layout" = field(default_factory=lambda: Layout())
    names: Names = field(default_factory=Names)

    @classmethod
    def of(
        cls,
        x: Tensor,
        ids: TensorLike | None = None,
        lengths: TensorLike | None = None,
        **columns: Any,
    ) -> "Batch":
        """Check a user's ids (by default 0..N-1) and lengths."""
        n, _, n_steps = x.shape
        if ids is None:
            keys = torch.arange(n, device=x.device)
        else:
            keys = whole_numbers(ids, n, "sample_ids").to(x.device)
        batch = cls(x, keys, **columns)
        if lengths is None:
            return batch
        length = whole_numbers(lengths, n, "length").to(x.device)
        if (outside := (length < 1) | (length > n_steps)).any():
            raise ValueError(
                f"length: expected 1 to {n_steps} steps, got {int(length[outside][0])}"
            )
        valid = torch.arange(n_steps, device=x.device) < length.view(-1, 1, 1)
        return dataclasses.replace(batch, valid=valid, extras={**batch.extras, "length": length})

    @classmethod
    def join(cls, parts: Sequence["Batch"]) -> "Batch":
        """Put batches of one shape end to end."""

        def joined(columns: list[Any]) -> Any:
            is_tensor = isinstance(columns[0], Tensor)
            return torch.cat(columns) if is_tensor else list(itertools.chain(*columns))

        first = parts[0]
        names = [name for name, column in vars(first).items() if isinstance(column, Tensor)]
        columns = {name: joined([getattr(part, name) for part in parts]) for name in names}
        extras = {name: joined([part.extras[name] for part in parts]) for name in first.extras}
        return dataclasses.replace(first, **columns, extras=extras)

    @property
    def lengths(self) -> Tensor:
        """Each series' own number of steps."""
        if self.valid is None:
            return torch.full_like(self.ids, self.x.shape[-1])
        return self.valid.sum((1, 2))

    @classmethod
    def given(
        cls,
        series: TensorLike,
        data_format: str | None,
        name: str,
        ids: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> "Batch":
        """Check an array of series that a user passed as the argument `name`."""
        values = as_float(as_tensor(series))
        layout = Layout.of(values, data_format, name)
        batch = cls.of(layout.to_standard(values), ids, lengths, layout=layout)
        batch.require_finite(batch.x, name)
        return batch

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: RowIndex) -> "Batch":
        if isinstance(rows, slice) and rows == slice(None):
            return self
        return self._map(lambda column: take(column, rows))

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`."""
        return self._map(
            lambda c: send(c, device) if isinstance(c, Tensor) and c is not self.y else c
        )

    def with_channels_of(self, names: Names, whose: str) -> "Batch":
        """Put the channels of `x` in another dataset's order, if both name them."""
        order = names.channel_order(self.names, whose)
        return self if order is None else dataclasses.replace(self, x=self.x[:, order])

    def by_length(self) -> Iterator[tuple[RowIndex, int]]:
        """Yield the rows of each length, and that length.

        Whatever runs on these groups, cut to their length, cannot be touched by padding.
        """
        if self.valid is None:
            yield slice(None), self.x.shape[-1]
            return
        lengths = self.lengths
        for length in sorted(set(lengths.tolist())):
            yield (lengths == length).nonzero().squeeze(1), length

    def per_length(self, work: Callable[[RowIndex, int], Tensor]) -> Tensor:
        """Join the rows that `work(rows, length)` gives for each length."""
        groups = list(self.by_length())
        if len(groups) == 1:
            return work(slice(None), groups[0][1])
        order = torch.cat([rows for rows, _ in groups if isinstance(rows, Tensor)])
        joined = torch.cat([work(*group) for group in groups])
        return joined[order.argsort().to(joined.device)]

    def padded(self, series: Tensor, padding: Tensor | float) -> Tensor:
        """Return `series` at the full T, with `padding` past each sample's length."""
        if self.valid is None:
            return series
        whole = torch.nn.functional.pad(series, (0, self.x.shape[-1] - series.shape[-1]))
        return whole.where(self.valid, padding).to(series.dtype)

    def continued(self, series: Tensor, n_steps: int | None = None) -> Tensor:
        """Repeat each series in place of its padding; by default up to the longest length."""
        if self.valid is None:
            return series
        lengths = self.valid.sum(-1, keepdim=True)
        steps = torch.arange(n_steps or int(lengths.max()), device=series.device) % lengths
        return series.gather(2, steps.expand(-1, series.shape[1], -1))

    def per_donor(self) -> list["Batch"]:
        """Return a batch for each donor, in which the fill `donor` is that one."""
        assert self.donors is not None
        return [dataclasses.replace(self, donors=one) for one in self.donors.split(1, dim=2)]

    def filled_by(self, fill: Fill, purpose: str) -> "Batch":
        """Return the batch that the model must be given while `fill` replaces points."""
        if self.signal is None:
            return self
        return dataclasses.replace(self, lender=self._lent(fill, purpose))

    def _lent(self, fill: Fill, purpose: str) -> Tensor | None:
        if is_named(fill, "donor") and self.donors is not None:
            return self.donors[:, int(purpose == "fill"), 0]
        return self.typical if is_named(fill, "typical") else None

    def fill(self, fill: Fill, seed: int, purpose: str, *draw: int) -> Tensor:
        """Return what replaces each point. Padding stays as it is, and is in no statistic."""
        if is_named(fill, "zero") and self.valid is None:  # which needs no random stream
            return torch.zeros_like(self.x)
        if is_named(fill, "background") and self.twin is not None:
            fill = self.twin
        if (lent := self._lent(fill, purpose)) is not None:
            # In frequency, the amplitudes at which `with_amplitudes` reaches the lent bins.
            fill = lent if self.signal is None else self.x - amplitudes(self.signal - lent)
        if isinstance(fill, Tensor):
            return self.padded(broadcast_fill(fill, self.x), self.x)

        def values(rows: RowIndex, length: int) -> Tensor:
            part = self[rows]
            stream = Stream.for_rows(part.ids, seed).fork(purpose, *draw)
            return part.padded(fill_values(fill, part.x[..., :length], stream, seed), part.x)

        return self.per_length(values)

    def require_finite(self, series: Tensor, name: str) -> None:
        """Raise if `series` holds NaN or infinity anywhere but in the padding."""
        if series.is_floating_point():
            require_finite(self.padded(series, 0), name, self.ids)

    def _map(self, change: Callable[[Any], Any]) -> "Batch":
        columns = {k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        extras = {name: change(column) for name, column in self.extras.items()}
        return Batch(**columns, extras=extras, layout=self.layout, names=self.names)


def take(column: Any, rows: RowIndex) -> Any:
    """Return rows of a tensor, or of a list such as the samples' names."""
    if isinstance(rows, slice):
        return column[rows]
    if isinstance(column, Tensor):
        return column.index_select(0, rows.to(column.device))
    return [column[row] for row in rows.tolist()]


@dataclass(frozen=True)
class Layout:
    """How a user's data, or model, arranges its axes: `(N, C, T)`, `(N, T, C)` or `(N, T)`."""

    channels_last: bool = False
    flat: bool = False
    declared: bool = True

    @classmethod
    def named(cls, data_format: str | None, flat: bool = False) -> "Layout":
        """Return the layout of that name; None is an undeclared `channels_first`."""
        chosen = choose("data_format", data_format or "channels_first", get_args(DataFormat))
        return cls(chosen == "channels_last", flat, data_format is not None)

    @classmethod
    def of(cls, series: Tensor, data_format: str | None, name: str) -> "Layout":
        """Return the layout of `series`, which errors call `name`."""
        if series.ndim not in (2, 3) or 0 in series.shape[1:]:
            raise ValueError(f"{name}: expected (N, C, T) or (N, T), got {tuple(series.shape)}")
        return cls.named(data_format, series.ndim == 2)

    @property
    def data_format(self) -> DataFormat:
        return "channels_last" if self.channels_last else "channels_first"

    @property
    def stated_format(self) -> DataFormat | None:
        """The `data_format`, if the user gave one."""
        return self.data_format if self.declared else None

    def require_plausible(self, n_channels: int, n_steps: int) -> None:
        """Refuse to read series as more channels than steps, unless the user said so."""
        if n_channels > n_steps and not self.declared:
            raise ValueError(
                f"the series would be read as {n_channels} channels of {n_steps} step(s). If they "
                "are (steps, channels), pass data_format='channels_last'; if not, "
                "'channels_first'. A RecordedTSDataset takes that keyword itself"
            )

    def to_standard(self, series: Tensor) -> Tensor:
        """View `series` as `(N, C, T)`. Missing leading axes are added, as in broadcasting."""
        n_axes = 2 if self.flat else 3
        series = series[(None,) * (n_axes - series.ndim)]
        if self.flat:
            return series.unsqueeze(1)
        return series.mT if self.channels_last else series

    def from_standard(self, series: Tensor) -> Tensor:
        """Give `(N, C, T)` the user's axes."""
        if self.flat:
            return series.squeeze(1)
        return (series.mT if self.channels_last else series).contiguous()

    def standard_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Order a size for each axis of one of the user's samples as (channels, steps)."""
        return (1, *sizes) if self.flat else sizes[::-1] if self.channels_last else sizes

    def standard_fill(self, fill: Fill) -> Fill:
        """Make a user's tensor or function of the series into one for `(N, C, T)`."""
        if isinstance(fill, Tensor):
            return self.to_standard(fill)
        if not callable(fill):
            return fill
        return lambda x: self.to_standard(as_tensor(fill(self.from_standard(x))))


def standard(values: Any, data_format: str | None, name: str) -> Tensor:
    """Return a user's batch as an `(N, C, T)` tensor."""
    series = as_tensor(values)
    return Layout.of(series, data_format, name).to_standard(series)


def require_match(name: str, shape: tuple[int, ...], other: str, expected: tuple[int, ...]) -> None:
    """Raise unless two `(N, C, T)` shapes are equal."""
    if shape != expected:
        swapped = shape == (expected[0], expected[2], expected[1])
        raise ValueError(
            f"{name} and {other} must have the same (samples, channels, steps), got "
            f"{tuple(shape)} and {tuple(expected)}"
            + ("; give both the same layout" if swapped else "")
        )
