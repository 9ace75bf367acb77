"""Say why a model gave one series its answer, and what would change that."""

import dataclasses
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from matplotlib.figure import Figure
from pydantic import Field
from torch import Tensor

from xts_torch.attribution.adapter import parse_method
from xts_torch.core.batch import Batch
from xts_torch.core.errors import NotApplicableError, collect_warnings
from xts_torch.core.names import Names, listed
from xts_torch.core.schema import EntryReader, Positive, parse
from xts_torch.core.tensors import as_tensor
from xts_torch.data.reading import is_ours, layout_of, read, underlying
from xts_torch.evaluation.counterfactual import Goal, counterfactual, stretches_of
from xts_torch.plots.attributions import Traces, plot_traces
from xts_torch.plots.canvas import render
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model, precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import prepared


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
            goal = Goal.of(runner, pool, batch, towards)
            found = counterfactual(runner, pool, batch, goal, least)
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


def _explanation(
    model: PreparedModel,
    pool: DonorPool,
    batch: Batch,
    maps: Tensor,
    goal: Goal,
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
