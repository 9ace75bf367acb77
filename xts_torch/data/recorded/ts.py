"""The `.ts` format of the UCR and UEA archives: `@tag value` lines, `@data`, and a case a line."""

import re
import sys
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError
from xts_torch.data.recorded.labels import require_one_spelling, with_labels
from xts_torch.data.recorded.recording import (
    Recording,
    complete_series,
    end_to_end,
    lengths_before_nan,
)
from xts_torch.data.recorded.text import as_number, not_a_number, numbered_lines

# (time,value): a time may hold colons, and the value follows the last comma.
_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")
_PIECE = 2**20  # characters split at a time, so that a very long line takes little memory


def _header(lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    tags: dict[str, list[str]] = {}
    for _, line in lines:
        tag, *words = line.split(maxsplit=100_000)
        if tag.casefold() == "@data":
            return tags
        if tag.startswith("@"):
            tags[tag[1:].casefold()] = words
    raise DefinitionError("expected the line @data before the cases")


def _flag(tags: dict[str, list[str]], name: str) -> bool | None:
    if not tags.get(name):
        return None
    if (word := tags[name][0].casefold()) not in ("true", "false"):
        raise DefinitionError(f"@{name}: expected true or false, got {word!r}")
    return word == "true"


def _count(tags: dict[str, list[str]], *names: str) -> int | None:
    given = next((tags[name][0] for name in names if tags.get(name)), "")
    return int(given) if given.isdecimal() else None


def _read_channel(values: "array[float]", line: str, start: int, end: int, number: int) -> int:
    """Append the numbers in `line[start:end]`, and return how many there were."""
    before = len(values)
    while start < end:
        stop = line.find(",", start + _PIECE, end)
        piece = line[start : end if stop < 0 else stop]
        fields, start = piece.split(","), start + len(piece) + 1
        if stop < 0 and not fields[-1].strip():  # a trailing separator
            fields.pop()
        try:
            values.fromlist(list(map(float, fields)))
        except ValueError:
            for field in fields:
                if (value := as_number(field)) is None:
                    raise DefinitionError(f"line {number}: {not_a_number(field)}") from None
                values.append(value)
    return len(values) - before


def _read_channels(values: "array[float]", line: str, end: int, number: int) -> list[int]:
    counts, start = [], 0
    while (stop := line.find(":", start, end)) >= 0:
        counts.append(_read_channel(values, line, start, stop, number))
        start = stop + 1
    return [*counts, _read_channel(values, line, start, end, number)]


def _end(line: str, end: int, spare: str) -> int:
    """Return where `line[:end]` ends without its `spare` characters. Stripping would copy it."""
    while end and line[end - 1] in spare:
        end -= 1
    return end


def read_ts(path: Path, given: Sequence[Any] | None, missing: str) -> Recording:
    """Read a `.ts` file. `given` are the user's classes. Time stamps are dropped."""
    numbered = numbered_lines(path)
    tags = _header(numbered)
    classes, targets = _flag(tags, "classlabel"), _flag(tags, "targetlabel")
    labelled = classes or targets or (classes is None and targets is None)
    n_channels, equal = _count(tags, "dimensions", "dimension"), _flag(tags, "equallength")
    stamped, declared_labels = _flag(tags, "timestamps"), tags.get("classlabel", [])[1:]
    values, lengths, lines, labels = array("d"), array("q"), array("q"), []
    for number, line in numbered:
        if line[:80].lstrip().startswith(("#", "%")):
            continue
        line = _STAMPED.sub(r"\1", line) if "(" in line and stamped is not False else line
        end = _end(line, len(line), " \t\n:,")
        if labelled:
            colon = line.rfind(":", 0, end)
            label = line[colon + 1 : end].strip().strip("\"'") if colon >= 0 else ""
            if colon < 0 or ("," in label and label not in declared_labels):
                raise DefinitionError(
                    f"line {number}: expected a label after the last colon. Is the line cut short, "
                    "or has the label a decimal comma? Without labels, write @classLabel false"
                )
            labels.append(sys.intern(label))
            end = colon
        counts = _read_channels(values, line, end, number)
        n_channels = n_channels or len(counts)
        if len(counts) != n_channels or not min(counts):
            raise DefinitionError(
                f"line {number}: expected {n_channels} channel(s), got {np.count_nonzero(counts)}. "
                "Give every case all channels, with ? for each missing value"
            )
        expected = lengths[0] if equal and lengths else max(counts)
        if set(counts) != {expected}:
            raise DefinitionError(
                f"line {number}: expected {expected} steps in each channel, got {counts}. Write ? "
                "for a missing value; for cases of unequal length, @equalLength false"
            )
        lengths.append(counts[0])
        lines.append(number)
    if not lines:
        raise DefinitionError("there is no case after @data")

    flat, steps = np.frombuffer(values, np.float64), np.frombuffer(lengths, np.int64)
    declared = _count(tags, "serieslength")
    if declared and declared < steps[0] <= 2 * declared and not (flat[: steps[0]] % 1).any():
        raise DefinitionError(
            f"line {lines[0]}: {steps[0]} whole numbers, and @seriesLength is {declared}. Write "
            "decimal points, not commas; or correct that tag"
        )
    n_channels = n_channels or 1
    if not equal and steps.min() == steps.max():  # so the shorter cases may be padded with ?
        own = lengths_before_nan(x := flat.reshape(len(steps), n_channels, -1))
        steps = own if own.min() > 0 and own.max() == steps.max() else steps
        recording = Recording.of(end_to_end(x, steps), steps)
    else:
        cases = np.split(flat, steps.cumsum()[:-1] * n_channels)
        recording = Recording.of(np.hstack([case.reshape(n_channels, -1) for case in cases]), steps)

    def where(row: int) -> str:
        return f"line {lines[row]}"

    complete_series(recording, missing, where)
    wanted = [] if targets and given is None else given
    recording = with_labels(recording, labels or None, wanted, where, declared_labels)
    if labels and given is None and not declared_labels:
        require_one_spelling(recording.by_sample["y"], recording.names, where)
    return recording
