"""Series that lie end to end, as a table with one step a row holds them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xts_torch.support.names import Names

Steps = NDArray[np.int64]


@dataclass(frozen=True)
class Recording:
    """R steps in all, without any missing value.

    Attributes:
        values: `(C, R)`.
        firsts: The first step of each series.
        breaks: The same, and also the first step after each gap in time.
        labels: `(R,)`: each step's position in `names.classes`, or its real target.
        mask: `(R,)`, or `(C, R)`.
    """

    values: NDArray[np.float32]
    firsts: Steps
    breaks: Steps
    labels: NDArray[Any] | None
    mask: NDArray[np.bool_] | None
    names: Names

    def lengths(self, firsts: Steps) -> Steps:
        """Return the steps from each of `firsts` to the next."""
        return np.diff(firsts, append=self.values.shape[1])
