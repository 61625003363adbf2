"""A model file gets the modules beside it, whatever was loaded before."""

import importlib
import subprocess
import sys

import pytest

from shardplan import InputError
from shardplan.api import graph_of
from shardplan.frontend.user_code import build_function
from shardplan_service.batch_files import read_batch_file

MODEL = """import sys, pathlib, torch
{first}
class Model(torch.nn.Linear):
    def forward(self, x):
        import late
        return super().forward(x).sum() * late.SCALE
def build():
    return Model(WIDTH, 1, bias=False), (torch.ones(2, WIDTH),)
"""
PLACES = {
    "sizes.py": "from sizes import WIDTH",
    "parts/sizes.py": "from parts.sizes import WIDTH",
    "parts/__init__.py": "from parts import WIDTH",
    "lib/sizes.py": "sys.path.append(str(pathlib.Path(__file__).parent / 'lib')); from sizes import WIDTH",
}


def project(folder, width, place="sizes.py"):
    (folder / place).parent.mkdir(parents=True, exist_ok=True)
    (folder / place).write_text(f"WIDTH = {width}")
    (folder / "late.py").write_text(f"SCALE = {width}")
    (folder / "model.py").write_text(MODEL.format(first=PLACES[place]))
    return f"{folder}/model.py:build"


@pytest.mark.parametrize("place", PLACES)
def test_each_file_gets_its_own_siblings_as_they_are_now(tmp_path, place):
    for folder, width in (("a", 16), ("b", 32), ("a", 64)):
        assert graph_of(project(tmp_path / folder, width, place)).parameter_count == width
    assert not {"sizes", "parts", "late"} & sys.modules.keys()
    assert not any(entry.startswith(str(tmp_path)) for entry in sys.path)


def test_the_rows_of_a_batch_get_their_own(tmp_path):
    project(tmp_path / "a", 16), project(tmp_path / "b", 32)
    (tmp_path / "rows.csv").write_text("model,cluster\na/model.py:build,h100\nb/model.py:build,h100\n")
    graphs = [row["model"]["graph"] for row in read_batch_file(tmp_path / "rows.csv")["requests"]]
    assert [list(graph["parameters"][0]["shape"]) for graph in graphs] == [[1, 16], [1, 32]]


def test_the_callers_module_of_that_name_is_neither_used_nor_lost(tmp_path, monkeypatch):
    project(tmp_path / "caller", 8)
    monkeypatch.syspath_prepend(tmp_path / "caller")
    callers = importlib.import_module("sizes")
    try:
        assert graph_of(project(tmp_path / "a", 16)).parameter_count == 16
    finally:
        assert sys.modules.pop("sizes") is callers


def test_a_built_model_still_imports_its_siblings_but_the_next_file_does_not(tmp_path):
    project(tmp_path / "a", 16)
    model, inputs = build_function(tmp_path / "a" / "model.py", "build")
    assert model(*inputs).item() == pytest.approx(2 * 16 * model.weight.sum().item(), abs=1e-3)
    second = project(tmp_path / "b", 32)
    (tmp_path / "b" / "sizes.py").unlink()
    with pytest.raises(InputError, match="No module named 'sizes'"):
        graph_of(second)


def test_a_shared_module_gets_the_siblings_of_each_file(tmp_path, monkeypatch):
    (tmp_path / "between.py").write_text("from sizes import WIDTH")
    (tmp_path / "common.py").write_text("import importlib; WIDTH = importlib.import_module('between').WIDTH")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        for folder, width in (("a", 16), ("b", 32)):
            model = project(tmp_path / folder, width)
            (tmp_path / folder / "model.py").write_text(MODEL.format(first="from common import WIDTH"))
            assert graph_of(model).parameter_count == width
    finally:
        del sys.modules["common"], sys.modules["between"]


@pytest.mark.parametrize(
    "definition",
    [
        "torch.library.define('{0}::twice', '(Tensor x) -> Tensor')",
        "library = torch.library.Library('{0}', 'DEF'); library.define('twice(Tensor x) -> Tensor')",
    ],
)
def test_a_sibling_that_cannot_run_twice_serves_every_capture_and_the_caller(
    tmp_path, monkeypatch, definition
):
    model, name = project(tmp_path, 16), f"siblings{len(definition)}"
    (tmp_path / "sizes.py").write_text(f"import torch; {definition.format(name)}; WIDTH = 16")
    assert graph_of(model).parameter_count == graph_of(model).parameter_count == 16
    monkeypatch.syspath_prepend(tmp_path)  # as in a script that lies beside the model
    try:
        assert graph_of(model).parameter_count == importlib.import_module("sizes").WIDTH == 16
        (tmp_path / "sizes.py").write_text(f"import torch; {definition.format(name)}; WIDTH = 32")
        with pytest.raises(InputError, match=name):  # and not the plan of its old text
            graph_of(model)
    finally:
        del sys.modules["sizes"], sys.modules["late"]


def test_a_process_that_built_a_model_ends_quietly(tmp_path):
    code = (
        "import pathlib; from shardplan.frontend.sibling_modules import imports_beside\n"
        "with imports_beside(pathlib.Path('model.py'), until_next=True): pass"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True).stderr
        == b""
    )
