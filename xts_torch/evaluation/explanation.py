"""Say why a model gave one series its answer, and what would change that."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import torch
from matplotlib.figure import Figure
from pydantic import Field
from scipy.special import logit
from torch import Tensor

from xts_torch.attribution.adapter import parse_method
from xts_torch.core.batch import Batch
from xts_torch.core.boxes import box_points, halves, whole_box
from xts_torch.core.errors import NotApplicableError, collect_warnings
from xts_torch.core.names import Names, listed
from xts_torch.core.schema import EntryReader, Number, Positive, parse
from xts_torch.core.tensors import as_tensor
from xts_torch.data.reading import is_ours, layout_of, read, underlying
from xts_torch.plots.attributions import Traces, plot_traces
from xts_torch.plots.canvas import render
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool, distances, stretched
from xts_torch.predict.labels import places_among
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model, precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import prepared

_N_NEAREST = 6
_MOST_PASSES = 300  # for each of those


def stretches_of(changed: Tensor) -> Tensor:
    """Return each run of marked steps in `(C, T)` as a box."""
    edges = torch.nn.functional.pad(changed.int(), (1, 1)).diff().nonzero().reshape(-1, 4)
    channel, start, _, stop = edges.unbind(1)
    return torch.stack([channel, channel + 1, start, stop], 1)


def _least_gap(changed: Tensor) -> float:
    """Return how many points must be saved, for one more stretch to be worth it."""
    return max(3, changed.shape[1] / 32)


def cost(changed: Tensor) -> float:
    """Count the changed points. Each stretch counts as some more."""
    return float(changed.sum()) + len(stretches_of(changed)) * _least_gap(changed)


@dataclass
class Search:
    """Starts from the whole other series, and gives back all that it can, from coarse to fine.

    Attributes:
        margin: For masks `(N, C, T)` of changed points, by how much each passes the goal.
    """

    margin: Callable[[Tensor], Tensor]
    changed: Tensor
    n_passes: int = field(default=0, init=False)

    def run(self) -> Tensor:
        """Return the points that stay changed."""
        boxes, n_steps = whole_box(self.changed)[None], self.changed.shape[1]
        while len(boxes := boxes[boxes[:, 1] - boxes[:, 0] > 1]):
            self._give_back(boxes := halves(boxes).flatten(0, 1))
            boxes = boxes[(box_points(boxes, self.changed) & self.changed).flatten(1).any(1)]
        size = n_steps
        while size > 1:
            size = -(-size // 2)
            while self._give_back(self._pieces(size)):
                pass
        return self.changed

    def _pieces(self, size: int) -> Tensor:
        """Return what may go: each stretch's ends, and in a coarse round what lies between."""
        pieces = []
        for channel, _, start, stop in stretches_of(self.changed).tolist():
            firsts = {start, max(start, stop - size)}
            if size >= _least_gap(self.changed):
                firsts.update(range(start + size, stop - size, size))
            pieces += [(channel, channel + 1, k, min(stop, k + size)) for k in sorted(firsts)]
        return torch.tensor(pieces, device="cpu").to(self.changed.device)

    def _give_back(self, boxes: Tensor) -> bool:
        """Try each box alone, and then the harmless ones together, the least needed first."""
        if self.n_passes + 2 * len(boxes) > _MOST_PASSES or not len(boxes):
            return False
        points = box_points(boxes, self.changed)
        alone = self._margins(self.changed & ~points)
        if not (n_harmless := int((alone >= 0).sum())):
            return False
        order = alone.argsort(descending=True, stable=True)[:n_harmless]
        trials = self.changed & (points[order].cumsum(0) == 0)
        holds = torch.cat([alone[order[:1]], self._margins(trials[1:])]) >= 0
        self.changed = trials[holds.nonzero()[-1, 0]]
        return True

    def _margins(self, masks: Tensor) -> Tensor:
        self.n_passes += len(masks)
        return self.margin(masks) if len(masks) else masks.new_zeros(0, dtype=torch.float32)


@dataclass(frozen=True, repr=False)
class Explanation:
    """One prediction, explained. Print it for its `text`. Its tensors are shaped like the series.

    Attributes:
        prediction: The class, as the model's column; or the real output.
        probability: Of that class; None for a real output.
        counterfactual: The series with a few stretches from another, so that the model's answer is
            `alternative`. `changed` marks them. All three are None if none was found.
        donors: The pool with the model's answers. As `donors=`, it saves the next call that work.
    """

    prediction: float
    probability: float | None
    attribution: Tensor
    counterfactual: Tensor | None
    changed: Tensor | None
    alternative: float | None
    text: str
    donors: DonorPool
    _traces: Traces
    _names: Names

    def plot(self) -> Figure:
        """Plot the channels that matter. Red speaks for the answer, and blue against it."""
        return plot_traces([self._traces], self._names, 6)

    def __repr__(self) -> str:
        return self.text

    def _repr_png_(self) -> bytes:
        return render(self.plot(), "png")


def explain(
    model: Model,
    x: Any,
    *,
    donors: Any,
    method: Any = None,
    towards: int | float | str | None = None,
    probability: float = 0.9,
    **how_to_run_the_model: Any,
) -> Explanation:
    """Explain one prediction with a map, and with a small change that gives another answer.

    Args:
        x: One series, `(C, T)` or `(T,)`, or one sample of a dataset. It needs no label.
        donors: Other series, such as the training set: a dataset or an array. Its names for the
            classes and channels are used. The `donors` of an earlier explanation also serve.
        method: One method, as `compare` takes it. By default `integrated_gradients_typical`, or
            `halving` if the model has no gradient.
        towards: The class that the counterfactual is to have, by name or by column; by default any
            other. For a real output, a value to pass; by default the donors' median.
        probability: What the model must give the new class. If it gives the other series less than
            that, as much is enough.
        **how_to_run_the_model: As for `diagnose`.

    Examples:
        >>> pool = torch.zeros(2, 1, 40)
        >>> pool[0, 0, 10:14] = 1
        >>> e = explain(lambda x: 9 * x[:, 0, 10:14].amin(1) - 4, pool[1], donors=pool)
        >>> e.prediction, e.alternative, e.changed.nonzero()[:, 1].tolist()
        (0, 1, [10, 11, 12, 13])
    """
    earlier = donors if isinstance(donors, DonorPool) else None
    donors = earlier.source if earlier else donors
    options = dataclasses.replace(Options.for_one_output(how_to_run_the_model), donors=donors)
    least = parse(Annotated[Positive, Field(le=1)], probability, "probability")
    sample = _one_sample(x, donors, options, model)
    with collect_warnings(), prepared(model, sample, options) as runner:
        runner = dataclasses.replace(
            runner, view=dataclasses.replace(runner.view, outputs=runner.view.outputs[:1])
        )
        pool = (earlier and earlier.reused(runner, sample)) or DonorPool(runner, None, sample)
        batch = pool.attach(runner.ask(sample), typical=True)
        if not runner.is_defined(batch).all():
            raise ValueError("outputs: this step lies in the series' padding")
        maps = _attribution(runner, batch, method)
        with torch.no_grad():
            goal = _Goal.of(runner, pool, batch, towards)
            found = _counterfactual(runner, pool, batch, goal, least)
            return _explanation(runner, pool, batch, maps, goal, found, sample)


def _one_sample(x: Any, donors: Any, options: Options, model: Model) -> Batch:
    """Read the series and its further inputs, in the donors' layout and under their names."""
    if isinstance(x, tuple) or (isinstance(x, list) and hasattr(x[0], "shape") and len(x[0].shape)):
        x = x[0]
    fields = {**x} if isinstance(x, Mapping) else {"x": x}
    series = as_tensor(fields.get("x", ()))
    series = series[0] if series.ndim == 3 and len(series) == 1 else series
    if series.ndim not in (1, 2) or not series.numel():
        raise ValueError(f"x: expected one series (C, T) or (T,), got {tuple(series.shape)}")
    is_array = not isinstance(fields["x"], Tensor)
    if is_array and series.dtype == torch.float64 and not precision_for(model):
        series = series.float()  # as a dataset gives it
    layout = layout_of(donors, options.data_format)
    data_format = layout.data_format if layout.declared or is_ours(donors) else None
    batch = read([fields | {"x": series}], [0], data_format, wanted=())
    return dataclasses.replace(batch, names=Names.of(underlying(donors)[0]))


def _attribution(model: PreparedModel, batch: Batch, method: Any) -> Tensor:
    if method is None:
        try:
            return _attribution(model, batch, "integrated_gradients_typical")
        except NotApplicableError:
            return _attribution(model, batch, "halving")
    found = EntryReader("method").parse(method, partial(parse_method, options=model.options))
    if len(found) > 1:
        raise ValueError("method: expected one")
    [(label, explainer)] = found.items()
    explainer = explainer.fitted(batch, model.view)
    maps = explainer.explain(model, batch)
    if explainer.unserved(maps, batch).any():
        raise explainer.why_unserved(label, model, batch)
    return explainer.as_returned(maps, batch, model)[0]


@dataclass(frozen=True)
class _Goal:
    """The `classes` that would do as another answer. A real output has two, at `boundary`."""

    classes: Tensor
    boundary: Tensor

    @classmethod
    def of(cls, model: PreparedModel, pool: DonorPool, batch: Batch, towards: Any) -> "_Goal":
        assert batch.clean is not None
        boundary = pool.boundary[(model.view.outputs or (0,))[0]]
        if not model.kind.has_classes and towards is not None:
            boundary = torch.full_like(boundary, parse(Number, towards, "towards"))
        own = model.kind.classes(batch.clean, boundary)
        columns = torch.arange(max(2, model.n_targets), device=own.device)
        if not model.kind.has_classes or towards is None:
            return cls(columns[columns != own], boundary)
        names = model.user_names().classes
        named = places_among([towards], names) if isinstance(towards, str) else None
        if not (place := named or places_among([towards], range(len(columns)))) or place[0] == own:
            known = ", ".join(
                map(str, [k for n, k in enumerate(names or range(len(columns))) if n != own])
            )
            raise ValueError(
                f"towards: expected another class than the answer ({known}), got {towards!r}"
            )
        return cls(columns[place], boundary)

    def rows_among(self, model: PreparedModel, outputs: Tensor) -> Tensor:
        """Return the rows of `(N, K)` that have a wanted answer."""
        classes = model.kind.classes(outputs, self.boundary)
        return (classes[:, None] == self.classes).any(1).nonzero()[:, 0]

    def describe(self, names: Names) -> str:
        return " or ".join(map(names.quoted_class, self.classes.tolist()))


def _counterfactual(
    model: PreparedModel, pool: DonorPool, batch: Batch, goal: _Goal, least: float
) -> Tensor | None:
    """Search from the nearest series that have a wanted answer, and return the best change."""
    if not len(rows := goal.rows_among(model, pool.outputs[(model.view.outputs or (0,))[0]])):
        return None
    outputs, length = BatchModel(model, batch), int(batch.lengths)
    series = stretched(pool.series[rows], batch.lengths.expand(len(rows)), batch.x.shape[-1])
    x, series = batch.x[0, :, :length], series[..., :length].to(batch.x)
    near = series[distances(series, x).argsort(stable=True)[: 3 * _N_NEAREST]]
    # With this series' length and further inputs, another's answer may differ.
    answers = outputs.in_passes(near)

    def margin(other: Tensor, target: Tensor, level: float, masks: Tensor) -> Tensor:
        answer = outputs.in_passes(other.where(masks, x))
        lead = model.log_odds(answer, target.expand(len(masks))) - level
        lead = lead if model.kind.has_classes or target else -lead
        return lead.where(model.kind.classes(answer, goal.boundary) == target, -math.inf)

    found = []
    for row in goal.rows_among(model, answers)[:_N_NEAREST]:
        other, answer = near[row], answers[row, None]
        target, level = model.kind.classes(answer, goal.boundary), float(goal.boundary)
        if model.kind.has_classes:
            level = min(float(logit(least)), float(model.log_odds(answer, target)))
        reaches = partial(margin, other, target, level)
        changed = Search(reaches, torch.ones_like(x, dtype=torch.bool)).run() & (other != x)
        # Alone in its pass, as the user will run it, it may round to just below the goal.
        for mask in (changed, other != x):
            if reaches(mask[None]) >= -1e-5:
                found.append((-level, cost(mask), other.where(mask, x)))
                break
    return min(found, key=lambda one: one[:2])[2] if found else None


def _explanation(
    model: PreparedModel,
    pool: DonorPool,
    batch: Batch,
    maps: Tensor,
    goal: _Goal,
    found: Tensor | None,
    sample: Batch,
) -> Explanation:
    assert batch.clean is not None
    names, length, has_classes = model.user_names(), int(batch.lengths), model.kind.has_classes
    x = batch.x[0, :, :length]

    def answer(outputs: Tensor) -> tuple[float, float | None, str]:
        value = model.kind.predictions(outputs).item()
        if not has_classes:
            return value, None, f"{value:.4g}"
        chance = model.scores(outputs)[0, int(value)].item()
        return value, chance, f"{names.quoted_class(int(value))} ({chance:.2f})"

    def as_given(series: Tensor, padding: Tensor | float) -> Tensor:
        whole = sample.layout.from_standard(batch.padded(series[None], padding))
        return whole[0].to(sample.x.device)

    prediction, chance, said = answer(batch.clean)
    title = f"The answer is {said}."
    if model.view.outputs:
        unit = "step" if has_classes else "horizon"
        title = f"The answer for {unit} {model.view.outputs[0]} is {said}."
    change: tuple[Tensor | None, Tensor | None, float | None] = None, None, None
    if found is None:
        wanted = goal.describe(names) if has_classes else f"beyond {float(goal.boundary):.4g}"
        reason = f"no series among the donors makes the answer {wanted}"
        text = f"{title} No change was found, since {reason}."
    else:
        alternative, _, other = answer(BatchModel(model, batch).in_passes(found[None]))
        change = as_given(found, batch.x), as_given(found != x, False), alternative
        source = f" of {names.quoted_class(int(alternative))}" if has_classes else ""
        text = f"{title} {_change_in_words(found != x, names, source)}, the answer is {other}."
        title += f" With the green stretches it is {other}."
        found = found.cpu()
    traces = Traces(textwrap.fill(title, 90), x.cpu(), maps[:, :length].cpu(), found)
    return Explanation(prediction, chance, as_given(maps, 0), *change, text, pool, traces, names)


def _change_in_words(changed: Tensor, names: Names, source: str) -> str:
    boxes, share = stretches_of(changed).tolist(), changed.float().mean().item()
    if len(boxes) > 3:
        channels = sorted({box[0] for box in boxes})
        within = (
            names.quoted_channels(channels) if len(channels) <= 4 else f"{len(channels)} channels"
        )
        span = names.stretch(min(box[2] for box in boxes), max(box[3] for box in boxes))
        where = f"{len(boxes)} stretches of {within}, {span}"
    elif len(changed) > 1 or names.channels:
        places = [f"{names.quoted_channels([k])} {names.stretch(a, b)}" for k, _, a, b in boxes]
        where = listed(places)
    else:
        where = listed([f"the stretch {names.stretch(a, b)}" for _, _, a, b in boxes])
    those = "that stretch" if len(boxes) == 1 else "those stretches"
    amount = f"{share:.{0 if share > 0.01 else 2}%} of the points"
    return f"It rests on {where}. With {those} as in a similar series{source}, {amount}"
