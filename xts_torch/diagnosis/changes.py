"""Why the answers changed on new data: the new series, against the old ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import fisher_exact
from torch import Tensor

from xts_torch.core.tensors import HOST
from xts_torch.diagnosis import text
from xts_torch.diagnosis.account import Account, Told, diagnosis_of
from xts_torch.diagnosis.answers import Answered, NotMeasuredError
from xts_torch.diagnosis.measure import Question
from xts_torch.diagnosis.result import Diagnosis
from xts_torch.diagnosis.search import kinds_tried
from xts_torch.parts.base import Part

_BY_CHANCE = 0.05  # how often two samples of one population may seem to differ
# Receivers of each side. A share is divided by the growth, so a small growth needs more of them.
_FEWEST_RECEIVERS = 72
_MOST_RECEIVERS = 192


def changes(new: Answered, old: Answered, given: Sequence[Part] | None) -> Diagnosis:
    """Say which parts explain the answer whose rate grew most, or how far the `given` ones do."""
    both = Answered.join([new, old])
    boundary = old.boundary() if old.boundary().isfinite() else both.boundary()
    new_counts, old_counts = (side.counts(boundary) for side in (new, old))
    new_rates = new_counts / len(new)
    old_rates = old_counts / len(old)
    target = int((new_rates - old_rates).argmax())
    title = text.titles(old, float(boundary))[target]
    rates = float(new_rates[target]), float(old_rates[target])
    if not _has_grown(new_counts, old_counts, target):
        return diagnosis_of(new, [], [], [], {target: text.same_rates(title, *rates)}, "")

    is_new = torch.arange(len(both), device=HOST) < len(new)
    question = Question.between(both, target, boundary, is_new)
    n = min(_MOST_RECEIVERS, round(_FEWEST_RECEIVERS / (rates[0] - rates[1])))
    account = Account.of(question, given, n)
    performance = {part: _performance_with_old(part, new, old) for part in account.effects}
    sides = question.sides("the new series", "the old ones")

    def sentences(part: Part) -> str:
        said = text.cause(part, sides, account.effects[part].share, account.together.get(part))
        return said + text.undone(new, performance[part])

    findings = account.findings(performance, sentences)
    rows = account.rows(title, performance)
    why = text.nothing_found("this change", kinds_tried(both.series))
    return diagnosis_of(
        new,
        [text.rates(title, *rates)],
        [Told(account, findings, rows, ("the new series", "the old series"))],
        [],
        {target: why} if given is None and not findings else {},
        "the part's share in the change",
    )


def _has_grown(new_counts: Tensor, old_counts: Tensor, target: int) -> bool:
    """Use Fisher's exact test. Any of the answers might have been the one that grew most."""
    table = [
        [int(side[target]), int(side.sum() - side[target])] for side in (new_counts, old_counts)
    ]
    return bool(fisher_exact(np.array(table), "greater").pvalue * len(new_counts) < _BY_CHANCE)


def _performance_with_old(part: Part, new: Answered, old: Answered) -> float:
    """Return the accuracy or R² on the new series, once each has the part of a random old one."""
    if math.isnan(new.performance()):
        return math.nan
    sources = old[torch.randint(len(old), (len(new),), device=HOST)]
    try:
        outputs = new.rerun(part.move(new.series, sources.series), sources)
    except NotMeasuredError:
        return math.nan
    return float(new.merits(outputs).nanmean())
