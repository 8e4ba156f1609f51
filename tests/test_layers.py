"""The package's layers, as docs/architecture.md has them."""

import ast
import graphlib
import sys

import pytest
from jobs import ROOT, passes

LEVELS = [
    {"base"},
    {"kernels", "layout"},
    {"init"},
    {"comm"},
    {"runtime", "slices"},
    {"gradients"},
    {"parameters"},
    {"attributes", "hf"},
    {"optim", "checkpoint"},
    {"torch", "jax"},
    {"hf.export"},
    {"hf.trainer"},
    {""},
    {"cli", "testing"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "shardparam").rglob("*.py")
}
WITH_PYTORCH = ("shardparam.hf.export", "shardparam.hf.trainer")
CHECKPOINT_LEVELS = [
    {"", "format.names", "format.tagged_json", "disk.system"},
    {"format", "disk", "contents"},
    {"reading"},
    {"writing", "tools"},
    {"series"},
]


def imports(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module for alias in node.names
            )


def layer(module, package, levels):
    """The level and the name of a module's layer in a package. A name covers all below it that has no own."""
    parts = module.removeprefix(package).removeprefix(".").split(".")
    names = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
    return next((level, name) for name in names for level, its in enumerate(levels) if name in its)


@pytest.mark.parametrize(("package", "levels"), [("shardparam", LEVELS), ("shardparam.checkpoint", CHECKPOINT_LEVELS)])
def test_a_layer_imports_only_from_those_before_it(package, levels):
    inside = {module for module in MODULES if f"{module}.".startswith(f"{package}.")}
    for module in inside:
        for other in inside.intersection(imports(module)):
            own, its = layer(module, package, levels), layer(other, package, levels)
            assert own == its or its[0] < own[0], (module, other)


def test_importing_the_package_and_hf_loads_no_other_framework():
    modules = ", ".join(m for m in MODULES if m.startswith("shardparam.hf.") and not m.startswith(WITH_PYTORCH))
    code = f"import sys, {modules}; print(sorted({{'torch', 'transformers', 'peft'}} & sys.modules.keys()))"
    assert passes([sys.executable, "-c", code]) == "[]\n"


def test_there_is_no_import_cycle():
    graph = {module: MODULES.keys() & imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_mpi_transport_imports_mpi4py():
    assert [m for m in MODULES if any(name.startswith("mpi4py") for name in imports(m))] == ["shardparam.runtime.mpi"]
