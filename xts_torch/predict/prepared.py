"""A user's model for the length of one public call."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from xts_torch.core.batch import Batch, Layout, with_amplitudes
from xts_torch.core.errors import is_out_of_memory
from xts_torch.core.names import Names
from xts_torch.core.tensors import TensorLike, as_tensor, require_finite, send, whole_numbers
from xts_torch.predict.isolation import Isolation
from xts_torch.predict.labels import Labelling
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import OutputKind
from xts_torch.predict.precision import WithoutAutocast
from xts_torch.predict.predictor import Predictor, as_outputs, call, unwrapped
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.reattaching import Reattached
from xts_torch.predict.traits import Traits
from xts_torch.predict.views import View

Value = TypeVar("Value")


def rows_per_pass(n_channels: int, n_steps: int, device: torch.device) -> int:
    """Choose how many series go through a model at once.

    A CPU is fastest while the activations fit its cache; a GPU needs far more to be kept busy.
    """
    steps = 9_600 if device.type == "cpu" else 2**17
    return max(2, min(steps // n_steps, 2**24 // (n_channels * n_steps)))


class GradientVerdict(NamedTuple):
    """Why a model's gradient cannot be used, if so; and whether it has to follow `detach`."""

    refusal: str = ""
    reattach: bool = False


@dataclass
class Notes:
    """What only the work itself shows.

    Attributes:
        gradient: The verdict, once a method has needed it. Later calls may share this list.
        most_rows: The cap on a pass, once memory has run out.
        plans: For incremental passes. They hold the present weights.
        stopped_by: Why edits took whole passes, if they did.
        fresh_weights: By seed, for an untrained copy.
    """

    gradient: list[GradientVerdict] = field(default_factory=list)
    most_rows: int = 2**62
    plans: dict[Any, Any] = field(default_factory=dict)
    ran_incrementally: bool = False
    stopped_by: str = ""
    fresh_weights: dict[int, list[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class PreparedModel:
    """An isolated model, which is run as its `traits` demand.

    Attributes:
        examples: A few samples of the data, on which it is tested.
        exists: False for the stand-in of `model=None`.
        may_widen: False if the user has set a cap on the rows of a pass.
    """

    predictor: Predictor
    isolation: Isolation
    options: Options
    examples: Batch
    traits: Traits
    view: View
    labelling: Labelling = field(default_factory=Labelling)
    notes: Notes = field(default_factory=Notes)
    exists: bool = True
    may_widen: bool = True

    def having(self, **traits: Any) -> "PreparedModel":
        """Return the same with those traits changed."""
        return dataclasses.replace(self, traits=dataclasses.replace(self.traits, **traits))

    @property
    def kind(self) -> OutputKind:
        return self.traits.kind

    @property
    def device(self) -> torch.device:
        return self.traits.device

    @property
    def dtype(self) -> torch.dtype | None:
        return self.traits.dtype

    @property
    def n_targets(self) -> int:
        """The columns that can be explained. A single logit gives two."""
        return self.kind.n_targets(self.traits.n_outputs)

    @property
    def layout(self) -> Layout:
        """The model's own."""
        stated = self.predictor.data_format
        return Layout.named(stated) if stated else self.examples.layout

    @property
    def names(self) -> Names:
        """Those of the data."""
        return self.examples.names

    @property
    def rows(self) -> int:
        """The cap on rows in one pass."""
        _, n_channels, n_steps = self.examples.x.shape
        usual = self.options.batch_size or rows_per_pass(n_channels, n_steps, self.device)
        return min(usual, self.notes.most_rows)

    def widened(self, rows: int) -> int:
        """Return the rows for a pass whose size shapes no result."""
        # A recurrent layer starts many small operations, so it needs more rows to pay for them.
        pays = self.isolation.has_recurrence and self.device.type == "cpu"
        is_free = self.may_widen and not self.options.batch_size and rows == self.rows
        return min(4 * rows if pays and is_free else rows, self.notes.most_rows)

    def within_memory(self, work: Callable[[], Value], rows: int) -> Value:
        """Return `work()`, whose passes have so many `rows`. Halve those until it fits."""
        while True:
            try:
                return work()
            except Exception as error:
                if (rows := min(rows, self.notes.most_rows)) == 1 or not is_out_of_memory(error):
                    raise
                self.notes.most_rows = rows // 2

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
        labels = self.labelling.read(y, names or self.names, self.kind)
        if self.exists:
            self.kind.check_labels(labels, self.n_targets)
        return labels

    def match_classes(self, y: Tensor, names: Names | None = None) -> None:
        """Learn from all `(n, k)` labels which column each means; refuse any that fit none."""
        if self.exists and self.kind.has_classes and not self.kind.has_positions:
            self.labelling.learn(y, self.kind, self.n_targets)
            self.labels(y, len(y), names)

    def user_names(self) -> Names:
        """Return what the user calls the model's classes and the channels."""
        options = self.options
        _, n_channels, n_steps = self.examples.x.shape
        names = self.labelling.named(self.names).replaced(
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
        for part in self.traits.parts:
            yield from unwrapped(part).named_modules()
            if unwrapped(part) is not part:
                yield from part.named_modules()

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
        if torch.is_grad_enabled():  # a graph would keep all the smaller passes in memory anyway
            return self._in_passes(x, batch, len(x))
        return self.within_memory(lambda: self._in_passes(x, batch, self.notes.most_rows), len(x))

    def _in_passes(self, x: Tensor, batch: Batch, size: int) -> Tensor:
        size = 1 if self.traits.mixes_rows else size
        if len(x) <= size:
            return self._one_pass(x, batch)
        passes = (slice(k, k + size) for k in range(0, len(x), size))
        return torch.cat([self._one_pass(x[rows], batch[rows]) for rows in passes])

    def _one_pass(self, x: Tensor, batch: Batch) -> Tensor:
        x = x if batch.signal is None else with_amplitudes(batch.signal, x, batch.lender)
        outputs = self.kind.arranged(as_outputs(self.answer(x, batch), x, self.kind), x.shape[-1])
        columns = self.labelling.columns
        return outputs if columns is None else outputs[:, columns]

    def answer(self, x: Tensor, batch: Batch) -> Any:
        """Return whatever the model returns for series in time. Every pass goes through here."""
        extras = {name: self._extra(name, x, batch) for name in self.traits.extras}
        series = self.native(x)
        self.isolation.forget_state()
        with ExitStack() as stack:
            stack.enter_context(self.isolation.watching())
            if self.traits.draws:
                stack.enter_context(private_generators(None, self.device))
            self._enter_modes(stack, series.requires_grad)
            return call(self.predictor, series, extras)

    @contextmanager
    def called_directly(self) -> Iterator[None]:
        """Keep the same promises while a user's own method calls the bare model."""
        with ExitStack() as stack:
            stack.enter_context(self.isolation.undoing())
            if self.traits.keeps_state and len(self.traits.parts) == 1:
                afresh = self.traits.parts[0].register_forward_pre_hook(
                    lambda *_: self.isolation.forget_state(), prepend=True
                )
                stack.enter_context(afresh)
            self._enter_modes(stack, follows_series=False)
            yield

    @property
    def reattaches(self) -> bool:
        """Whether a gradient has to follow what the model detaches."""
        return any(verdict.reattach for verdict in self.notes.gradient)

    def _enter_modes(self, stack: ExitStack, follows_series: bool) -> None:
        if self.traits.autocasts:
            stack.enter_context(WithoutAutocast(self.device))
        if follows_series and self.reattaches:
            stack.enter_context(Reattached())

    def scores(self, outputs: Tensor) -> Tensor:
        """Turn outputs `(..., K)` into the numbers that metrics follow, such as probabilities."""
        return self.kind.scores(outputs, self.traits.n_outputs)

    def log_odds(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the `target`'s log-odds from outputs `(..., N, K)`; of a real output, itself."""
        is_target = torch.arange(outputs.shape[-1], device=outputs.device) == target[:, None]
        return self.kind.log_odds(outputs, is_target, self.traits.n_outputs)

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
        each = self.view.n_rows
        if type(target) is int and 0 <= target < self.n_targets:
            return torch.full((n * each,), target, device=self.device)
        given = as_tensor(target)
        if given.shape == (n, each):
            given = given.flatten()
            n = n * each
            each = 1
        classes = whole_numbers(given, n, name).repeat_interleave(each).to(self.device)
        if (outside := (classes < 0) | (classes >= self.n_targets)).any():
            raise ValueError(
                f"{name}: expected classes 0..{self.n_targets - 1}, got {int(classes[outside][0])}"
            )
        return classes

    def _extra(self, name: str, x: Tensor, batch: Batch) -> Any:
        value = batch.extras.get(name, batch.extras.get("length"))
        if value is None:  # a required length, for samples without padding
            return torch.full((len(x),), x.shape[-1], device=self.device)
        if not isinstance(value, Tensor):
            return value
        dtype = (self.dtype or x.dtype) if value.is_floating_point() else None
        return send(value, self.device).to(dtype, copy=True)
