"""A plug-in is loaded only when it is asked for, and a broken one says what to mend."""

import re
import sys

import numpy as np
import pytest
import tiny
from helpers import ROOT

import diffcheck
from diffcheck.plugin import Plugin
from diffcheck.running.registry import backends, find_backend
from diffcheck.suite.selection import chosen_backends

FEW = {"dtypes": "float32", "examples": 4}


def test_a_default_run_has_no_plugin(install):
    install("tiny", "tiny_plugin:Tiny")
    usual = chosen_backends(None, "cpu")
    assert "tiny" not in usual and "paddle" not in usual and "tiny_plugin" not in sys.modules
    assert chosen_backends("tiny", "cpu") == ["tiny"]
    assert chosen_backends(None, "cpu") == usual


def test_paddle_is_known_but_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, "diffcheck.backends.paddle", raising=False)
    monkeypatch.delitem(backends(), "paddle", raising=False)
    with pytest.raises(diffcheck.UsageError, match=r"paddle is not installed.*\[paddle\]"):
        find_backend("paddle")
    with pytest.raises(diffcheck.UsageError, match="Did you mean paddle"):
        find_backend("padle")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import absent_package", "of the package theirs-tiny. can't be loaded: ModuleNotFoundError"),
        ("raise SystemExit(0)", "can't be loaded: Exited"),
        ("X = 1", "defines no plug-in of that name"),
    ],
)
def test_one_that_does_not_load_fails_only_who_names_it(install, source, said):
    install("tiny", "their_plugin:X", source)
    with pytest.raises(diffcheck.UsageError, match=said):
        find_backend("tiny")
    assert diffcheck.check(np.abs, "abs", framework="numpy", **FEW).ok


def method(self, values):
    return values


def holding(x):
    return lambda y: x


def wide(x):
    return x


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ({"name": "torch"}, "torch is a built-in backend"),
        ({"name": "../x"}, "Use small letters"),
        ({"package": "absent_package"}, "there is no package absent_package"),
        ({"array_type": "Tensor"}, "array_type is no class"),
        ({"namespace": "tiny"}, "namespace is no module"),
        ({"refusals": "no"}, "refusals is no tuple"),
        ({"from_numpy": method}, "in from_numpy,.*without self"),
        ({"to_numpy": Plugin.to_numpy}, "it has no to_numpy"),
        ({"ops": {"sofmax": lambda x: x}}, "Did you mean softmax"),
        ({"ops": {"softmax": lambda x, dim: x}}, "missing a required argument: 'dim'.*may name axis"),
        ({"ops": {"reshape": lambda x: x}}, "shape has no default"),
        ({"ops": {"sin": tiny.sin}}, "Call it from a lambda"),
        ({"ops": {"sin": holding(object())}}, "it holds x, which a repro can't copy"),
        ({"ops": {"sin": lambda x: wide(x)}}, "the name wide, which a repro needs"),
        ({"optimizers": {"sgd": lambda lr: lr}}, "first parameter is not params"),
    ],
)
def test_a_wrong_definition(plugin, attributes, said):
    with pytest.raises(diffcheck.UsageError, match=said):
        type("Broken", (plugin,), {"name": "broken", "package": "tiny", "__module__": __name__} | attributes)
    assert "broken" not in backends()


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ({"to_numpy": lambda x: x.value}, "float32 raises AttributeError"),
        ({"to_numpy": lambda x: x.values.T}, "from_numpy and to_numpy turn"),
        ({"vjp": lambda function, inputs, upstream: (function(*inputs), upstream)}, r"not \[6, 10\]"),
        ({"vjp": lambda function, inputs, upstream: upstream}, "vjp must return two lists"),
        ({"vjp": lambda function, inputs, upstream: 1 / 0}, "raises ZeroDivisionError"),
    ],
)
def test_wrong_functions_are_not_taken_for_faults_of_the_framework(plugin, attributes, said):
    type("Broken", (plugin,), {"name": "broken", "package": "tiny", "__module__": __name__} | attributes)
    with pytest.raises(diffcheck.UsageError, match=f"The plug-in broken is broken: .*{said}"):
        diffcheck.check(tiny.sin, "sin", framework="broken", **FEW)


def test_it_runs_on_no_other_device(plugin):
    with pytest.raises(diffcheck.UsageError, match="tiny doesn't run on mps. Choose another device, or torch"):
        chosen_backends("tiny", "mps")


def test_an_array_type_that_no_backend_knows():
    said = "tiny.Tensor, an array type that no backend knows. Install or write a plug-in for tiny"
    with pytest.raises(diffcheck.UsageError, match=said):  # it would run on torch's tensors, too
        diffcheck.check(lambda x: x.relu(), "relu", **FEW)
    with pytest.raises(diffcheck.UsageError, match=said):
        diffcheck.check(tiny.sin, np.sin, inputs=(tiny.Tensor([1.0]),))
    wrapped = diffcheck.check(lambda x: tiny.sin(tiny.Tensor(x)).values, "sin", framework="numpy", **FEW)
    assert wrapped.ok


def test_the_tutorial_quotes_the_example():
    tutorial = (ROOT / "docs" / "backends.md").read_text().partition("## Writing a plug-in")[2]
    quoted = {line for code in re.findall(r"```py\n(.*?)```", tutorial, re.DOTALL) for line in code.splitlines()}
    example = (ROOT / "examples" / "mlx_backend" / "diffcheck_mlx.py").read_text()
    assert quoted - set(example.splitlines()) == {"    ..."}
