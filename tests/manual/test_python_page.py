"""Check the signatures in the table of docs/python.md against the code."""

import annotationlib
import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from mcu_det.convert import convert
from mcu_det.evaluation import evaluate
from mcu_det.labeling.label import label_images
from mcu_det.models import load_model
from tests.support.manual import PAGES, find_inline_code
from tests.support.shapes import write_shapes_dataset

TABLE = "\n".join(re.findall(r"^\|.*", PAGES["python.md"], re.MULTILINE))
DOCUMENTED_CALLS = [span for span in find_inline_code(TABLE) if "(" in span]
# Classes that the table names without their module.
CLASS_MODULES = {"Firmware": "building.firmware"}


def resolve_callable(node):
    """Return the function or class for the expression `node`, checking the parameter names of each call in it."""
    match node:
        case ast.Call(func=function_node, args=arguments):
            function = resolve_callable(function_node)
            documented = [argument.id for argument in arguments if not isinstance(argument, ast.Constant)]
            actual = [name for name in inspect.signature(function).parameters if name != "self"]
            assert documented == actual[: len(documented)], ast.unparse(node)
            return function
        case ast.Attribute(value=ast.Call() as constructor_call, attr=method_name):
            return getattr(resolve_callable(constructor_call), method_name)
        case ast.Attribute(value=ast.Name(id=class_name)) if class_name in CLASS_MODULES:
            return pkgutil.resolve_name(f"mcu_det.{CLASS_MODULES[class_name]}:{ast.unparse(node)}")
        case _:
            module, _, name = ast.unparse(node).rpartition(".")
            return pkgutil.resolve_name(f"mcu_det.{module}:{name}")


def test_every_table_row_has_a_signature():
    header_row_count = 2
    assert len(DOCUMENTED_CALLS) >= len(TABLE.splitlines()) - header_row_count > 0


@pytest.mark.parametrize("call", DOCUMENTED_CALLS)
def test_documented_parameter_names_match_signature(call):
    assert callable(resolve_callable(ast.parse(call, mode="eval").body))


@pytest.mark.parametrize("call", DOCUMENTED_CALLS)
def test_documented_path_parameters_are_annotated_to_accept_str(call):
    function = resolve_callable(ast.parse(call, mode="eval").body)
    parameters = inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters.values()
    assert not [parameter.name for parameter in parameters if re.search(r"(?<!str \| )\bPath\b", str(parameter))]


def test_functions_accept_str_paths(patch_model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes_dataset(Path("shapes"), image_count=8)
    Path("labels.toml").write_text('labels = ["a", "b"]')

    convert(str(patch_model_file), "out", describe="labels.toml", estimate_speed=False)
    model = load_model("out", "labels.toml")

    assert model.description.labels == ["a", "b"]
    assert evaluate(model, "shapes", class_agnostic=True) == evaluate(model, Path("shapes"), class_agnostic=True)
    assert label_images("out", ["shapes"], "labels", describe="labels.toml").images
