"""What `diagnose` returns."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from xts_torch.core.files import atomic
from xts_torch.core.names import Names
from xts_torch.core.regions import Region
from xts_torch.plots.attributions import Contrast, plot_regions
from xts_torch.plots.canvas import render
from xts_torch.plots.rendering import Block, Paragraph, Picture, as_html, as_page, as_text
from xts_torch.results.storage import as_json

RELIES_ON = "what the model relies on, class"


@dataclass(frozen=True)
class Finding:
    """A region, and how well it carries a class.

    Attributes:
        target: The class, as the model's column. For a real output, 1 is above the median.
        transfer: The share of other series that get the class, once the region is swapped in from
            series of that class. `low` and `high` are the ends of its 95% interval.
        accuracy: The model's accuracy with the region shuffled among the series. It is NaN
            without labels.
    """

    target: int
    region: Region
    transfer: float
    low: float
    high: float
    accuracy: float
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What a model relies on. Print it for a few sentences on each class.

    Attributes:
        findings: The best finding of each class, the smallest region first; then any others.
        accuracy: The model's accuracy on the data; NaN without labels.
        unexplained: For each class without a finding, a sentence that says why.
    """

    findings: list[Finding]
    accuracy: float
    unexplained: dict[int, str]
    notes: list[str]
    _was_searched: bool = True
    _names: Names = field(default_factory=Names)
    _contrasts: dict[int, Contrast] = field(default_factory=dict)

    def plot(self) -> Figure:
        """Plot each class's best region in that class, and beside it in the other classes."""
        if not self._contrasts:
            raise ValueError("nothing to plot: there is no finding, or these results were loaded")
        return plot_regions(
            [self._contrasts[k] for k in dict.fromkeys(f.target for f in self.findings)],
            self._names,
        )

    def report(self, path: str | Path) -> None:
        """Write a page that needs no other file. One that exists at `path` is replaced."""
        with atomic(Path(path)) as draft:
            draft.write_bytes(as_page(Path(path).stem, {"The model": self.blocks(self.pictures)}))

    @cached_property
    def pictures(self) -> dict[str, bytes]:
        """Internal: a PNG for each class that has a finding."""
        return {
            f"{RELIES_ON} {k}": render(plot_regions([one], self._names), "png")
            for k, one in self._contrasts.items()
        }

    def blocks(self, pictures: Mapping[str, bytes], prefix: str = "") -> list[Block]:
        """Internal: return its part of a report."""
        blocks, shown = list[Block](), set[int]()
        if not math.isnan(self.accuracy):
            blocks.append(Paragraph(f"{prefix}The model's accuracy is {self.accuracy:.2f}."))
        for finding in self.findings:
            if finding.target not in shown or not self._was_searched:
                blocks.append(Paragraph(prefix + finding.text, "lead"))
            if finding.target not in shown and (
                png := pictures.get(f"{RELIES_ON} {finding.target}")
            ):
                blocks.append(Picture(png, finding.text))
            shown.add(finding.target)
        remarks = [*self.unexplained.values(), *self.notes]
        if self.findings:
            remarks.append("The brackets hold a 95% interval, which is wide if series are few.")
        return blocks + [Paragraph(prefix + text) for text in remarks]

    @property
    def settings(self) -> dict[str, Any]:
        """Internal: the findings as plain data."""
        findings = [dataclasses.asdict(f) | {"accuracy": _plain(f.accuracy)} for f in self.findings]
        texts = {"unexplained": [*self.unexplained.items()], "notes": self.notes}
        return dict(as_json({"findings": findings, "accuracy": _plain(self.accuracy), **texts}))

    @classmethod
    def from_settings(cls, stored: Mapping[str, Any]) -> "Diagnosis":
        """Internal: read what `settings` gave."""
        findings = [
            Finding(**f | {"region": Region(**f["region"]), "accuracy": _real(f["accuracy"])})
            for f in stored["findings"]
        ]
        return cls(
            findings, _real(stored["accuracy"]), dict(stored["unexplained"]), stored["notes"]
        )

    def __repr__(self) -> str:
        return as_text({"": self.blocks({})})

    def _repr_html_(self) -> str:
        return as_html({"The model": self.blocks(self.pictures)})


def _plain(value: float) -> float | None:
    return None if math.isnan(value) else value  # JSON has no NaN


def _real(value: float | None) -> float:
    return math.nan if value is None else value
