"""Views: which horizons or steps are explained, and whether in time or in frequency.

A view turns a batch into one that methods and metrics treat like any other. It notes in `output`
and `signal` what `PreparedModel` needs to give the model its series and to pick its output.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.batch import MASKS, Batch, amplitudes, strongest_bins
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import Index, parse, plain
from xts_torch.core.tensors import HOST
from xts_torch.predict.outputs import OutputKind

Outputs = Any  # numbers, "all" or None
N_OUTPUTS = 6  # that are explained by default


@dataclass(frozen=True)
class View:
    """See `compare` for the fields. In a `fitted` view, `outputs` is a tuple, perhaps empty."""

    outputs: Outputs = None
    domain: str = "time"
    n_positions: int = 1  # how many horizons or steps the model has

    @classmethod
    def parse(cls, outputs: Outputs, domain: str) -> "View":
        with located("outputs"):
            if outputs is None or (isinstance(outputs, str) and not outputs.strip().isdigit()):
                return cls(None if outputs is None else choose("word", outputs, ["all"]), domain)
            given = [*outputs] if isinstance(outputs, range) else plain(outputs)
            listed = parse(tuple[Index, ...], given if isinstance(given, list | tuple) else [given])
            if not listed or len(set(listed)) < len(listed):
                raise DefinitionError("expected one or more numbers, and none of them twice")
        return cls(listed, domain)

    @property
    def settings(self) -> dict[str, Any]:
        """What differs from the defaults, as plain data."""
        outputs = list(self.outputs) if isinstance(self.outputs, tuple) else self.outputs
        return ({"outputs": outputs} if outputs else {}) | (
            {"domain": self.domain} if self.in_frequency else {}
        )

    @property
    def in_frequency(self) -> bool:
        return self.domain == "frequency"

    @property
    def n_rows(self) -> int:
        """How many rows a sample becomes."""
        return len(self.outputs) or 1

    @property
    def position(self) -> int:
        """The horizon or step of a call that follows one; 0 for a model that has none."""
        return int(self.outputs[0]) if self.outputs else 0

    def n_points(self, n_steps: int) -> int:
        """Return the length of a channel's map."""
        return n_steps // 2 + 1 if self.in_frequency else n_steps

    def fitted(self, kind: OutputKind, n_positions: int) -> "View":
        """List the outputs, for a model with so many horizons or steps."""
        chosen = self.outputs
        with located("outputs"):
            if not kind.has_positions:
                if chosen is not None:
                    raise DefinitionError("it needs output='forecast' or output='per_step'")
                chosen = ()
            elif not isinstance(chosen, tuple):
                count = n_positions if chosen == "all" else min(N_OUTPUTS, n_positions)
                chosen = tuple(np.linspace(0, n_positions - 1, count).round().astype(int).tolist())
            elif max(chosen) >= n_positions:
                raise DefinitionError(f"expected 0 to {n_positions - 1}, got {max(chosen)}")
        return View(chosen, self.domain, n_positions)

    def apply(self, batch: Batch) -> Batch:
        """Return a row for each sample and output, in the domain that is explained."""
        batch = self._by_output(batch) if self.outputs else _with_one_mask(batch)
        return _spectra(batch) if self.in_frequency else batch

    def _by_output(self, batch: Batch) -> Batch:
        sample = torch.arange(len(batch), device=HOST).repeat_interleave(self.n_rows)
        output = torch.tensor(self.outputs, device=HOST).repeat(len(batch))
        own: dict[str, Any] = {}
        for name, shared_ndim in (("y", 1), ("mask", 3), ("decoy_mask", 3)):
            if (column := getattr(batch, name)) is not None and column.ndim > shared_ndim:
                # A loader may pad each batch to its own number of steps.
                is_padded = batch.valid is not None and column.shape[1] == batch.x.shape[-1]
                if column.shape[1] != self.n_positions and not is_padded:
                    raise ValueError(
                        f"{name}: expected one for each of the model's {self.n_positions} "
                        f"outputs, got {column.shape[1]}"
                    )
                at = (sample, output.clamp(max=column.shape[1] - 1))
                own[name] = column[tuple(index.to(column.device) for index in at)]
        without: Any = dict.fromkeys(own)  # whose planes would be copied for every output
        rows = dataclasses.replace(batch, **without)[sample]
        return dataclasses.replace(rows, **own, output=output.to(batch.x.device))


def _with_one_mask(batch: Batch) -> Batch:
    """Drop the masks' axis for outputs, which a model with one output cannot use."""
    for name in MASKS:
        if (mask := getattr(batch, name)) is not None and mask.ndim > batch.x.ndim:
            if mask.shape[1] > 1:
                raise ValueError(
                    f"{name}: expected the shape of x, and got one for each of {mask.shape[1]} "
                    "outputs. Pass output='forecast' or output='per_step'"
                )
            batch = dataclasses.replace(batch, **{name: mask[:, 0]})
    return batch


def _spectra(batch: Batch) -> Batch:
    if batch.valid is not None and not batch.valid.all():
        raise ValueError(
            "domain='frequency' needs series of one length, since a bin would mean another "
            "frequency in each. Cut them into windows"
        )

    def differing(twin: Tensor | None) -> Tensor | None:
        return None if twin is None else strongest_bins(batch.x - twin)

    mask = differing(batch.twin) if batch.frequency_mask is None else batch.frequency_mask
    decoys = differing(batch.decoy_twin)
    return dataclasses.replace(
        batch,
        x=amplitudes(batch.x),
        signal=batch.x,
        valid=None,
        mask=mask,
        decoy_mask=None if decoys is None or mask is None else decoys & ~mask,
        twin=None if batch.twin is None else amplitudes(batch.twin),
        decoy_twin=None,
        frequency_mask=None,
    )
