"""Watch what a model relies on while it trains."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Count, parse
from xts_torch.diagnosis.shares import default_parts, shares_of
from xts_torch.lightning.base import Means, MeasuringCallback
from xts_torch.parts.base import Part, Swap, as_parts
from xts_torch.plots.scores import plot_reliance
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.processes import Processes

HISTORY_COLUMNS = ("part", "share", "epoch", "step", "stage")


class RelianceCallback(MeasuringCallback):
    """Logs how far the model's answers rest on some parts, without changing the training.

    `xai/reliance/{part}` is the part's share, as `diagnose` measures it, averaged over the classes.
    It is 1 if the part decides the answer, and 0 if the model ignores it. Nothing is logged while
    the model gives nearly all series one answer. It runs when an `AttributionCallback` would, and
    takes `dataset`, `every_n_epochs`, `network` and `prefix` as that does. `diagnose` describes the
    other keywords.

    Args:
        parts: A list of parts, or a dict `{name: part}`. By default `level`, `scale`, `slope` and
            `noise`, and each channel if there are two to eight.
        n_samples: How many series to use, which are the same in every epoch. Each part takes two
            passes of them, for two classes together or for each of more.
    """

    def __init__(
        self,
        parts: Part | Swap | Sequence[Part | Swap] | Mapping[str, Part | Swap] | None = None,
        dataset: Any = None,
        n_samples: int = 128,
        every_n_epochs: int = 1,
        *,
        network: str | Model | None = None,
        prefix: str = "xai",
        seed: int = Options.seed,
        output: str | None = None,
        outputs: int | None = None,
        data_format: str | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        n_samples = parse(Count, n_samples, "n_samples")
        super().__init__(dataset, every_n_epochs, network, prefix, Options.for_one_output(locals()))
        self._parts = None if parts is None else _by_name(parts)

    @property
    def history(self) -> pd.DataFrame:
        """Every share so far, with its `part`, `epoch`, `step` and `stage`."""
        return self._history if len(self._history) else pd.DataFrame(columns=HISTORY_COLUMNS)

    def plot(self) -> Figure:
        """Plot each part's share against the epoch."""
        return plot_reliance(self._fitted())

    @property
    def state_key(self) -> str:
        # Checkpoints file the history under this key, so its form is a stored format.
        settings = {
            "prefix": self._prefix,
            "parts": self._parts and list(self._parts),
            "n_samples": self._options.n_samples,
            "every_n_epochs": self._every_n_epochs,
        }
        return f"RelianceCallback{settings!r}"

    def _measure(self, network: Model, dataset: Any, options: Options) -> pd.DataFrame:
        processes = Processes.current() if options.distributed else Processes()
        shares = shares_of(network, dataset, self._parts, options, processes)
        return pd.DataFrame({"part": list(shares), "share": list(shares.values())})

    def _means(self, rows: pd.DataFrame) -> tuple[Means, Means]:
        defined = rows.dropna(subset="share")
        keys = (f"{self._prefix}/reliance/{name}" for name in defined["part"])
        return dict(zip(keys, defined["share"], strict=True)), {}

    def _keys(self) -> set[str]:
        return {f"{self._prefix}/reliance/{name}" for name in self._parts or default_parts()}

    def _owns(self, key: str) -> bool:
        return key.startswith(f"{self._prefix}/reliance/")


def _by_name(given: Any) -> dict[str, Part]:
    if isinstance(given, Mapping):
        named = dict(zip(map(str, given), as_parts(given.values(), "parts"), strict=True))
    else:
        parts = as_parts(given, "parts")
        named = {part.key: part for part in parts}
        if len(named) < len(parts):
            raise DefinitionError("two have the same name; name them in a dict", ("parts",))
    if lacking := [part for part in named.values() if not part.is_complete]:
        raise DefinitionError(
            f"{lacking[0]} needs its pattern=, since nothing is searched for here", ("parts",)
        )
    return named
