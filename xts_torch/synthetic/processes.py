"""Tasks whose series are no sum of components, and whose truth differs from output to output.

Each is a class whose methods give one column for the rows of its stream.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from xts_torch.core.streams import Stream


@dataclass
class Process:
    """`x` is `(N, C, T)`, `y` is `(N, outputs)`, and the masks are `(N, outputs, C, T)`.

    Attributes:
        n_outputs: The horizons of a forecast, or the classes of each step.
        shortest: The fewest steps that hold the truth.
    """

    stream: Stream
    n_steps: int
    dtype: torch.dtype

    output: ClassVar[str] = "forecast"
    n_channels: ClassVar[int]
    n_outputs: ClassVar[int]
    shortest: ClassVar[int] = 1
    has_decoys: ClassVar[bool] = False

    def x(self) -> Tensor:
        raise NotImplementedError

    def y(self) -> Tensor:
        raise NotImplementedError

    def mask(self) -> Tensor:
        raise NotImplementedError

    def decoy_mask(self) -> Tensor:
        return torch.zeros_like(self.mask())

    def _normal(self, name: str, n: int) -> Tensor:
        return self.stream.fork(name).normal(n, self.dtype)

    def _count(self, n: int) -> Tensor:
        return torch.arange(n, device=self.stream.keys.device)


class _Lagged(Process):
    """Channel 0 follows one of two covariates, 8 steps later."""

    n_channels = 3
    n_outputs = 6
    shortest = 8
    has_decoys = True
    lag: ClassVar[int] = 8
    driver: ClassVar[int]

    @cached_property
    def _series(self) -> Tensor:
        n = self.n_steps + self.n_outputs
        covariates = [self._normal(name, self.lag + n) for name in ("first", "second")]
        target = torch.tanh(2 * covariates[self.driver - 1][:, :n]) + 0.1 * self._normal("noise", n)
        return torch.stack([target, *(u[:, self.lag :] for u in covariates)], 1)

    def x(self) -> Tensor:
        return self._series[..., : self.n_steps].contiguous()

    def y(self) -> Tensor:
        return self._series[:, 0, self.n_steps :].contiguous()

    def mask(self) -> Tensor:
        return self._at_the_lag(self.driver)

    def decoy_mask(self) -> Tensor:
        return self._at_the_lag(3 - self.driver)

    def _at_the_lag(self, channel: int) -> Tensor:
        causes = self.n_steps - self.lag + self._count(self.n_outputs).view(-1, 1, 1)
        marked = (self._count(self.n_steps) == causes) & (self._count(3) == channel)[:, None]
        return marked.repeat(len(self.stream.keys), 1, 1, 1)


class _LagOfFirst(_Lagged):
    driver = 1


class _LagOfSecond(_Lagged):
    driver = 2


class _Seasonal(Process):
    """A random pattern of 20, 24 or 28 steps repeats, in noise."""

    n_channels = 1
    n_outputs = 24
    shortest = 28

    @cached_property
    def _periods(self) -> Tensor:
        return 20 + 4 * self.stream.fork("period").below(3)

    @cached_property
    def _series(self) -> Tensor:
        n = self.n_steps + self.n_outputs
        repeated = self._normal("pattern", 28).gather(1, self._count(n) % self._periods)
        return repeated + 0.2 * self._normal("noise", n)

    def x(self) -> Tensor:
        return self._series[:, None, : self.n_steps].contiguous()

    def y(self) -> Tensor:
        return self._series[:, self.n_steps :].contiguous()

    def mask(self) -> Tensor:
        ahead = (
            self.n_steps + self._count(self.n_outputs).view(-1, 1, 1) - self._count(self.n_steps)
        )
        return ahead % self._periods.view(-1, 1, 1, 1) == 0


class _HiddenState(Process):
    """Tonekaboni et al. (2020): a hidden state says which channel gives each step's label."""

    output = "per_step"
    n_channels = 3
    n_outputs = 2
    means: ClassVar = ((0.1, -0.1), (1.6, -0.4), (0.5, -1.5))  # of each channel, in each state
    variance = 0.801
    covariance = 0.01

    @cached_property
    def _states(self) -> Tensor:
        # In thousandths, so that no device rounds a threshold differently.
        draws = self.stream.fork("state").below(1000, self.n_steps).unbind(1)
        states = [draws[0] < 500]
        spent = torch.zeros_like(draws[0])
        for draw in draws[1:]:
            states.append(draw < torch.where(states[-1], 950 - 2 * spent, 50))
            spent = (spent + 1) * (states[-1] == states[-2])
        return torch.stack(states, 1)[:, None]

    @cached_property
    def _active(self) -> Tensor:
        return self._count(3)[:, None] == 1 + self._states

    def x(self) -> Tensor:
        noise = self._normal("noise", 3 * self.n_steps).view(-1, 3, self.n_steps)
        rho = self.covariance / self.variance
        noise = torch.where(self._active, rho * noise[:, :1] + math.sqrt(1 - rho**2) * noise, noise)
        means = [a + (b - a) * self._states.to(noise) for a, b in self.means]
        return torch.cat(means, 1) + math.sqrt(self.variance) * noise

    def y(self) -> Tensor:
        chance = torch.sigmoid(2 * (self.x() * self._active).sum(1))
        return (self.stream.fork("label").uniform(self.n_steps, self.dtype) < chance).long()

    def mask(self) -> Tensor:
        steps = self._count(self.n_steps)
        return self._active[:, None] & (steps == steps.view(-1, 1, 1))


PROCESSES: dict[str, type[Process]] = {
    "lag_first_not_second": _LagOfFirst,
    "lag_second_not_first": _LagOfSecond,
    "seasonal_forecast": _Seasonal,
    "hmm_state": _HiddenState,
}
