"""The sentences of a diagnosis. Each says only what was measured."""

import math
from collections.abc import Mapping, Sequence

from xts_torch.core.names import Names, listed
from xts_torch.core.numbers import percent, rounded
from xts_torch.diagnosis.answers import FEWEST, Answered
from xts_torch.diagnosis.measure import Effect, Estimate, Rates
from xts_torch.diagnosis.search import LEAST
from xts_torch.parts.base import Part, Sides

INTERVALS = "The brackets hold 95% intervals."
_COMPARE = (
    "If its answers vary on other data, such as its training set, pass that as compared_with= to "
    "learn what differs."
)
_NOTICEABLE = 0.03  # a control below this is left out of the sentence
_MOST = 0.5  # the share from which an answer rests on a part, and not just partly


def titles(answered: Answered, boundary: float) -> list[str]:
    """Name each answer as a sentence does. A real output has two."""
    model = answered.model
    names = answered.series.names
    if model.kind.has_classes:
        return ['"{}"'.format(names.quoted_class(k).strip('"')) for k in range(model.n_targets)]
    ordered = answered.outputs[:, 0].sort().values
    middle = ordered[3 * len(ordered) // 5] - ordered[2 * len(ordered) // 5]
    edge = rounded(boundary, float(middle) / 10)
    return [f'"{edge} or less"', f'"above {edge}"']


def measure_name(answered: Answered) -> str:
    return "accuracy" if answered.model.kind.has_classes else "R²"


def performance(answered: Answered, n_series: int) -> list[str]:
    """Say how good the model is, if there are labels."""
    if math.isnan(value := answered.performance()):
        return []
    n_used = int((answered.is_fair & ~answered.labels.isnan()).sum())
    subset = f", on {n_used:,} of the {n_series:,} series" if n_used < n_series else ""
    return [f"The model's {measure_name(answered)} is {value:.2f}{subset}."]


def _interval(estimate: Estimate) -> str:
    low = math.floor(100 * estimate.low + 1e-6)
    high = math.ceil(100 * estimate.high - 1e-6)
    return f"{round(100 * estimate.value)}% [{low}, {high}]"


def _named(part: Part, sides: Sides) -> str:
    contrast = part.contrast(sides)
    return part.describe(sides.own.names) + (f": {contrast}." if contrast else ".")


def _transfer(rates: Rates, moving: str) -> str:
    if rates.control < _NOTICEABLE and rates.net.value >= 0:
        return f"{moving} gives this answer to {_interval(rates.net)} of other series."
    return (
        f"{moving} gives this answer to {percent(rates.moved)} of other series. As a control, "
        f"moving it in from a series without this answer gives {percent(rates.control)}. The "
        f"difference is {_interval(rates.net)}."
    )


def _removal(rates: Rates) -> str:
    if rates.control < _NOTICEABLE and rates.net.value >= 0:
        return f"Taking it out changes {percent(rates.net.value)} of these answers."
    return (
        f"Taking it out changes {percent(rates.moved)} of these answers, against "
        f"{percent(rates.control)} if it is only swapped among such series."
    )


def _change(before: float, after: float, with_start: bool) -> str:
    old = f"{before:.2f}"
    new = f"{after:.2f}"
    if old == new:
        return f"stays at {old}"
    return (
        f"{'falls' if after < before else 'rises'}{f' from {old}' if with_start else ''} to {new}"
    )


def reliance(
    title: str, part: Part, sides: Sides, effect: Effect, together: Effect | None = None
) -> str:
    """Say how far an answer rests on a part. A later finding comes `together` with the earlier."""
    share = effect.share
    if together is not None:
        both = _transfer(together.transfer, "Moving that in as well")
        return f"The answer {title} also rests on {_named(part, sides)} {both}"
    if share.low > 0:
        verb = "rests" if share.value >= _MOST else "partly rests"
        verb = verb if share.value >= LEAST else "slightly rests"
        opening = f"The answer {title} {verb} on {_named(part, sides)}"
    else:
        name = part.describe(sides.own.names)
        opening = f"Nothing here shows that the answer {title} rests on {name}."
    return " ".join(
        [opening, _transfer(effect.transfer, "Moving that in"), _removal(effect.removal)]
    )


def shuffled(answered: Answered, after: float) -> str:
    """Say what is left of the accuracy, if there are labels."""
    if math.isnan(after):
        return ""
    change = _change(answered.performance(), after, with_start=False)
    return f" With this part shuffled among the series, {measure_name(answered)} {change}."


def answers(titles: list[str]) -> str:
    return f"the answer{'s' if len(titles) > 1 else ''} {listed(titles)}"


def nothing_found(subject: str, kinds: Sequence[str]) -> str:
    return (
        f"No part that we tried stands out as the reason for {subject}. We tried "
        f"{listed(list(kinds))}. The model may use much of a series at once, or something that we "
        "did not try."
    )


def too_few(title: str, count: int) -> str:
    if not count:
        return f"The model gives no series the answer {title}."
    verb = "gets" if count == 1 else "get"
    return f"Only {count} series {verb} the answer {title}, and it takes {FEWEST} to say why."


def one_answer(answered: Answered, title: str, count: int, all_are_rare: bool) -> str:
    """Say why no answer has enough series on both sides."""
    if all_are_rare:
        return f"No answer is given to {FEWEST} series, and it takes that many to say why."
    if not answered.model.kind.has_classes and count == len(answered):
        return f"The model gives all series the output {answered.outputs[0, 0]:.6g}. {_COMPARE}"
    if count == len(answered):
        return f"The model answers {title} for all series that we tried. {_COMPARE}"
    others = f"all but {len(answered) - count} of the series"
    return (
        f"The model answers {title} for {others} that we tried. It takes {FEWEST} series with "
        f"another answer to say why. {_COMPARE}"
    )


def rates(title: str, new: float, old: float) -> str:
    return (
        f"The model answers {title} for {percent(new)} of the new series, and for "
        f"{percent(old)} of the old ones."
    )


def same_rates(title: str, new: float, old: float) -> str:
    return (
        f"{rates(title, new, old)} No answer's rate differs by more than chance would explain. "
        "This test cannot see errors that leave the rates as they were."
    )


def cause(part: Part, sides: Sides, share: Estimate, together: Effect | None) -> str:
    """Say how much of a change in the answers a part explains."""
    name = part.describe(sides.own.names)
    contrast = part.contrast(sides)
    subject = f"A difference in {name}"
    if together is not None:
        claim = f"Together with {name}, that explains {_interval(together.share)} of the change"
    elif share.low > 0:
        claim = f"{subject} explains {_interval(share)} of that"
    else:
        claim = f"Nothing here shows that {name} explains that, with a share of {_interval(share)}"
    return claim + (f": {contrast}." if contrast else ".")


def undone(answered: Answered, after: float) -> str:
    """Say how good the model is on the new series, once they have the old series' part."""
    if math.isnan(after):
        return ""
    change = _change(answered.performance(), after, with_start=True)
    return (
        f" With this part taken from the old series, {measure_name(answered)} on the new ones "
        f"{change}."
    )


def unmeasured(failures: Mapping[Part, str], names: Names) -> list[str]:
    """Say which parts the model gave no answer for."""
    by_reason: dict[str, list[str]] = {}
    for part, why in failures.items():
        by_reason.setdefault(why, []).append(part.describe(names))
    return [
        f"We could not measure {listed(parts)}: the model {why} for the changed series."
        for why, parts in by_reason.items()
    ]


def reordered(new: Names, old: Names) -> list[str]:
    if new.channel_order(old, "compared_with") is None:
        return []
    return [
        "The old series list their channels in another order, and were given to the model in the "
        "order of the new ones. If it was trained on the old order, put the new series in that."
    ]


def partly_searched(failure: str) -> list[str]:
    if not failure:
        return []
    return [f"The search had to leave out some parts, for which the model {failure}."]


def constant(parts: Sequence[Part], names: Names) -> list[str]:
    if not parts:
        return []
    return [
        f"These series hardly differ in {listed([part.describe(names) for part in parts])}. So "
        "this shows nothing about how the model would answer with other values there."
    ]


def further_inputs(answered: Answered) -> list[str]:
    if not answered.extras:
        return []
    return [f"The model also gets {listed([*answered.extras])}, which we did not move or test."]
