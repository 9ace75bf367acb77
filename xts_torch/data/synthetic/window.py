"""What a component is told about the stretch of series that it fills."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xts_torch.core.streams import Stream


@dataclass
class Window:
    """The windows of one component over a batch of B samples and C channels.

    A component returns values that broadcast to `(B, C, L)`, where L is the longest possible
    window. Values past the end of a shorter one are dropped.

    Attributes:
        t: `(L,)`, the steps 0, 1, ... from the window's start, as floats.
        length: Each window's own length as floats; broadcasts to `(B, C, 1)`.
        n_timesteps: The length of the whole series.
    """

    t: Tensor
    length: Tensor
    n_timesteps: int
    _stream: Stream
    _split: str | None = None
    _signals: Callable[[], Tensor] | None = None
    _n_draws: int = field(default=0, init=False)

    def normal(self, n: int | None = None) -> Tensor:
        """Draw `(B, C, n)` new values from N(0, 1). By default n is L."""
        return self._next().normal(n or len(self.t), self.t.dtype)

    def uniform(self, n: int | None = None) -> Tensor:
        """Draw `(B, C, n)` new values from [0, 1). By default n is L."""
        return self._next().uniform(n or len(self.t), self.t.dtype)

    def tensor(self, value: float | Tensor) -> Tensor:
        """Return a fixed or a drawn parameter as a float tensor on the window's device."""
        if isinstance(value, Tensor):
            return value.to(self.t.dtype)
        return torch.full((), value, dtype=self.t.dtype, device=self.t.device)

    def background(self) -> Tensor:
        """Look at what a feature or a decoy is added to.

        Returns:
            The sum of the sample's signals, `(B, all channels, n_timesteps)`. A signal sees zeros.
        """
        if self._signals is None:
            return self.t.new_zeros(len(self._stream.keys), 1, self.n_timesteps)
        return self._signals()

    def _next(self) -> Stream:
        self._n_draws += 1
        return self._stream.fork(self._n_draws)
