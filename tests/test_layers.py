"""The package's layers, as docs/architecture.md has them."""

import ast
import graphlib

from jobs import ROOT

LEVELS = [
    {"base"},
    {"kernels", "layout"},
    {"init"},
    {"comm"},
    {"runtime", "slices"},
    {"gradients"},
    {"parameters"},
    {"attributes"},
    {"optim", "checkpoint"},
    {"torch", "jax"},
    {""},
    {"cli", "testing"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "shardparam").rglob("*.py")
}


def imports(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module for alias in node.names
            )


def layer(module):
    return f"{module}.".split(".")[1]


def test_a_layer_imports_only_from_those_before_it():
    level = {name: k for k, names in enumerate(LEVELS) for name in names}
    for module in MODULES:
        for other in MODULES.keys() & imports(module):
            assert layer(other) == layer(module) or level[layer(other)] < level[layer(module)], (module, other)


def test_there_is_no_import_cycle():
    graph = {module: MODULES.keys() & imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_mpi_transport_imports_mpi4py():
    assert [m for m in MODULES if any(name.startswith("mpi4py") for name in imports(m))] == ["shardparam.runtime.mpi"]
