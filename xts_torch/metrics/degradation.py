"""The degradation score (Schulz et al., 2020), and the perturbation curves behind it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypedDict

import torch
from pydantic import Field
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.fills import Fill, broadcast_fill, fill_values, parse_fill
from xts_torch.isolation import isolated
from xts_torch.metrics.truth import MaskLike, Masks, require_match
from xts_torch.streams import Stream
from xts_torch.support.devices import rows_per_pass
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.indexing import to_steps
from xts_torch.support.inputs import as_float, as_mask, require_finite, sample_keys
from xts_torch.support.layout import Layout, TensorLike, as_tensor, standard
from xts_torch.support.network import Model, Network, Output
from xts_torch.support.schema import Count, Index, Integer, NonNegative, parse

Fraction = Annotated[NonNegative, Field(le=1)]


class PerturbationOptions(TypedDict, total=False):
    """The keywords of `degradation_score` and `perturbation_curves`.

    Attributes:
        target: The class to follow; by default the one predicted on the clean input.
        perturbation: A fill's name (default `zero`), a number, a tensor or a function of x.
        n_points, fraction: The number m of points to replace. By default each sample's mask size,
            or half the points without a mask.
        step_size: Evaluate every so many points, and m itself.
        output: `probabilities` for a model that ends in a softmax or a sigmoid.
        seed, sample_ids: They key the order of ties and the random fills. Ids default to 0..N-1.
        batch_size: The cap on rows in one forward pass. Scores do not depend on it.
        data_format: `channels_last` for `(N, T, C)`. A dataset brings its own.
    """

    target: TensorLike | None
    perturbation: Fill
    n_points: int | None
    fraction: float | None
    step_size: int
    output: Output
    seed: int
    sample_ids: TensorLike | None
    batch_size: int | None
    data_format: str | None


class PerturbationCurves(NamedTuple):
    """The target's probability as points are replaced. Fields are `(N, S)`; column 0 is clean.

    Attributes:
        morf: Most relevant points first. NaN past a sample's own last step.
        lerf: Least relevant points first.
        n_points: How many points are replaced at each step.
    """

    morf: Tensor
    lerf: Tensor
    n_points: Tensor


def degradation_score(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    average: Literal["macro", "per_sample"] | None = "macro",
    **options: Unpack[PerturbationOptions],
) -> Tensor:
    """Mean over i = 1..m of LeRF_i - MoRF_i; from -1 to 1, and NaN for m = 0.

    LeRF_i is the target's probability with the i least relevant points replaced, MoRF_i with the
    i most relevant. `PerturbationOptions` lists the keywords.

    >>> first_step = lambda x: x[:, 0, 0]
    >>> x, attributions = torch.tensor([[[9.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])
    >>> round(degradation_score(first_step, x, attributions).item(), 3)
    0.5
    """
    if average is not None:
        average = choose("average", average, ("macro", "per_sample"))  # type: ignore[assignment]
    scores = []
    for morf, lerf, n_points in _curves(model, x, attributions, mask, False, **options):
        gaps = (lerf - morf)[:, 1:].nan_to_num() * n_points.diff(dim=1)
        scores.append(gaps.sum(1) / n_points[:, -1])
    return torch.cat(scores).nanmean() if average == "macro" else torch.cat(scores)


def perturbation_curves(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    **options: Unpack[PerturbationOptions],
) -> PerturbationCurves:
    """Return the MoRF and LeRF curves behind `degradation_score`, step 0 included."""
    blocks = list(_curves(model, x, attributions, mask, True, **options))
    width = max(block.n_points.shape[1] for block in blocks)

    def widen(curve: Tensor) -> Tensor:
        last = curve[:, -1:].expand(-1, width - curve.shape[1])
        return torch.cat([curve, last * torch.nan if curve.is_floating_point() else last], 1)

    return PerturbationCurves(*(torch.cat(list(map(widen, c))) for c in zip(*blocks, strict=True)))


def budget(n_points: int | None, fraction: float | None, total: int) -> int | None:
    """Return the number of points to replace among `total`, if the user chose one."""
    if n_points is not None and fraction is not None:
        raise DefinitionError("expected n_points or fraction, got both")
    if fraction is not None:
        return to_steps(parse(Fraction, fraction, "fraction"), total)
    if n_points is not None and (n_points := parse(Index, n_points, "n_points")) > total:
        raise DefinitionError(f"expected at most the {total} points, got {n_points}", ("n_points",))
    return n_points


def _curves(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None,
    with_clean: bool,
    /,
    *,
    target: TensorLike | None = None,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Iterator[PerturbationCurves]:
    """Check the arguments, and yield the curves of one block of samples after another."""
    masks = None if mask is None else Masks(mask, data_format)
    data_format = data_format if masks is None else masks.data_format
    clean = as_float(as_tensor(x))
    layout = Layout.of(clean, data_format, "x")
    shape = layout.to_standard(clean).shape
    relevance = standard(attributions, data_format, "attributions")
    require_match("attributions", relevance.shape, "x", shape)
    if masks is not None:
        require_match("mask", (len(masks), *masks[:1].shape[1:]), "x", shape)
    if not len(clean):
        raise ValueError("x: expected at least one sample")

    network = Network(model, output)
    device = network.device_for(clean)
    ids = sample_keys(sample_ids, len(clean), device)
    require_finite(clean, "x", ids)
    require_finite(relevance, "attributions", ids)
    step_size, seed = parse(Count, step_size, "step_size"), parse(Integer, seed, "seed")
    cap = parse(Count | None, batch_size, "batch_size") or rows_per_pass(relevance, device)
    chosen = budget(n_points, fraction, shape[1] * shape[2])
    with located("perturbation"):
        fill = parse_fill(perturbation)

    def fill_for(rows: slice) -> Fill:
        if isinstance(fill, Tensor):
            return broadcast_fill(fill, clean)[rows]
        if fill == "background" and masks is not None and masks.truth is not None:
            return layout.from_standard(standard(masks.truth.background(rows), data_format, "twin"))
        return fill

    def budgets_for(rows: slice) -> Tensor:
        if chosen is None and masks is not None:
            return as_mask(masks[rows]).sum((1, 2)).to(device)
        return torch.full_like(ids[rows], shape[1] * shape[2] // 2 if chosen is None else chosen)

    with isolated(network, device, seed, grad=False):
        targets = network.targets(clean, target, ids, cap)
        if network.sums_to_one and network.kind == "logits":
            warnings.warn(
                "the model's outputs sum to 1, but are read as logits; pass output='probabilities'",
                stacklevel=1,
            )
        for first in range(0, len(clean), cap):
            rows = slice(first, first + cap)
            series, stream = clean[rows].to(device), Stream.for_rows(ids[rows], seed)
            values = fill_values(fill_for(rows), series, layout, stream.fork("fill"), seed)
            ranks = layout.from_standard(_ranks(relevance[rows].to(device), stream.fork("ties")))
            block = _Block(network, series, values, ranks, targets[rows], ids[rows])
            curves = block.curves(budgets_for(rows), step_size, cap, with_clean)
            yield PerturbationCurves(*(curve.to(clean.device) for curve in curves))


def _ranks(relevance: Tensor, stream: Stream) -> Tensor:
    """Return each point's place from the most relevant down, with ties in a seeded order."""
    flat = relevance.flatten(1)
    shuffle = stream.bits(flat.shape[1]).argsort(dim=1)
    comparable = flat.to(torch.uint8) if flat.dtype == torch.bool else flat
    order = comparable.gather(1, shuffle).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(flat.shape[1], device=flat.device, dtype=torch.int32).expand_as(flat)
    ranks = torch.empty_like(places).scatter_(1, shuffle.gather(1, order), places)
    return ranks.reshape(relevance.shape)


@dataclass(frozen=True)
class _Block:
    """A few samples; `x`, `fill` and `ranks` have the model's layout."""

    network: Network
    x: Tensor
    fill: Tensor
    ranks: Tensor
    target: Tensor
    ids: Tensor

    def curves(
        self, budgets: Tensor, step_size: int, cap: int, with_clean: bool
    ) -> PerturbationCurves:
        """Run the model on every real step of both orders, `cap` rows at a time."""
        n_steps = -(-int(budgets.max()) // step_size)
        grid = torch.arange(n_steps + 1, device=budgets.device) * step_size
        n_points = torch.minimum(grid, budgets[:, None])
        adds = n_points.diff(dim=1, prepend=n_points[:, :1]) > 0
        wanted = torch.stack([adds, adds])  # MoRF, LeRF
        wanted[0, :, 0] = with_clean
        order, sample, step = wanted.nonzero(as_tuple=True)

        # MoRF replaces the ranks below a cut and LeRF those from it on: x and fill swap places.
        count = n_points[sample, step]
        cut = count.where(order == 0, self.x[0].numel() - count).int()
        sides = torch.cat([self.fill, self.x])
        below, above = sample + order * len(self.x), sample + (1 - order) * len(self.x)
        passes = zip(
            *(c.split(cap) for c in (sample, cut, below, above, self.target[sample])), strict=True
        )
        found = [self._probabilities(sides, *columns) for columns in passes if len(columns[0])]

        values = torch.cat(found) if found else self.x.new_empty(0)
        require_finite(values, "the model's output", self.ids[sample])
        morf, lerf = values.new_full(wanted.shape, torch.nan).masked_scatter(wanted, values)
        lerf[:, 0] = morf[:, 0]
        return PerturbationCurves(morf, lerf, n_points)

    def _probabilities(
        self,
        sides: Tensor,
        sample: Tensor,
        cut: Tensor,
        below: Tensor,
        above: Tensor,
        target: Tensor,
    ) -> Tensor:
        is_below = self.ranks.index_select(0, sample) < cut.view(-1, *[1] * (self.x.ndim - 1))
        perturbed = torch.where(
            is_below, sides.index_select(0, below), sides.index_select(0, above)
        )
        return self.network.probabilities(perturbed).gather(1, target[:, None]).squeeze(1)
