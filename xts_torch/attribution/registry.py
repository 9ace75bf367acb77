"""The one registry of attribution methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tensor

Run = TypeVar("Run", bound=Callable[..., Tensor])
Batching = Literal["rows", "pairs", "alone", "batch_dependent"]
Check = Callable[[Mapping[str, Any], int, int], None]


@dataclass(frozen=True)
class Method:
    """A function `(inputs, **options) -> attributions`, and the facts about it.

    Attributes:
        captum_class: The class that also stands for it.
        batching: `rows`: as many samples as a pass has rows. `pairs`: half that, as each goes in
            with its baseline. `alone`: one by one, each with its own seed, so that random draws
            do not depend on the batch.
            `batch_dependent`: like `rows`, but the batch shapes the result.
        gradients: Whether it differentiates the model.
        baseline: Whether it reads the input's baseline.
        fill: Its baseline, unless the user chooses one.
        signed: Whether its sign means evidence for or against the target. That of a sensitivity
            does not.
        per_unit: Whether its map is a gradient, which shrinks as a channel's unit does.
        in_time: Whether it is tied to the time axis, and so cannot explain a spectrum.
        reference: Whether it knows nothing of what the model learned.
        needs_model: Whether it runs the model at all.
        precomputed: Whether its maps were made elsewhere, so that it cannot be run again.
        check: `check(options, n_channels, n_steps)` refuses what cannot work, before any work.
        custom: A user's own function, class or object, which may leave the model changed.
    """

    run: Callable[..., Tensor]
    captum_class: type | None = None
    batching: Batching = "rows"
    gradients: bool = False
    reference: bool = False
    check: Check | None = None
    custom: Any = None
    needs_model: bool = True
    precomputed: bool = False
    baseline: bool = True
    fill: str = "zero"
    signed: bool = True
    per_unit: bool = False
    in_time: bool = False

    def samples_per_call(self, rows: int) -> int:
        """Return how many samples to hand over at once."""
        return {"pairs": max(1, rows // 2), "alone": 1}.get(self.batching, rows)


METHODS: dict[str, Method] = {}


def method(captum_class: type | None = None, **facts: Any) -> Callable[[Run], Run]:
    """Declare a built-in method under its function's name. The `facts` are fields of `Method`."""

    def declare(run: Run) -> Run:
        METHODS[run.__name__] = Method(run, captum_class, **facts)
        return run

    return declare
