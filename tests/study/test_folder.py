"""Damaged folders, and runs that share one."""

import shutil
import time
from pathlib import Path

import pytest

import xts_torch as xt
from tests.helpers import (
    FIXTURES,
    ONE_SET,
    arguments,
    cnn,
    contents,
    dataset,
    scores,
    start_python,
    write,
)
from xts_torch.cli import main
from xts_torch.study.folder import StudyFolder
from xts_torch.study.plan import Study

pytestmark = pytest.mark.slow  # each test runs whole studies


def cut(name, end):
    return lambda cell: (cell / name).write_bytes((cell / name).read_bytes()[:end])


def cut_lines(folder):
    (folder / "scores.csv").write_text(
        "".join((folder / "scores.csv").read_text().splitlines(True)[:4])
    )


DAMAGE = {
    "manifest.json is missing": lambda cell: (cell / "manifest.json").unlink(),
    "not a manifest": cut("manifest.json", 90),
    "scores.csv is missing": lambda cell: (cell / "scores.csv").unlink(),
    "has 3 of its 54 rows": cut_lines,
    "not a score table": cut("scores.csv", -15),
    "weights.pt is cut short": cut("weights.pt", -100),
}
RELEASED = ["run", str(FIXTURES / "v1/study.yaml"), "--out", "out", "--device", "cpu"]


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_cell_of_the_first_release_is_refused_and_redone(message, capsys):
    shutil.copytree(FIXTURES / "v1/study", "out")
    [cell] = Path("out/cells").iterdir()
    DAMAGE[message](cell)
    before = contents("out")
    for folder in ("out", cell):
        with pytest.raises(ValueError, match=f"is damaged: .*{message}.*`xts run`"):
            xt.Results.load(folder)
    assert main(["report", "out"]) == 1
    assert contents("out") == before
    assert main([*RELEASED, "--dry-run"]) == main(RELEASED) == 0
    out, err = capsys.readouterr()
    assert "seed 1: damaged" in out
    assert err.count(message) == 2
    assert len(scores()) == 54


def test_a_whole_table_is_never_replaced_by_a_partial_one(capsys):
    write(datasets=ONE_SET, seeds=[0, 1])
    main(arguments())
    whole, (first, _) = Path("out/scores.csv").read_bytes(), sorted(Path("out/cells").iterdir())
    (first / "scores.csv").write_text((first / "scores.csv").read_text().replace(",0.", ",1.", 1))
    assert main(arguments("--seeds", "1")) == 1
    assert "values in scores.csv have changed" in capsys.readouterr().err
    shutil.rmtree(first)
    assert main(["report", "out"]) == 0
    assert Path("out/scores.csv").read_bytes() == whole

    assert main(arguments()) == 0
    cut_lines(Path("out"))
    with pytest.raises(ValueError, match="`xts report` joins them again"):
        scores()
    assert main(["report", "out"]) == 0
    assert Path("out/scores.csv").read_bytes() == whole


def test_saved_results_that_lost_rows_give_a_warning():
    xt.compare(cnn(), dataset(), "random").save("out")
    cut_lines(Path("out"))
    with pytest.warns(xt.ValidityWarning, match="has 3 rows, and 36 were saved"):
        scores()


def test_overwriting_a_selection_loses_nothing_else(capsys):
    write(datasets=ONE_SET, seeds=[0, 1])
    main(arguments())
    [other] = Path("out/cells").glob("*seed1*")
    before = sorted(contents(other).values())
    write(datasets=ONE_SET, seeds=[0, 1], training={"max_epochs": 1})
    assert main(arguments("--seeds", "0", "--overwrite")) == 0
    assert "seed 1 has other settings and was not selected" in capsys.readouterr().err
    assert sorted(contents("out/superseded").values()) == before
    assert set(scores()["seed"]) == {0}


def test_a_definition_that_contradicts_a_run_in_progress_is_refused(capsys):
    write(datasets={"a": {"preset": "cbf", "n_timesteps": 16}})
    running = Study(Path("study.yaml"))
    with StudyFolder(Path("out")).claimed(running, running.cells(), overwrite=False):
        write(datasets={"a": {"preset": "cbf", "n_timesteps": 12}})
        assert main(arguments("--seeds", "1", "--overwrite")) == 1
    assert (
        "another run is at work on a / fcn / seed 0 with other settings (definition)"
        in capsys.readouterr().err
    )


def test_an_unwritable_folder_is_refused_before_training(capsys):
    write()
    Path("file").touch()
    assert main(arguments(out="file/out")) == 1
    assert capsys.readouterr().err.startswith("xts: cannot write to file/out")


@pytest.mark.slow
def test_four_runs_with_overlapping_seeds_one_of_them_killed():
    write(datasets=ONE_SET, seeds=[0, 1, 2, 3])
    selections = ["0 1", "1 2 0", "2 3 1", "3 0"]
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
    assert {k: v.n_timesteps for k, v in Study(Path("study.yaml")).datasets.items()} == {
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
    results.scores.to_csv(
        "out/scores.csv", index=False, lineterminator="\n"
    )  # as format 1 wrote it
    assert scores().equals(results.scores)
