"""The shares of known parts, with no search and no text."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xts_torch.core.errors import warn
from xts_torch.diagnosis.answers import blocks, independent
from xts_torch.diagnosis.measure import Trial
from xts_torch.diagnosis.reliance import questions
from xts_torch.diagnosis.search import PROPERTIES
from xts_torch.parts import Part, Region
from xts_torch.parts.series import Series
from xts_torch.predict.donors import LARGEST_POOL
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.preparing import first_samples, prepared
from xts_torch.predict.processes import Processes
from xts_torch.predict.randomness import private_generators

_MOST_CHANNELS = 8
_FEWEST = 2  # series on each side of a question


def default_parts(series: Series | None = None) -> dict[str, Part]:
    """Return the four properties by name, and each channel of series that have a few."""
    named: dict[str, Part] = {kind.kind: kind() for kind in PROPERTIES}
    if series is not None and 1 < series.n_channels <= _MOST_CHANNELS:
        for k in range(series.n_channels):
            name = re.sub(r"[^\w.-]+", "_", series.names.of_channel(k))  # which any logger takes
            named[f"channel_{k}" if name in named else name] = Region([k])
    return named


def shares_of(
    given: Model,
    data: Any,
    parts: Mapping[str, Part] | None,
    options: Options,
    processes: Processes,
) -> dict[str, float]:
    """Return each part's share, averaged over the answers; nothing if there is only one answer.

    The ranks share out the parts. Each part meets the same series, whoever measures it.
    """
    size = options.n_samples or LARGEST_POOL
    first = first_samples(data, given, options)
    with prepared(given, first, options) as model, torch.no_grad():
        processes.copy_first_buffers(model.traits.parts)

        def own_shares() -> dict[str, float | None]:
            with private_generators(options.seed, model.device):
                answered = next(blocks(model, independent(data), first.layout, False, size))
                trials = [Trial(one, math.ceil(size / 2)) for one in questions(answered, _FEWEST)]
                chosen = (parts or default_parts(answered.series)) if trials else {}
                return {
                    name: _share(name, part, trials)
                    if k % processes.count == processes.rank
                    else None
                    for k, (name, part) in enumerate(chosen.items())
                }

        shards = processes.gather(own_shares, model.device)
    found = {name: share for shard in shards for name, share in shard.items() if share is not None}
    return {name: found[name] for name in shards[0]}


def _share(name: str, part: Part, trials: list[Trial]) -> float:
    try:
        part.require_fit(trials[0].question.answered.series)
        effects = [trial.effect([part]) for trial in trials]
    except Exception as error:  # a user's own function may fail, and that costs only its share
        warn("failed", f"the part {name} was not measured: {error}", name)
        return math.nan
    if why := max(effect.failure for effect in effects):
        warn("failed", f"the part {name} was not measured: the model {why}", name)
    return float(np.mean([effect.share.value for effect in effects]))
