"""The sentences of an explanation: what the map shows, and what would change the answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from xts_torch.core.names import Names, listed
from xts_torch.core.numbers import percent
from xts_torch.evaluation.counterfactual import stretches_of

_MOST_NAMED = 3
_DENSE = 1.5  # times the mean; a point with less is not worth its place in a stretch
_BESIDE_PEAKS = 0.12  # likewise, times the share of a typical point that holds the map
_LEAST, _MOST = 0.08, 0.6  # shares of the map: of one stretch, and of all that are named


class Stretch(NamedTuple):
    """Some steps of one channel."""

    channel: int
    start: int
    stop: int


def _heaviest(values: np.ndarray) -> list[Stretch]:
    """Return the few stretches that hold more of a map `(C, T)` than their size would give them."""
    shares = np.abs(values) / np.abs(values).sum()
    # Two sharp peaks are not joined across the idle steps between them.
    excess = shares - max(_DENSE / shares.size, _BESIDE_PEAKS * np.square(shares).sum())
    found = []
    for _ in range(_MOST_NAMED):
        sums = np.pad(excess, ((0, 0), (1, 0))).cumsum(1)
        gains = sums - np.minimum.accumulate(sums, 1)
        channel, stop = map(int, np.unravel_index(gains.argmax(), gains.shape))
        start = int(sums[channel, : stop + 1].argmin())
        if shares[channel, start:stop].sum() < _LEAST:
            break
        found.append(Stretch(channel, start, stop))
        excess[channel, start:stop] = -1
    return sorted(found)


def _places(stretches: Sequence[Stretch], names: Names, n_channels: int) -> str:
    last = max(one.stop for one in stretches)
    spans = [names.stretch(start, stop, last) for _, start, stop in stretches]
    if n_channels == 1 and not names.channels:
        return f"the {'stretch' if len(spans) == 1 else 'stretches'} {listed(spans)}"
    channels = (names.quoted_channels([one.channel]) for one in stretches)
    return listed([f"{channel} {span}" for channel, span in zip(channels, spans, strict=True)])


def what_it_rests_on(attribution: Tensor, names: Names) -> str:
    """Say where most of a map `(C, T)` lies."""
    values = attribution.cpu().double().numpy()
    if not np.isfinite(values).all():
        return "There is no map, since no donor has another answer to compare this one with."
    if not values.any():
        return "The map is 0 everywhere, so it does not say what the answer rests on."
    heaviest = _heaviest(values)

    def share(stretches: Sequence[Stretch]) -> float:
        held = sum(np.abs(values[k, start:stop]).sum() for k, start, stop in stretches)
        return float(held / np.abs(values).sum())

    in_favour = [one for one in heaviest if values[one.channel, one.start : one.stop].sum() > 0]
    if share(heaviest) < _MOST or not in_favour:
        return (
            "What it rests on is spread out. The map does not single out a few stretches that "
            "speak for it."
        )
    verb = "holds" if len(in_favour) == 1 else "hold"
    where = _places(in_favour, names, len(values))
    words = f"It rests on {where}, which {verb} {percent(share(in_favour))} of the map."
    if against := [one for one in heaviest if one not in in_favour]:
        where = _places(against, names, len(values))
        words += f" Another {percent(share(against))} speaks against it, in {where}."
    return words


def what_changes_it(changed: Tensor, names: Names, source: str, answer: str) -> str:
    """Say which points `(C, T)` take the values of a donor, and what the answer then is."""
    stretches = [Stretch(k, start, stop) for k, _, start, stop in stretches_of(changed).tolist()]
    where = _places(stretches, names, len(changed))
    if len(stretches) > _MOST_NAMED:
        channels = sorted({one.channel for one in stretches})
        within = f" in {len(channels)} channels" if len(changed) > 1 else ""
        if len(channels) <= 4 and (len(changed) > 1 or names.channels):
            within = f" in {names.quoted_channels(channels)}"
        where = f"{len(stretches)} stretches{within}"
    amount = percent(float(changed.float().mean()))
    return (
        f"If {where} {'is' if len(stretches) == 1 else 'are'} taken from a similar series{source}, "
        f"the answer is {answer}. That changes {amount} of the points."
    )


def nothing_changes_it(wanted: str, n_tried: int) -> str:
    return (
        f"No change was found that makes the answer {wanted}. We tried {n_tried:,} donors in the "
        "place of this series, and none gave that answer."
    )
