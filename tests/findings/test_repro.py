"""A repro imports only public names, and moves with its project."""

import ast
import importlib
import shutil
import sys

import pytest
from helpers import make_case

import diffcheck
from diffcheck.core.case import Outcome
from diffcheck.search.replay import own_search, replay_case

KERNELS = """
import diffcheck, numpy as np

def wrong(x):
    return np.tanh(x) * 2

def unwritten(x):
    return diffcheck.output_buffer(x.shape, x.dtype)
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (source := tmp_path / "project" / "src").mkdir(parents=True)
    (source / "moving_kernels.py").write_text(KERNELS)
    monkeypatch.chdir(source.parent)
    monkeypatch.syspath_prepend(source)
    monkeypatch.delitem(sys.modules, "moving_kernels", raising=False)
    return importlib.import_module("moving_kernels")


def finding_of(function):
    return diffcheck.check(function, "tanh", framework="numpy", dtypes="float32").findings[0]


def names_of_ours(script):
    assert "from diffcheck" not in script and "import diffcheck." not in script
    attributes = (each for each in ast.walk(ast.parse(script)) if isinstance(each, ast.Attribute))
    return {each.attr for each in attributes if getattr(each.value, "id", None) == "diffcheck"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wrong", "unwritten"])
def test_it_runs_once_the_project_has_moved(name, kernels, tmp_path, python):
    finding = finding_of(getattr(kernels, name))
    script = finding.save("found/deep").with_suffix(".py")
    assert str(tmp_path) not in script.read_text() + finding.repro()
    assert names_of_ours(script.read_text()) <= set(diffcheck.__all__)
    shutil.copytree(tmp_path / "project", tmp_path / "moved")
    shutil.rmtree(tmp_path / "project" / "src")
    result = python(tmp_path / "moved" / script)
    assert (result.returncode, result.stdout[:4]) == (1, "got "), result.stderr


def test_one_that_is_saved_outside_the_project_still_finds_it(kernels, tmp_path, python):
    result = python(finding_of(kernels.wrong).save(tmp_path / "elsewhere").with_suffix(".py"))
    assert (result.returncode, result.stdout[:4]) == (1, "got "), result.stderr


def test_an_installed_function_needs_no_path():
    import scipy.stats

    assert "sys.path" not in finding_of(scipy.stats.zscore).repro()


def test_one_of_our_own_op_uses_public_names(monkeypatch, capsys):
    oracle, case = own_search("tanh", "numpy").oracle, make_case("tanh", x=[1])
    wrong = Outcome({slot: each * 2 for slot, each in oracle.subject.run(case).results.items()})
    monkeypatch.setattr(oracle.subject, "run", lambda case, **settings: wrong)
    script = replay_case(oracle, case).finding.repro()
    assert names_of_ours(script) == {"trace"}
    with pytest.raises(SystemExit) as ended:
        exec(script, {})
    assert ended.value.code == 0 and "got 0.76159" in capsys.readouterr().out


@pytest.mark.slow
def test_the_users_module_wins_over_an_installed_one_of_its_name(tmp_path, python):
    (tmp_path / "cffi.py").write_text("def kernel(x):\n    return x * 2\n")
    check = "import cffi, diffcheck; diffcheck.check(cffi.kernel, 'tanh', framework='numpy', out='found')"
    assert python("-c", check).returncode == 0
    assert "expected" in (result := python(next(tmp_path.glob("found/*.py")))).stdout, result.stderr


MAIN = """
import sys, torch, diffcheck

options, calls = 2.0, 0  # a repro has `options` of its own, and `array`

class Scale:
    def __init__(self, by):
        self.by = by

def array(x):
    return x * Scale(options).by

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return array(g)

def plain(x):
    return array(x.tanh())

@torch.enable_grad()
def decorated(x):
    return Doubled.apply(x)

def counting(x):
    global calls
    calls += 1
    return plain(x)

def with_a_default(by):
    def kernel(x, by=by):
        return x.tanh() * by
    return kernel

rewrapped = torch.enable_grad()(plain)
for name, kernel in KERNELS.items():
    for way, like in {"op": {"like": "tanh"}, "example": {"like": torch.tanh, "inputs": (torch.randn(3),)}}.items():
        report = diffcheck.check(kernel, **like, framework="torch", dtypes="float32", examples=4)
        open(f"{sys.argv[1]}/{name}-{way}.py", "w").write(report.findings[0].repro())
"""


def repros_of_a_main_script(kernels, tmp_path, python):
    (folder := tmp_path / "repros").mkdir()
    (script := tmp_path / "main.py").write_text(MAIN.replace("KERNELS", kernels))
    assert (result := python(script, folder)).returncode == 0, result.stderr
    return sorted(folder.iterdir())


@pytest.mark.slow
def test_a_function_of_the_main_script_is_copied_with_what_it_uses(tmp_path, python, torch):
    repros = repros_of_a_main_script("dict(plain=plain, apply=Doubled.apply, decorated=decorated)", tmp_path, python)
    assert len(repros) == 6
    for repro in repros[::2] + repros[-1:]:
        result = python(repro)
        assert (result.returncode, result.stdout[:4]) == (1, "got "), result.stderr
    repro.write_text(repro.read_text().replace("options = 2.0", "options = 1.0"))
    assert python(repro).returncode == 0


@pytest.mark.slow
def test_one_whose_copy_would_differ_is_left_to_fill_in(tmp_path, python, torch):
    repros = repros_of_a_main_script("dict(a=counting, b=with_a_default(2.0), c=rewrapped)", tmp_path, python)
    assert [each.read_text().count("FILL IN") for each in repros] == [1] * 6
