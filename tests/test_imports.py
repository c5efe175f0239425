"""Imports run one way: cli → bench, training, tasks, data → models, weights → layers → ops."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = {
    "errors": 0,
    "ops": 1,
    "layers": 2,
    "models": 3,
    "weights": 3,
    "bench": 4,
    "data": 4,
    "tasks": 4,
    "training": 4,
    "cli": 5,
}
# The lowest level that may import each library.
LIBRARIES = {"hydra": 5, "omegaconf": 5, "lightning": 4, "pytorch_lightning": 4, "torchmetrics": 4}


def imported_names(source):
    """Every dotted name that a source imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def violations(package, source):
    for name in imported_names(source):
        top, _, rest = name.partition(".")
        if top == "zoo":
            # What `zoo` itself exports comes from the models and weights.
            needed = LEVELS.get(rest.partition(".")[0], LEVELS["weights"])
        else:
            needed = LIBRARIES.get(top, 0)
        if needed > LEVELS[package] or top in ("", "tests"):
            yield name


def test_every_package_has_a_level():
    packages = {file.parent.name for file in ROOT.glob("zoo/*/__init__.py")} - {"configs"}
    assert packages <= LEVELS.keys()


@pytest.mark.parametrize("package", [name for name in LEVELS if name != "errors"])
def test_imports_run_one_way(package):
    files = sorted((ROOT / "zoo" / package).resolve().rglob("*.py"))
    assert files
    found = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in files
        for name in violations(package, file.read_text(encoding="utf-8"))
    ]
    assert not found


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("ops", "from zoo.layers import QRNN"),
        ("layers", "from zoo import models"),
        ("layers", "from zoo import create_model"),
        ("models", "def f():\n    import lightning.pytorch"),
        ("weights", "from ..data import images"),
        ("training", "from omegaconf import OmegaConf"),
        ("bench", "import zoo.cli.config"),
    ],
)
def test_a_wrong_import_is_found(package, source):
    assert list(violations(package, source))


def test_the_peers_do_not_use_our_layers():
    for file in ROOT.glob("zoo/bench/peers/*.py"):
        ours = [n for n in imported_names(file.read_text(encoding="utf-8")) if n.startswith("zoo")]
        assert all(name.startswith(("zoo.bench.peers.", "zoo.errors.")) for name in ours), file


@pytest.mark.slow
def test_a_model_loads_neither_lightning_nor_hydra():
    script = (
        "import sys, zoo; zoo.create_model('shufflenet', width=0.5); zoo.layers, zoo.ops;"
        f"print(sorted(sys.modules.keys() & {set(LIBRARIES)}))"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.strip() == "[]", run.stderr
