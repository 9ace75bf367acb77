"""What an audit found, as `audit` returns it and a study stores it."""

import textwrap
from dataclasses import dataclass

SHORTCUT = 0.5


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. Print it for the verdict in words.

    Attributes:
        probe_accuracy: On held-out twins, with all classes equally common.
        interval: Its 99% interval.
        chance: One over the number of classes.
        leaks: Whether the whole interval lies above chance.
        explanation: The likely cause and its cure.
        model_accuracy, twin_accuracy: The model's accuracy on the samples and on their twins.
        shortcut: The best normalised average precision of the references `magnitude` and `energy`.
    """

    probe_accuracy: float
    interval: tuple[float, float]
    chance: float
    leaks: bool
    explanation: str
    model_accuracy: float | None = None
    twin_accuracy: float | None = None
    shortcut: float | None = None

    def __repr__(self) -> str:
        verdict = (
            "LEAK: the class can be told outside the mask." if self.leaks else "No leak found."
        )
        lines = [
            verdict,
            f"With the features removed, a probe names the class of {self.probe_accuracy:.1%} of "
            f"the series (99% interval {self.interval[0]:.1%} to {self.interval[1]:.1%}); "
            f"guessing gets {self.chance:.1%}.",
            self.explanation,
        ]
        lines += [shortcut_sentence(self.shortcut)]
        if self.model_accuracy is not None:
            lines.append(
                f"The model is right on {self.model_accuracy:.1%} of the samples, and on "
                f"{self.twin_accuracy:.1%} with the features removed."
            )
        return "\n".join(textwrap.fill(line, 88) for line in lines if line)


def shortcut_sentence(shortcut: float | None) -> str:
    """Say so if a map that never sees the model finds the mask."""
    if shortcut is None or not shortcut > SHORTCUT:
        return ""
    return (
        f"SHORTCUT: a map that never sees the model scores {shortcut:.2f} normalised average "
        "precision, so a high localisation score alone proves little. Compare with "
        "references=True, or add a decoy and read selectivity."
    )
