"""Put one signal or feature into a batch of series.

A batch lies flat on a canvas of B C T + 1 cells. Any mix of rows, channels and windows is then one
scatter, and the spare last cell takes the steps that belong nowhere, so no shape depends on data.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.streams import Stream
from xts_torch.core.tensors import send, to_steps
from xts_torch.synthetic.definition import Settings
from xts_torch.synthetic.distributions import Choice, Drawn
from xts_torch.synthetic.registry import Window
from xts_torch.synthetic.signals import Feature, Signal

_FINE = 20  # a range of shares is drawn in integers, 2^20 to a step
_NEGLIGIBLE = 1e-6  # of a feature's height: smaller values are rounding, not support


@dataclass
class Placement:
    """One part, drawn for b `rows` of a batch. Tensors broadcast to `(b, c, L)` over c channels."""

    part: Signal
    settings: Settings
    rows: Tensor
    stream: Stream
    dtype: torch.dtype
    spare_cell: int
    shapes: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict)
    split: str | None = None  # whose recordings to draw from
    background: Callable[[], Tensor] | None = None  # of its rows

    @cached_property
    def channels(self) -> Tensor:
        """The channels that the part covers."""
        if not (isinstance(self.part, Feature) and self.part.n_channels):
            return self._channel_ids[:, None]
        return (self.first_channel + self._channel_ids).unsqueeze(-1)

    @cached_property
    def first_channel(self) -> Tensor:
        """`(b, 1)`: where a block of channels begins."""
        return self.stream.fork("channel").below(self.settings.n_dimensions - self._shape[1] + 1)

    @cached_property
    def length(self) -> int | Tensor:
        """Each window's number of steps."""
        part = self.part
        n_steps = self.settings.n_timesteps
        shortest, longest = part.lengths(n_steps)
        if shortest == longest:
            return longest
        stream = self._location.fork("length")
        if isinstance(part, Feature) and isinstance(part.length, Drawn):
            return part.length.draw(stream, self.dtype)
        assert isinstance(part.length_pct, Drawn)
        shares = part.length_pct.distribution
        if isinstance(shares, Choice):
            choices = self._integers([max(1, to_steps(s, n_steps)) for s in shares.values])
            return choices[stream.below(len(choices))]
        low, high = (
            round(s * n_steps * 2**_FINE) for s in (part.length_pct.low, part.length_pct.high)
        )
        fine: Tensor = stream.below(max(1, high - low)) + low
        return fine.bitwise_right_shift(_FINE).clamp(shortest, longest)

    @cached_property
    def start(self) -> int | Tensor:
        """Each window's first step."""
        start = self.part.starts(self.settings.n_timesteps)
        if start is None:
            return self._location.fork("start").below(self.settings.n_timesteps - self.length + 1)
        if isinstance(start, Drawn):
            return start.draw(self._location.fork("start"), self.dtype)
        return int(start)

    @cached_property
    def params(self) -> dict[str, Any]:
        """The component's parameters, with a tensor for each distribution."""

        def draw(value: Any, *name: str | int) -> Any:
            if isinstance(value, Drawn):
                return value.draw(self._randomness.fork("parameter", *name), self.dtype)
            if isinstance(value, tuple):
                return tuple(draw(item, *name, i) for i, item in enumerate(value))
            return value

        return {name: draw(value, name) for name, value in self.part.function.params.items()}

    def values(self) -> Tensor:
        """Return what the component gives, `(b, c, L)`."""
        device = self.rows.device
        if (known := self.shapes.get((device, self.dtype))) is not None:
            return known.expand(self._shape)
        t = self._steps.to(self.dtype)
        length = self.length.to(t) if isinstance(self.length, Tensor) else t.new_full((), len(t))
        window = Window(
            t,
            length,
            self.settings.n_timesteps,
            self._randomness.fork("values"),
            self.split,
            self.background,
        )
        kind = self.part.function.kind
        values = kind.shape(window, **self.params)
        try:
            values = values.to(self.dtype)
            expanded = values.expand(self._shape)
        except (AttributeError, RuntimeError) as error:
            raise ValueError(
                f"the component {kind.name} must return a tensor that broadcasts to "
                f"(samples, channels, steps) = {self._shape}: {error}"
            ) from None
        if values.ndim <= 1:  # it has no axis for samples, so every batch would give the same
            self.shapes[device, self.dtype] = values
        return expanded

    def paint(self, canvas: Tensor | None) -> Tensor:
        """Add the part to the series on `canvas`, or overwrite them with it. None is blank."""
        values = self.values()
        if isinstance(self.part, Feature) and self.part.scale:
            factors = torch.tensor(self.part.scale, dtype=self.dtype, device="cpu")
            values = values * send(factors, values.device)[self.channels]
        if self._is_plain_signal() and values.numel() == self.spare_cell:  # no scatter needed
            values = values.flatten()
            if canvas is None:
                return torch.cat([values, values[:1]])
            canvas[:-1].add_(values)
            return canvas
        canvas = values.new_zeros(self.spare_cell + 1) if canvas is None else canvas
        replaces = isinstance(self.part, Feature) and self.part.mode == "replace"
        scatter = canvas.scatter_ if replaces else canvas.scatter_add_
        return scatter(0, self._cells, values.flatten())

    def mark(self, canvas: Tensor) -> None:
        """Set the part's points to True."""
        canvas.index_fill_(0, self._cells, True)

    def _is_plain_signal(self) -> bool:
        in_order = self.part.dimensions is None and isinstance(self.length, int)
        return in_order and not isinstance(self.part, Feature)

    @cached_property
    def _firsts(self) -> Tensor:
        """`(b, c, 1)`: the cell of the canvas where each window begins."""
        n_channels = self.settings.n_dimensions
        n_steps = self.settings.n_timesteps
        lines = self.rows.view(-1, 1, 1)
        lines = lines if n_channels == 1 else self.channels.add(lines, alpha=n_channels)
        return (lines * n_steps).add(self.start)

    @cached_property
    def _cells(self) -> Tensor:
        """The cell of the canvas for each value."""
        cells = self._firsts + self._steps
        keep = self._steps < self.length if isinstance(self.length, Tensor) else None
        if isinstance(self.part, Feature) and self.part.mask == "support":
            size = self.values().abs() if keep is None else self.values().abs().where(keep, 0)
            keep = size > _NEGLIGIBLE * size.amax(-1, keepdim=True)
        return (cells if keep is None else cells.where(keep, self.spare_cell)).flatten()

    @cached_property
    def _steps(self) -> Tensor:
        return torch.arange(self._shape[2], device=self.rows.device)

    @cached_property
    def _channel_ids(self) -> Tensor:
        """`(c,)`: a number for each channel, which keys its random streams."""
        if self.part.dimensions:
            return self._integers(list(self.part.dimensions))
        return torch.arange(self._shape[1], device=self.rows.device)

    @cached_property
    def _shape(self) -> tuple[int, int, int]:
        part = self.part
        settings = self.settings
        n_channels = part.n_covered(settings.n_dimensions)
        return self.rows.shape[0], n_channels, part.lengths(settings.n_timesteps)[1]

    @cached_property
    def _location(self) -> Stream:
        return self._per_channel(shared=self.part.shared_location)

    @cached_property
    def _randomness(self) -> Stream:
        return self._per_channel(shared=self.part.shared_randomness)

    def _per_channel(self, shared: bool) -> Stream:
        # Channel 0's stream is the row's own, so sharing it takes no arithmetic.
        if shared or self.settings.n_dimensions == 1:
            return Stream(self.stream.keys[:, None], self.stream.name)
        return self.stream.split(self._channel_ids)

    def _integers(self, values: list[int]) -> Tensor:
        return send(torch.tensor(values, device="cpu"), self.stream.keys.device)
