import ast
import graphlib
import inspect
import operator
import re
import sys

import pytest

import xts_torch as xt
from tests.helpers import ROOT, run_python

# A row imports only rows above it.
ROWS = [
    "__init__",
    "core",
    "parts",
    "data",
    "synthetic",
    "generators",
    "predict",
    "engine",
    "attribution",
    "metrics",
    "models",
    "plots",
    "diagnosis",
    "results",
    "evaluation",
    "lightning",
    "study",
    "commands",
    "cli",
    "__main__",
]
APART = {"metrics": {"attribution"}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


SOURCES = list((ROOT / "xts_torch").rglob("*.py"))


def test_imports_run_one_way():
    for path in SOURCES:
        row = path.relative_to(ROOT / "xts_torch").parts[0].removesuffix(".py")
        allowed = set(ROWS[: ROWS.index(row) + 1]) - APART.get(row, set())
        used = {name[1] for name in imports(path) if name[0] == "xts_torch"}
        assert used - {"__version__"} <= allowed, path


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_no_modules_import_each_other():
    modules = {module_name(path): path for path in SOURCES}
    graph = {
        name: {".".join(parts[:end]) for parts in imports(path) for end in (-1, None)}
        & set(modules)
        for name, path in modules.items()
    }
    assert "xts_torch.synthetic.dataset" in graph["xts_torch.synthetic.builder"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_private_name_crosses_a_package():
    defined, used = {}, []
    for path in SOURCES:
        row = path.relative_to(ROOT / "xts_torch").parts[0]
        used += [(row, parts[-1]) for parts in imports(path) if parts[0] == "xts_torch"]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            name = next((getattr(node, k) for k in ("attr", "id", "name") if hasattr(node, k)), "")
            reads = isinstance(getattr(node, "ctx", None), ast.Load) or isinstance(node, ast.alias)
            if not reads:
                defined.setdefault(name, set()).add(row)
            elif isinstance(node, ast.Attribute):
                used.append((row, name))
    private = {(row, name) for row, name in used if re.match(r"_[a-zA-Z]", name)}
    assert ("synthetic", "_define") in private
    assert {(row, name) for row, name in private if row not in defined.get(name, {row})} == set()


def test_what_is_imported_is_declared():
    block = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )[1]
    used = {name[0] for path in SOURCES for name in imports(path)} - {
        "xts_torch",
        *sys.stdlib_module_names,
    }
    declared = {
        name.replace("-", "_").replace("pyyaml", "yaml") for name in re.findall(r'"([\w-]+)', block)
    }
    assert used == declared


def test_data_and_metrics_load_nothing_heavy():
    code = (
        "import sys, xts_torch as xt; data = xt.SyntheticTSDataset('cbf', 4); xt.models.FCN(1, 3); "
        "xt.metrics.auc_pr_score(data['X'], data); print(*sys.modules)"
    )
    loaded = set(run_python("-c", code)[0].split())
    assert "torch" in loaded
    assert not loaded & {"captum", "lightning", "torchmetrics", "matplotlib", "pandas", "scipy"}


@pytest.mark.parametrize("module", [xt, xt.metrics, xt.models, xt.parts])
def test_every_public_name_loads_and_is_listed(module):
    for name in module.__all__:
        assert getattr(module, name).__doc__
        assert name in dir(module)


@pytest.mark.parametrize(
    ("call", "keywords"),
    [
        ("RecordedTSDataset.from_file", "channels window missing sampling_rate"),
        ("RecordedTSDataset.from_frame", "mask classes normalization"),
        ("SyntheticTSDataset.from_yaml", "n_samples device"),
        ("assess", "metrics seed output"),
        ("AttributionCallback", "sign donors seed"),
        ("metrics.auc_pr_score", "normalize average scope lengths"),
        ("metrics.faithfulness", "perturbation donors target"),
    ],
)
def test_a_signature_shows_the_keywords(call, keywords):
    parameters = inspect.signature(operator.attrgetter(call)(xt)).parameters
    assert set(keywords.split()) <= set(parameters)
    assert not any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def test_help_describes_the_keywords_that_metrics_share():
    assert "scope: " in xt.metrics.pointing_game.__doc__
    assert "n_donors: " in xt.metrics.degradation_score.__doc__
    assert "`normalize`" in xt.metrics.AUCPR.__doc__
