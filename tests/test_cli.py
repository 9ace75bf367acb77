from pathlib import Path

import numpy as np
import pytest
import yaml

import xts_torch as xt
from tests.helpers import (
    BUILT_IN,
    METRIC_NAMES,
    ONE_SET,
    arguments,
    run_python,
    scores,
    task,
    write,
)
from xts_torch.attribution.registry import METHODS
from xts_torch.cli import main
from xts_torch.synthetic.presets import PRESETS


def test_list_shows_every_name(capsys):
    assert main(["list"]) == 0
    out = capsys.readouterr().out
    assert all(
        f"\n  {name}" in out
        for name in [*BUILT_IN, *PRESETS, *METHODS, *METRIC_NAMES, "resnet", "quickstart"]
    )
    assert "seasonal(period=10, amplitude=1.0, phase=0.0)" in out


def test_generate_writes_the_datasets_arrays_once(capsys):
    command = ["generate", "low_var", "--n-samples", "5", "--seed", "3", "--split", "test"]
    assert main(command) == 0
    data = xt.SyntheticTSDataset("low_var", 5, seed=3, split="test")
    with np.load("low_var.npz") as arrays:
        assert list(arrays) == ["X", "y", "mask"]
        assert all(np.array_equal(arrays[key], data[key]) for key in arrays)
    assert (main(command), main([*command, "--overwrite"])) == (1, 0)
    assert "low_var.npz exists" in capsys.readouterr().err


def test_an_interrupted_command_leaves_the_old_file_and_no_draft(monkeypatch, tmp_path):
    def interrupted(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    Path("cbf.npz").write_text("old")
    monkeypatch.setattr(np, "savez", interrupted)
    assert main(["generate", "cbf", "--overwrite"]) == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_plot_takes_presets_data_files_and_studies():
    for source in ("cbf", "multivariate", "quickstart"):
        assert main(["plot", source]) == 0
        assert Path(f"{source}.png").read_bytes().startswith(b"\x89PNG")


def test_audit_says_what_leaks_and_what_to_change(capsys):
    assert main(["audit", "leak_control"]) == 0
    leaky, clean = capsys.readouterr().out.split("\n\n")
    assert leaky.startswith("zscore\nLEAK")
    assert 'normalization="background"' in leaky
    assert clean.startswith("background\nNo leak found")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["plot", "amplitude_sin"], "nearest is 'amplitude_sine'"),
        (["plot", "missing.yaml"], "No such file"),
        (["plot", "bad.yaml"], "bad.yaml: task.classes[0].signals[0].params.amplitud: unknown"),
        (["plot", "paper_examples"], "--name"),
        (["plot", "cbf", "--out", "a.docx"], "not supported"),
        (["generate", "cbf", "--n-samples", "1000000000"], "GB"),
        (["run", "quickstart", "--device", "cuda:99"], "not available"),
        (["report", "."], "holds no study"),
    ],
)
def test_mistakes_are_one_line_and_a_failing_status(command, message, capsys, tmp_path):
    Path("bad.yaml").write_text(
        "task: {classes: [{id: 0, signals: [{function: peak, params: {amplitud: 1}}]}]}"
    )
    assert main(command) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


@pytest.mark.slow
def test_an_ascii_locale():
    Path("数据.yaml").write_text(
        yaml.safe_dump({"задача": task().to_config()}, allow_unicode=True), encoding="utf-8"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run_python("-m", "xts_torch", "generate", "数据.yaml", env=ascii_only)
    assert np.array_equal(np.load("数据.npz")["X"], xt.SyntheticTSDataset(task(), seed=0)["X"])


def test_a_study_prints_its_runtimes_in_milliseconds(capsys):
    write(datasets=ONE_SET, methods=["saliency"], metrics=["rma", "runtime"])
    assert main(arguments()) == 0
    table = capsys.readouterr().out.partition(" Runtime\n")[2]
    seconds = scores().query("method == 'saliency' and metric == 'runtime'")["value"].median()
    assert float(table.partition(" ms")[0].split()[-1]) == pytest.approx(1000 * seconds, abs=0.006)


def test_diagnose_and_explain_write_a_page_and_a_picture(capsys):
    x = np.random.default_rng(0).normal(size=(80, 1, 30))
    np.savez("own.npz", X=x, y=np.where(x[:, 0, 5] > 0, "up", "down"))
    Path("fifth_step.py").write_text("def load(): return lambda x: 9 * x[:, 0, 5]\n")
    shared = ["own.npz", "--model", "fifth_step:load"]
    assert main(["diagnose", *shared]) == main(["explain", *shared, "--sample", "3"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert out.count("rests on the stretch at step 5") == 2
    assert Path("own.html").read_text(encoding="utf-8").count("<img") == 1
    assert Path("own-3.png").read_bytes().startswith(b"\x89PNG")
    assert main(["diagnose", *shared]) == main(["explain", *shared, "--sample", "80"]) == 1
