"""Shipped files, saved again in the ways that people do."""

import functools
import re
from pathlib import Path

import pytest

import xts_torch as xt
from xts_torch.study.datasets import load_source, shipped_files
from xts_torch.study.plan import Study

every_file = pytest.mark.parametrize("path", shipped_files().values(), ids=shipped_files())

SAME = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: f"# Größe, 振幅, пик\n{text}".encode(),
    "blank lines": lambda text: text.replace("\n", "  \n\n").encode(),
    "quoted numbers": lambda text: re.sub(
        r"(?<=[ \[])(\d[\d.e-]*)(?=[,}\]\n ])", r'"\1"', text
    ).encode(),
    "letter case": lambda text: re.sub(
        r"(?<=: )[a-z_]+", lambda word: word[0].title().replace("Zs", "ZS"), text
    ).encode(),
    "upper-case keys": lambda text: re.sub(
        r"\b(classes|function|params|n_timesteps|datasets|methods|method|sigma|preset):",
        lambda key: key[0].upper(),
        text,
    ).encode(),
    "tabs after colons": lambda text: text.replace(": ", ":\t").encode(),
}
REFUSED = {
    "not tabs": lambda text: text.replace("\n  ", "\n\t").encode(),
    "the file is empty": lambda text: b"",
    "save it as UTF-8": lambda text: f"# Größe\n{text}".encode("cp1252"),
}


@functools.cache
def meaning_of_shipped(path):
    return meaning(path)


def meaning(path):
    datasets = {name: builder.to_config() for name, builder in load_source(str(path)).items()}
    if path.stem in ("multivariate", "paper_examples"):
        return datasets
    study = Study.read(path)
    return datasets, [(cell, study.record(cell).settings) for cell in study.cells()[:2]]


def saved(path, change):
    copy = Path("données 数据", path.name)
    copy.parent.mkdir()
    copy.write_bytes(change(path.read_text()))
    return copy


@pytest.mark.parametrize("name", ["quickstart", "leaderboard_lags", "multivariate", "timex"])
@pytest.mark.parametrize("variant", SAME)
@pytest.mark.slow
def test_the_meaning_stays(name, variant):
    path = shipped_files()[name]
    assert meaning(saved(path, SAME[variant])) == meaning_of_shipped(path)


@every_file
@pytest.mark.parametrize("cause", REFUSED)
def test_or_the_message_names_the_cause(path, cause):
    with pytest.raises(xt.DefinitionError, match=f"{path.name}: .*{cause}"):
        meaning(saved(path, REFUSED[cause]))


@every_file
@pytest.mark.slow
def test_every_shipped_file_is_valid(path):
    assert meaning_of_shipped(path)
