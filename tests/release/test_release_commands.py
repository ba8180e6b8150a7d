"""Command lines as the first release's manual teaches them, with their exit statuses."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
WORDS = json.loads((HERE / "stored" / "surface.json").read_text())["words"]
FEW = "--dtypes float32 --examples 24"


def targets(path):
    return {(each["name"], each["backend"], each["dtype"]) for each in json.loads(Path(path).read_text())["checks"]}


@pytest.mark.slow
def test_run_with_declared_ops(command, mend):
    line = "run centre scaled special cube --module release_ops --backends numpy --dtypes float64 --examples 12 -n 0"
    command(1, line, "--effort", "default", "--json", "results.json")
    assert {each["name"] for each in json.loads(Path("results.json").read_text())["findings"]} == {"cube"}
    assert targets("results.json") == {(name, "numpy", "float64") for name in ("centre", "scaled", "special", "cube")}
    assert list(Path("diffcheck-findings").glob("cube-numpy-float64-*.json"))
    mend()
    command(0, "replay diffcheck-findings --module release_ops")


@pytest.mark.slow
def test_shards_join_to_the_whole_run(command):
    line = "run relu exp sgd --backends numpy --paths eager --dtypes float32,float16 --device cpu --examples 8 --strict"
    command(0, line, "--seed=2", "--shard=1/2", "-n", "0", "--json=1.json")
    command(0, line, "--seed=2", "--shard=2/2", "--tx", "popen", "--json=2.json")
    command(0, "merge 1.json 2.json --json all.json --junit all.xml --markdown all.md")
    assert targets("all.json") == {
        (op, "numpy", dtype) for op in ("relu", "exp", "sgd") for dtype in ("float32", "float16")
    }
    assert len(ElementTree.parse("all.xml").findall(".//testcase")) == 6 and Path("all.md").read_text()
    command(1, "merge 1.json")


@pytest.mark.slow
def test_a_hunt(command):
    command(0, "run relu --backends numpy --dtypes float32 --time 1s --paths all -n 0 --json hunt.json")
    assert targets("hunt.json") == {("relu", "numpy", "float32")}


@pytest.mark.slow
def test_project_defaults(command):
    defaults = {
        "backends": ["numpy"],
        "paths": ["eager"],
        "dtypes": ["float64"],
        "device": "cpu",
        "effort": "deep",
        "examples": 12,
        "seed": 5,
        "strict": True,
        "precision": ["tf32"],
        "modules": ["release_ops"],
        "out": "kept",
        "workers": 0,
    }
    assert set(defaults) == set(WORDS["project defaults"])
    lines = [f"{key} = {json.dumps(value)}" for key, value in defaults.items()]
    Path("pyproject.toml").write_text("\n".join(["[tool.diffcheck]", *lines]))
    command(1, "run cube --no-strict --json results.json")
    assert targets("results.json") == {("cube", "numpy", "float64")}
    assert json.loads(Path("results.json").read_text())["seed"] == 5
    assert list(Path("kept").glob("cube-*.json"))


def test_check_then_replay(command, mend):
    line = f"check release_numpy:lookup --like embedding --backward release_numpy:scatter_add {FEW}"
    replay = "replay diffcheck-findings --subject release_numpy:lookup --backward release_numpy:scatter_add"
    command(1, line, "--json", "results.json", "--junit", "results.xml", "--markdown", "results.md")
    assert ElementTree.parse("results.xml").findall(".//failure")
    command(1, replay)
    mend()
    command(0, replay, "--strict", "--isolate")
    command(0, line, "--limits", "release_numpy:EMBEDDING_LIMITS", "--isolate", "--timeout", "60", "--strict")


def test_check_with_a_spec(command, mend):
    pytest.importorskip("torch")
    mend()
    line = "check release_torch:swiglu --reference release_torch:plain_swiglu --dtypes float32 --examples 6"
    command(0, line, "--spec", "x[..., N], gate[..., N]", "--framework", "torch", "--precision", "tf32", "--seed", "1")


def test_check_an_optimizer(command):
    pytest.importorskip("torch")
    command(0, f"check release_torch:MyAdam --like adam {FEW}", "--convention", "eps inside the root")


def test_stability(command):
    command(1, "stability sgd --backends numpy --scenario ill-conditioned --lr 0.01")
    line = "stability adam --backends numpy --scenario noisy --scenario sparse --set betas=0.9,0.95 --dtype float64"
    command(0, line, "--steps=5", "--tolerance=1e-7", "--max-norm=1e6", "--min-progress=0", "--seed=1", "--json=s.json")
    assert [len(each["losses"]) for each in json.loads(Path("s.json").read_text())["results"]] == [6, 6]


def test_trace_and_compare(command):
    pytest.importorskip("torch")
    script = HERE / "project" / "release_train.py"
    command(1, "trace", script)
    command(1, "trace --level 3 --steps :2 --log faulty.jsonl", script)
    assert "sqrt" in command(0, "trace --level 3 --log healthy.jsonl --counts", script, "4")
    command(2, "trace", script, "no number")
    command(0, "compare healthy.jsonl healthy.jsonl --tolerance 0.01")
    command(1, "compare healthy.jsonl faulty.jsonl")


def test_soak(command):
    line = "soak --preset small --steps 2 --batch 1 --tokens 4 --backends numpy --device cpu --seed 1"
    for optimizer in ("adamw", "adam", "sgd"):
        command(0, line, "--optimizer", optimizer)
    command(1, line, "--lr", "1e12")


def test_list_and_version(command):
    assert "layer_norm" in command(0, "list")
    assert command(0, "--version") and command(0, "-h")


@pytest.mark.parametrize(
    "line",
    [
        "run no_such_op --backends numpy",
        "check release_numpy:no_such_function --like abs",
        "check release_numpy:softplus",
        "replay absent.json",
        "merge absent.json",
        "report absent.json",
        "export no_such_op",
        "stability sgd --backends numpy --scenario no-such-scenario",
    ],
)
def test_wrong_usage_exits_with_2(line, command):
    command(2, line)


@pytest.mark.slow
def test_the_plugin_keeps_a_failing_tests_findings(child, monkeypatch):
    shutil.copy(HERE / "project" / "release_kernel_tests.py", "test_kernels.py")
    Path("pytest.ini").write_text("[pytest]\ndiffcheck_out = kept\n")
    monkeypatch.setenv("EXAMPLES", "40")
    assert "1 failed, 1 passed" in child(1, "-m", "pytest", "-k", "not TestInAClass")
    assert {each.parent for each in Path().rglob("*.json")} == {Path("kept/test_kernels/test_softplus")}


@pytest.mark.slow
def test_the_suite_under_pytest(child, tmp_path):
    options = "--ops relu,exp --backends numpy --paths eager --dtypes float32 --device cpu --effort quick --examples 4"
    options += " --seed 1 --shard 1/1 --strict-deviations --module release_ops"
    only_the_suite = ["--ignore-glob=tests/*", "-p", "no:cacheprovider"]
    output = child(
        0, "-m", "pytest", *only_the_suite, *options.split(), f"--out={tmp_path}", "-rp", cwd=HERE.parents[1]
    )
    passed = [line for line in output.splitlines() if line.startswith("PASSED")]
    assert any("relu" in line for line in passed) and not any("softmax" in line for line in passed)
