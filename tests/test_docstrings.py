"""In Jupyter, Shift+Tab is the manual, so each public docstring is complete and runs."""

import ast
import doctest
import inspect

import pytest

import dlviz
from tests.helpers import ROOT


def public_callables():
    """Yield each name in `dlviz.__all__`, and each public method that dlviz defines on one."""
    for name in dlviz.__all__:
        yield pytest.param(value := getattr(dlviz, name), id=name)
        for member, method in inspect.getmembers(value, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("dlviz.")
            if is_ours and not member.startswith("_"):
                yield pytest.param(method, id=f"{name}.{member}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_a_docstring_has_its_sections_and_its_example_runs(value, tmp_path, monkeypatch):
    text, signature = inspect.cleandoc(value.__doc__ or ""), inspect.signature(value)
    required = {"Example:"}
    if signature.parameters.keys() - {"self"}:
        required.add("Args:")
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        required.add("Returns:")
    assert required - set(text.splitlines()) == set()

    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, "doc", None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    failed, attempted = runner.run(example)
    assert attempted and not failed


def test_every_class_has_a_docstring():
    missing = [
        f"{path.relative_to(ROOT)}: {node.name}"
        for path in sorted((ROOT / "dlviz").rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert missing == []
