"""What `diagnose` returns, and how that is stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from xts_torch.core.files import atomic
from xts_torch.diagnosis.picture import plot_stored
from xts_torch.parts.base import Part
from xts_torch.plots.canvas import render
from xts_torch.plots.rendering import Block, Paragraph, Picture, as_html, as_page, as_text

CAPTION = "what the model relies on"
COLUMNS = ("class", "part", "share", "share_low", "share_high", "transfer", "removal")


@dataclass(frozen=True)
class Finding:
    """A part, and how far an answer rests on it.

    Each share is a difference: how much more often the model gives the answer when the part comes
    from a series with that answer, than when it comes from another. So whatever damage a swap does
    cancels. Under `compared_with`, the new series and the old ones take those two places.

    Attributes:
        target: The class, as the model's column. For a real output, 1 is above the median.
        region: The part.
        transfer: That difference among the series that did not have the answer: is the part
            enough? `low` and `high` are the ends of its 95% interval.
        removal: The same among the series that had the answer: is the part needed?
        share: The same among both, less the share of this class's earlier findings. The whole
            series has 1. A part that you named stands alone, so nothing is taken off.
        accuracy: The model's accuracy with the part shuffled among the series. Under
            `compared_with`, its accuracy on the new series with the old ones' part. It is NaN
            without labels. A real output has `r2` in its place.
    """

    target: int
    region: Part
    transfer: float
    low: float
    high: float
    removal: float
    share: float
    accuracy: float
    r2: float
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What a model relies on. Print it for a few sentences on each class.

    Attributes:
        findings: The first finding of each class, and then any later ones. Two classes share each
            finding, and the text tells it once.
        accuracy: The model's accuracy on the data; NaN without labels. A real output has `r2`.
        unexplained: For each class without a finding, a sentence that says why.
        notes: What else the text says, such as which parts could not be measured.
    """

    findings: list[Finding]
    accuracy: float
    r2: float
    unexplained: dict[int, str]
    notes: list[str]
    _account: list[str]  # the paragraphs before the notes
    _rows: list[dict[str, Any]]
    _draw: Callable[[], Figure] | None = field(default=None, compare=False)
    _stored_pictures: Mapping[str, bytes] = field(default_factory=dict, compare=False)

    def table(self) -> pd.DataFrame:
        """List each class and part that was measured, whether or not it is a finding.

        Returns:
            `class`, `part`, and the part's own `share`, `share_low`, `share_high`, `transfer`,
            `removal` and `accuracy` or `r2`; see `Finding`. They are NaN if the model gave no
            answer for the changed series.
        """
        return pd.DataFrame(self._rows, columns=None if self._rows else [*COLUMNS, "accuracy"])

    def plot(self) -> Figure:
        """Plot each measured part's share, and the found parts in series from both sides."""
        if self._stored_pictures:
            return plot_stored(list(self._stored_pictures.values()))
        if self._draw is None:
            raise ValueError(f"nothing to plot, since no part was measured. {self}")
        return self._draw()

    def report(self, path: str | Path) -> None:
        """Write a page that needs no other file. One that exists at `path` is replaced."""
        with atomic(Path(path)) as draft:
            draft.write_bytes(as_page(Path(path).stem, {"The model": self.blocks(self.pictures)}))

    @cached_property
    def pictures(self) -> dict[str, bytes]:
        """Internal: its PNG files, by caption."""
        return {CAPTION: render(self._draw(), "png")} if self._draw else {**self._stored_pictures}

    def blocks(self, pictures: Mapping[str, bytes], prefix: str = "") -> list[Block]:
        """Internal: return its part of a report, with those of the `pictures` that are its own."""
        leading = {finding.text for finding in self.findings}
        return [
            *(
                Paragraph(prefix + one, "lead" if one in leading else "plain")
                for one in self._account
            ),
            *(Paragraph(prefix + note) for note in self.notes),
            *(Picture(png, CAPTION) for name, png in pictures.items() if name.startswith(CAPTION)),
        ]

    @property
    def settings(self) -> dict[str, Any]:
        """Internal: all but the picture, as plain data."""
        findings = [_plain(vars(one)) | {"region": one.region.settings} for one in self.findings]
        return _plain({"accuracy": self.accuracy, "r2": self.r2}) | {
            "findings": findings,
            "unexplained": [*map(list, self.unexplained.items())],
            "notes": self.notes,
            "account": self._account,
            "table": [_plain(row) for row in self._rows],
        }

    @classmethod
    def from_settings(
        cls, stored: Mapping[str, Any], pictures: Mapping[str, bytes] | None = None
    ) -> "Diagnosis":
        """Internal: read what `settings` gave."""
        stored = _real(stored)
        return cls(
            [
                Finding(**_real({**one, "region": Part.from_settings(one["region"])}))
                for one in stored["findings"]
            ],
            stored["accuracy"],
            stored["r2"],
            dict(stored["unexplained"]),
            stored["notes"],
            stored["account"],
            [_real(row) for row in stored["table"]],
            None,
            {name: png for name, png in (pictures or {}).items() if name.startswith(CAPTION)},
        )

    def __repr__(self) -> str:
        return as_text({"": self.blocks({})})

    def _repr_html_(self) -> str:
        return as_html({"The model": self.blocks(self.pictures)})


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in values.items()}


def _real(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: math.nan if value is None else value for key, value in values.items()}
