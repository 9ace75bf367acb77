"""A user's model for the length of one public call."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xts_torch.core.batch import Batch, Layout, with_amplitudes
from xts_torch.core.names import Names
from xts_torch.core.tensors import TensorLike, as_tensor, require_finite, send, whole_numbers
from xts_torch.predict.isolation import Isolation, calls
from xts_torch.predict.labels import label_table
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Predictor, as_outputs, call, unwrapped, wanted_extras


def rows_per_pass(n_channels: int, n_steps: int, device: torch.device) -> int:
    """Choose how many series go through a model at once.

    A CPU is fastest while the activations fit its cache; a GPU needs far more to be kept busy.
    """
    steps = 9_600 if device.type == "cpu" else 2**17
    return max(2, min(steps // n_steps, 2**24 // (n_channels * n_steps)))


class PreparedModel:
    """An isolated model, with what its first pass showed.

    Attributes:
        layout: The model's own.
        device: Where the work is done.
        rows: The cap on rows in one pass.
        n_outputs: The model's own columns.
        n_targets: The columns that can be explained. A single logit gives two.
        n_positions: The horizons or steps that it answers for; otherwise 1.
        differentiable: False if it answers with an array.
        exists: False for the stand-in of `model=None`.
        parts: Its outermost modules: itself, or those behind a function.
    """

    def __init__(
        self, predictor: Predictor, isolation: Isolation, first: Batch, options: Options
    ) -> None:
        self.predictor, self.isolation, self.options = predictor, isolation, options
        self.kind, self.view = output_kind(predictor.output), options.view
        self.layout = Layout.named(predictor.data_format) if predictor.data_format else first.layout
        self.extras = wanted_extras(predictor, first.extras)
        self.device, self.rows = isolation.device or first.x.device, 2
        self.dtype: torch.dtype | None = None
        self.n_outputs, self.n_targets, self.n_positions = 0, 0, 1
        self.differentiable, self.exists = True, True
        self.parts: list[nn.Module] = []
        self.plans: dict[Any, Any] = {}  # for incremental passes; they hold the present weights
        self.ran_incrementally = False
        self.stopped_by = ""  # why edits took whole passes, if they did
        self.wide_rows = 0  # for a recurrent model, if the user set no cap
        self.keeps_state = False  # from pass to pass, so that each must start afresh
        self.mixes_rows = False  # so that each series must go through it alone
        self.classes: Tensor | None = None  # the label of each column, unless that is its number
        self.known_classes: list[Any] | None = None  # likewise, if `y` holds positions in a list
        self.names, self._shape = first.names, first.x.shape[1:]
        self.columns: list[int] | None = None  # the model's own, in the order of the data's classes
        self.fresh_weights: dict[int, list[Tensor]] = {}  # by seed, for an untrained copy

    def ask(self, samples: Batch, target: TensorLike | None = None, predict: bool = True) -> Batch:
        """Return the rows to explain: on the device, with `y` read, and `clean` and `target`.

        Given a `target`, a caller that has no use for `clean` need not `predict`.
        """
        n = len(samples)
        batch = dataclasses.replace(
            samples.to(self.device), y=self.labels(samples.y, n, samples.names)
        )
        batch = self.view.apply(batch)
        if target is not None:
            clean = self.predict(batch) if predict else None
            return dataclasses.replace(batch, clean=clean, target=self._targets(target, n))
        clean = self.predict(batch)
        if self.options.target == "true" and self.kind.has_classes and self.exists:
            assert batch.y is not None
            known = batch.y.where(self.is_defined(batch).cpu(), 0)
            chosen = self._targets(known.view(n, -1), n, "the labels under target='true'")
        else:
            chosen = self.kind.default_target(clean)
        return dataclasses.replace(batch, clean=clean, target=chosen)

    def labels(self, y: Tensor | None, n: int, names: Names | None = None) -> Tensor:
        """Read `(n, k)` labels as the model's columns, or as its real targets."""
        if y is None:
            return torch.full((n,), self.kind.unknown, device="cpu")
        if (names := names or self.names).ranks and self.known_classes is not None:
            y = label_table(names, self.known_classes)[y.long()]
        labels = self.kind.read_labels(y)
        if self.classes is not None:
            labels = (labels[:, None] == self.classes).long().argmax(1)
        if self.exists:
            self.kind.check_labels(labels, self.n_targets)
        return labels

    def match_classes(self, y: Tensor) -> None:
        """Learn from all `(n, k)` labels whether they are 1..K, or -1 and 1, for K columns."""
        is_open = self.exists and self.known_classes is None
        if is_open and self.kind.has_classes and not self.kind.has_positions:
            found = self.kind.read_labels(y).unique()
            if found.tolist() in ([*range(1, self.n_targets + 1)], [-1, 1]):
                self.classes = found if len(found) == self.n_targets else None
            self.labels(y, len(y))  # which refuses any others before the work begins

    def user_names(self) -> Names:
        """Return what the user calls the model's classes and the channels."""
        options, (n_channels, n_steps), names = self.options, self._shape, self.names
        if self.known_classes is not None:
            names = dataclasses.replace(names, classes=self.known_classes)
        elif self.classes is not None and not names.classes:
            names = dataclasses.replace(names, classes=self.classes.tolist())
        names = names.replaced(
            n_channels, options.class_names, options.channel_names, options.sampling_rate
        )
        is_given = options.class_names is not None and self.kind.has_classes and self.exists
        if is_given and len(names.classes) < self.n_targets:
            raise ValueError(
                f"class_names: expected one for each of the model's {self.n_targets} classes"
            )
        return dataclasses.replace(names, spectrum_of=n_steps if self.view.in_frequency else None)

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield the model's modules with their paths."""
        for part in self.parts:
            yield from unwrapped(part).named_modules()
            if unwrapped(part) is not part:
                yield from part.named_modules()

    def widened(self, rows: int) -> int:
        """Return the rows for a pass whose size shapes no result."""
        return max(rows, self.wide_rows) if rows == self.rows else rows

    def native(self, x: Tensor) -> Tensor:
        """Return a copy of `(N, C, T)` as the model takes it, which it may edit in place."""
        return send(self.layout.from_standard(x), self.device).to(self.dtype, copy=True)

    def raw(self, x: Tensor, batch: Batch) -> Tensor:
        """Return the model's own `(N, n_outputs)` for whole series, one for each of `batch`.

        Of several positions, each row gets its `output`. Probes have none, and get the first.
        """
        outputs = self.at_every_position(x, batch)
        if outputs.ndim == 2:
            return outputs
        if batch.output is None:
            return outputs[..., 0]
        # A step that this batch lacks is scored as NaN, so any will do.
        chosen = batch.output.to(x.device).clamp(max=outputs.shape[2] - 1)
        return outputs.take_along_dim(chosen.view(-1, 1, 1), 2)[..., 0]

    def at_every_position(self, x: Tensor, batch: Batch) -> Tensor:
        """Return `(N, n_outputs)`, with a further axis for a model's horizons or steps."""
        if self.mixes_rows and len(x) > 1:
            rows = (slice(k, k + 1) for k in range(len(x)))
            return torch.cat([self.at_every_position(x[row], batch[row]) for row in rows])
        x = x if batch.signal is None else with_amplitudes(batch.signal, x, batch.lender)
        extras = {name: self._extra(name, x, batch) for name in self.extras}
        if self.keeps_state:
            self.isolation.reset_attributes()
        with self.isolation.watching():
            out = call(self.predictor, self.native(x), extras)
        self.differentiable = isinstance(out, Tensor)
        outputs = self.kind.arranged(as_outputs(out, x, self.kind), x.shape[-1])
        self.n_positions = outputs.shape[2] if outputs.ndim == 3 else 1
        return outputs if self.columns is None else outputs[:, self.columns]

    def scores(self, outputs: Tensor) -> Tensor:
        """Turn outputs `(..., K)` into the numbers that metrics follow, such as probabilities."""
        return self.kind.scores(outputs, self.n_outputs)

    def log_odds(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the `target`'s log-odds from outputs `(..., N, K)`; of a real output, itself."""
        is_target = torch.arange(outputs.shape[-1], device=outputs.device) == target[:, None]
        return self.kind.log_odds(outputs, is_target, self.n_outputs)

    def outputs(self, batch: Batch, rows: int) -> Tensor:
        """Return the `(N, K)` outputs for the samples as they are, so many `rows` at a time."""
        parts = (batch[k : k + rows] for k in range(0, len(batch), rows))
        return self.kind.as_columns(torch.cat([self.raw(part.x, part) for part in parts]))

    def predict(self, batch: Batch) -> Tensor:
        """Return those outputs, and refuse any that a model of this kind cannot give."""
        out = self.outputs(batch, self.rows)
        require_finite(out, "the model's output", batch.ids)
        self.kind.check_outputs(out)
        return out

    def is_defined(self, batch: Batch) -> Tensor:
        """Tell which rows have an answer. A step in the padding has none."""
        if batch.output is None or batch.valid is None:
            return torch.ones_like(batch.ids, dtype=torch.bool)
        return self.kind.is_defined(batch.output, batch.lengths)

    def _targets(self, target: TensorLike, n: int, name: str = "target") -> Tensor:
        """Check a user's columns: one for all, for each of `n` samples, or for each row."""
        given, each = as_tensor(target), self.view.n_rows
        if given.shape == (n, each):
            given, n, each = given.flatten(), n * each, 1
        classes = whole_numbers(given, n, name).repeat_interleave(each).to(self.device)
        if (outside := (classes < 0) | (classes >= self.n_targets)).any():
            raise ValueError(
                f"{name}: expected classes 0..{self.n_targets - 1}, got {int(classes[outside][0])}"
            )
        return classes

    def inspect(self, first: Batch) -> None:
        """Learn from a pass which modules the model is made of, and what it returns."""
        batch_size = self.options.batch_size
        few = first[: min(2, batch_size or 2)]
        owner = getattr(self.predictor.model, "__self__", self.predictor.model)  # of a bound method
        known = [owner] if isinstance(owner, nn.Module) else []
        for module in known:
            self.isolation.adopt(module)
        self._follow_weights(known)
        with calls() as used:
            try:
                self.n_outputs = self.raw(few.x, few).shape[1]
            except (RuntimeError, ValueError):
                # Only now are a function's modules known; they may be elsewhere, or wider.
                if not self._follow_weights(list(used)):
                    raise
                self.n_outputs = self.raw(few.x, few).shape[1]
        if _outermost([*known, *used]) != known:
            with calls() as again:  # which leaves out those that each pass makes anew
                self.raw(few.x, few)
            known += [module for module in again if module in used]
        self.parts, self.n_targets = _outermost(known), self.kind.n_targets(self.n_outputs)
        self.rows = batch_size or rows_per_pass(first.x.shape[1], first.x.shape[2], self.device)
        # A recurrent layer starts many small operations, so it needs more rows to pay for them.
        if not batch_size and self.device.type == "cpu" and self.isolation.has_recurrence:
            self.wide_rows = 4 * self.rows

    def _follow_weights(self, modules: list[nn.Module]) -> bool:
        """Work where the weights are, in their precision; tell whether that is a change."""
        holder = nn.ModuleList(modules)
        tensors = itertools.chain(holder.parameters(), holder.buffers())
        weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if weight is None or (weight.device, weight.dtype) == (self.device, self.dtype):
            return False
        self.device, self.dtype = weight.device, weight.dtype
        return True

    def _extra(self, name: str, x: Tensor, batch: Batch) -> Any:
        value = batch.extras.get(name, batch.extras.get("length"))
        if value is None:  # a required length, for samples without padding
            return torch.full((len(x),), x.shape[-1], device=self.device)
        if not isinstance(value, Tensor):
            return value
        dtype = (self.dtype or x.dtype) if value.is_floating_point() else None
        return send(value, self.device).to(dtype, copy=True)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.children()}
    for module in list(inner.difference(modules)):  # such as a ModuleList, which is never called
        inner.update(module.modules())
    return [module for module in dict.fromkeys(modules) if module not in inner]
