"""Damaged folders, and runs that share one."""

import itertools
import os
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest

import xts_torch as xt
from tests.helpers import ONE_SET, arguments, cnn, dataset, scores, start_python, write, write_ts
from xts_torch.cli import main
from xts_torch.study.plan import Study

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_pictures")]  # whole studies


def cut(name, end):
    return lambda cell: (cell / name).write_bytes((cell / name).read_bytes()[:end])


def cut_lines(folder):
    (folder / "scores.csv").write_text(
        "".join((folder / "scores.csv").read_text().splitlines(True)[:4])
    )


def rounded(cell):
    pd.read_csv(cell / "scores.csv").round(3).to_csv(cell / "scores.csv", index=False)


DAMAGE = {
    "no manifest": lambda cell: (cell / "manifest.json").unlink(),
    "half a manifest": cut("manifest.json", 90),
    "no scores": lambda cell: (cell / "scores.csv").unlink(),
    "lost rows": cut_lines,
    "half a row": cut("scores.csv", -15),
    "saved from a spreadsheet": rounded,
    "no weights": lambda cell: (cell / "weights.pt").unlink(),
    "half the weights": cut("weights.pt", -100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cell_is_made_again_and_loses_no_file(damage, monkeypatch):
    write(datasets=ONE_SET)
    assert main(arguments()) == 0
    whole, [cell] = scores(), Path("out/cells").iterdir()
    (cell / "notes.txt").write_text("mine")
    DAMAGE[damage](cell)
    monkeypatch.delattr("xts_torch.study.cells.train")
    write(datasets=ONE_SET, methods=["saliency", "random", "magnitude"])
    assert main(arguments()) == 0
    assert scores().query("method != 'magnitude'").reset_index(drop=True).equals(whole)
    assert xt.Results.load(cell).scores.equals(scores())
    assert (cell / "notes.txt").read_text() == "mine"


def test_a_whole_table_is_never_replaced_by_a_partial_one():
    write(datasets=ONE_SET, seeds=[0, 1])
    main(arguments())
    whole = Path("out/scores.csv").read_bytes()
    shutil.rmtree(min(Path("out/cells").iterdir()))
    assert main(["report", "out"]) == 0
    assert Path("out/scores.csv").read_bytes() == whole
    cut_lines(Path("out"))
    with pytest.raises(ValueError, match="`xts run` restores"):
        scores()
    assert main(["report", "out"]) == 0
    assert Path("out/scores.csv").read_bytes() == whole


def test_saved_results_that_lost_rows_are_refused():
    xt.compare(cnn(), dataset(), "random").save("out")
    cut_lines(Path("out"))
    with pytest.raises(ValueError, match="has 3 "):
        scores()


def killed_at(n_writes, work):
    """Run `work` in a child that dies, with no clearing up, before that write. Tell if it did."""
    if not (child := os.fork()):
        count = itertools.count()

        def dying(write):
            return lambda *given: os._exit(9) if next(count) == n_writes else write(*given)

        for name in ("replace", "rename"):
            setattr(Path, name, dying(getattr(Path, name)))
        try:
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def test_a_save_that_is_killed_leaves_the_old_results_or_the_new():
    old, new = (
        xt.compare(cnn(), dataset(), {"m": name}, "rma", keep_attributions=True)
        for name in ("random", "magnitude")
    )
    old.save("0")
    for n in itertools.count():
        shutil.copytree("0", out := f"{n + 1}")
        was_killed = killed_at(n, lambda out=out: new.save(out, overwrite=True))
        loaded = xt.Results.load(out)
        expected = old if n == 0 else new
        assert loaded.scores.equals(expected.scores)
        assert loaded.attributions["m"].equal(expected.attributions["m"])
        if not was_killed:
            break
    assert n > 3


TUNED = {"methods": [{"method": "occlusion", "tune": {"window": [1, 4]}}]}


@pytest.mark.parametrize(
    ("study", "flags", "other_job"),
    [
        (TUNED, (), None),
        (TUNED, ("--add", "magnitude"), None),
        ({"methods": "saliency", "seeds": [0, 1]}, ("--seeds", "0"), ("--seeds", "1")),
    ],
    ids=["tuning", "add", "two jobs"],
)
def test_a_run_that_is_killed_at_any_write_ends_with_the_same_scores(
    study, flags, other_job, monkeypatch
):
    monkeypatch.setattr("xts_torch.study.cells.render", lambda *_: b"")  # pictures take long
    monkeypatch.setattr("xts_torch.study.cells.of_maps", lambda *_: {})
    monkeypatch.setattr("xts_torch.results.attributions.Examples.plot", lambda _: None)
    monkeypatch.setattr(xt.Results, "page", lambda *_: b"")
    write_ts("own.ts", dataset(20)["x"], [0, 1] * 10)
    files = {"own": {"train": "own.ts", "test": "own.ts"}}
    write(datasets=files, metrics="ds_zero", n_samples=4, training={"max_epochs": 1}, **study)

    def finish(out):
        for job in (flags,) if other_job is None else (other_job, flags):
            assert main(arguments(*job, out=out)) == 0
        return scores(out)

    Path("start").mkdir()
    if "--add" in flags:
        assert main(arguments(out="start")) == 0
    whole = finish(shutil.copytree("start", "whole"))
    for n in itertools.count():
        shutil.copytree("start", out := f"out{n}")
        if not killed_at(n, lambda out=out: main(arguments(*flags, out=out))):
            break
        assert finish(out).equals(whole)
    assert n > 8


def test_an_unwritable_folder_is_refused_before_training(capsys):
    write()
    Path("file").touch()
    assert main(arguments(out="file/out")) == 1
    assert capsys.readouterr().err.startswith("xts: cannot write to file/out")


def test_three_runs_with_overlapping_seeds_one_of_them_killed():
    write(datasets=ONE_SET, seeds=[0, 1])
    selections = ["0 1", "1 0", "0"]
    victim, *others = (
        start_python("-m", "xts_torch", *arguments("--seeds", *s.split())) for s in selections
    )
    for line in victim.stderr:  # until it holds a cell, or finds them all taken
        if "started" in line:
            time.sleep(0.05)
            break
    victim.kill()
    for process in (victim, *others):
        _, err = process.communicate(timeout=200)
        assert process is victim or process.returncode == 0, err
    assert main(arguments(out="single")) == 0
    assert Path("out/scores.csv").read_bytes() == Path("single/scores.csv").read_bytes()


def test_a_preset_with_settings_needs_no_label():
    write(datasets=[{"preset": "cbf", "n_timesteps": 32}, "low_var"])
    assert {k: v.n_timesteps for k, v in Study.read(Path("study.yaml")).file.datasets.items()} == {
        "cbf": 32,
        "low_var": 200,
    }


@pytest.mark.parametrize(
    "methods",
    [
        {"a\rb": "saliency", "c\r\n": "random"},
        {"method": "saliency", "other": "random"},
        {"method": {"method": "saliency", "sign": "signed"}},
    ],
)
def test_awkward_labels_are_kept(methods):
    results = xt.compare(cnn(), dataset(), methods, "rma")
    results.save("out")
    assert scores().equals(results.scores)
    assert results.summary()["method"].tolist() == list(methods)


@pytest.mark.parametrize(("stopped_at", "window"), [("seed 0", 2), ("seed 1", 30)])
def test_a_report_never_mixes_old_and_new_settings(stopped_at, window, monkeypatch):
    study = {"datasets": "cbf", "models": "mlp", "seeds": [0, 1], "metrics": "rma", "n_samples": 3}
    study |= {"splits": {"train": 9, "val": 3, "test": 3}, "training": {"max_epochs": 1}}
    xt.run_study(study | {"methods": [{"method": "occlusion", "window": 2}]}, "out")

    def interrupt(message):
        if f"{stopped_at}: started" in message:
            raise KeyboardInterrupt

    monkeypatch.setattr("xts_torch.study.runner._say", interrupt)
    with pytest.raises(KeyboardInterrupt):
        xt.run_study(study | {"methods": [{"method": "occlusion", "window": 30}]}, "out")
    assert main(["report", "out"]) == 0
    cells = xt.Results.load("out").settings["cells"]
    assert {cell["methods"]["occlusion"]["window"] for cell in cells} == {window}
