import ast
import graphlib
import importlib
import inspect
import re
import sys

import pytest
from lightning.pytorch import Callback, LightningDataModule, LightningModule

import xts_torch as xt
from tests.helpers import FIXTURES, ROOT, run_python

# A row imports only rows above it.
ROWS = [
    "__init__",
    "support",
    "streams",
    "fills",
    "batch",
    "predict",
    "data",
    "donors",
    "generators",
    "attribution",
    "metrics",
    "models",
    "plots",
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
        assert {name[1] for name in imports(path) if name[0] == "xts_torch"} <= allowed, path


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_no_modules_import_each_other():
    modules = {module_name(path): path for path in SOURCES}
    graph = {
        name: {".".join(parts[:end]) for parts in imports(path) for end in (-1, None)}
        & set(modules)
        for name, path in modules.items()
    }
    assert "xts_torch.data.synthetic.dataset" in graph["xts_torch.data.synthetic.builder"]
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
    assert ("data", "_definition") in private
    assert {(row, name) for row, name in private if row not in defined.get(name, {row})} == set()


def test_public_functions_spell_out_their_keywords():
    for name in xt.metrics.__all__:
        if inspect.isfunction(function := getattr(xt.metrics, name)):
            kinds = {p.kind for p in inspect.signature(function).parameters.values()}
            assert inspect.Parameter.VAR_KEYWORD not in kinds, name
    assert "ties" in inspect.signature(xt.metrics.AUCPR).parameters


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


@pytest.mark.parametrize("module", [xt, xt.metrics, xt.models])
def test_every_public_name_loads_and_is_listed(module):
    for name in module.__all__:
        assert getattr(module, name).__doc__
        assert name in dir(module)


def public_callables():
    """Yield our functions, classes and methods, less the hooks that Lightning itself documents."""
    hooks = {*dir(Callback), *dir(LightningModule), *dir(LightningDataModule)} - {"forward", "to"}
    for module in (xt, xt.metrics, xt.models, xt.generators):
        for name in module.__all__:
            if callable(public := getattr(module, name)) and not name.endswith("Warning"):
                yield name, public
            for key, method in inspect.getmembers(public) if inspect.isclass(public) else ():
                ours = inspect.isroutine(method) and "xts_torch" in str(
                    getattr(method, "__module__", "")
                )
                if ours and key[0] != "_" and key not in {*hooks, "as_source"}:
                    yield f"{name}.{key}", method


def test_every_public_docstring_describes_each_argument_and_the_result():
    lacking = []
    for name, public in (found := dict(public_callables())).items():
        signature, text = inspect.signature(public), inspect.getdoc(public)
        for parameter in signature.parameters:
            described = re.search(rf"^ +\**{parameter}: \S", text, re.MULTILINE)
            if not (described or parameter == "self" or parameter.startswith("_")):
                lacking.append((name, parameter))
        returns = not inspect.isclass(public) and signature.return_annotation is not None
        if returns and "\nReturns:\n" not in text:
            lacking.append((name, "Returns"))
    assert {"compare", "Results.leaderboard", "generate_peak", "AUCPR.update"} < found.keys()
    assert lacking == []


def test_every_released_name_is_still_exported():
    for line in (FIXTURES / "public_names.txt").read_text(encoding="utf-8").split():
        module, _, name = line.rpartition(".")
        assert name in importlib.import_module(module).__all__, line
