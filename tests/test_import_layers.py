"""Imports within hf_sfod run from higher layers to lower ones, without cycles."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Lowest first. A module belongs to the component with the longest matching name.
LAYERS = [
    ["utils", "errors", "options", "version", "structures", "box_ops", "nms", "augmentation", "run_record"],
    ["models", "data", "hub"],
    ["methods", "evaluation"],
    ["hub.card", "training", "reporting", "conversion", "exporting"],
    ["demo", "cli"],
]
LAYER_INDICES = {component: index for index, components in enumerate(LAYERS) for component in components}
FORBIDDEN_IMPORTS = {("reporting", "training"), ("models", "data"), ("data", "models")}


def get_component(module_name):
    """Return the entry of `LAYERS` for a dotted name relative to hf_sfod, or None if there is none."""
    components = [component for component in LAYER_INDICES if f"{module_name}.".startswith(f"{component}.")]
    return max(components, key=len, default=None)


def find_imported_names(source, package_name):
    """Yield every name that `source` imports from hf_sfod, at any depth, relative to hf_sfod."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base_parts = [package_name.rsplit(".", node.level - 1)[0]] if node.level else []
            names = [".".join(filter(None, [*base_parts, node.module, alias.name])) for alias in node.names]
        yield from (name.removeprefix("hf_sfod.") for name in names if name.split(".")[0] == "hf_sfod")


def find_import_edges():
    """Return the importing module and the imported name of each import. `hf_sfod/__init__.py` is above all layers."""
    edges = []
    for path in sorted(ROOT.glob("hf_sfod/**/*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        if parts != ("hf_sfod", "__init__"):
            edges += [
                (".".join(parts[1:]), name) for name in find_imported_names(path.read_bytes(), ".".join(parts[:-1]))
            ]
    return edges


def test_find_imported_names_resolves_relative_and_nested_imports():
    source = "import os, hf_sfod.cli\nfrom ..hub import card\ndef load():\n    from . import loading"
    assert list(find_imported_names(source, "hf_sfod.data")) == ["cli", "hub.card", "data.loading"]


def test_imports_do_not_point_to_a_higher_layer():
    violations = []
    for importer, imported in find_import_edges():
        components = (get_component(importer), get_component(imported))
        if None in components:
            violations.append(f"{importer} imports {imported}: one of them is in no layer")
        elif LAYER_INDICES[components[0]] < LAYER_INDICES[components[1]] or components in FORBIDDEN_IMPORTS:
            violations.append(f"{importer} imports {imported}")
    assert not violations, "\n".join(violations)


def test_components_have_no_import_cycle():
    sorter = graphlib.TopologicalSorter()
    for importer, imported in find_import_edges():
        if get_component(importer) != get_component(imported):
            sorter.add(get_component(importer), get_component(imported))
    order = list(sorter.static_order())  # raises CycleError, which lists the cycle
    assert order.index("models") < order.index("training") < order.index("cli")
