"""Has the first release write stored/:  python write_stored.py CHECKOUT

CHECKOUT is a clean checkout of the release, and torch, jax and optax must be installed. Unlike the tests, this script
may use the release's internals. Repros and logs name the folder of the user's code, so it works in a neutral one.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

RELEASE = "0ae42ef"
HERE = Path(__file__).resolve().parent
PROJECT = Path("/srv/project")
STORED = Path("stored")
RANDOM = np.random.default_rng(0)

replay_flags = {}  # by folder of fixtures: what `diffcheck replay` needs beside the file


def python(status, *arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == status, (arguments, result.stdout, result.stderr)


def command(status, line, *more):
    python(status, "-m", "diffcheck", *line.split(), *more)


def write_json(path, document):
    """An entry to a line."""
    parts = []
    for part, entries in document.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        parts.append(f" {json.dumps(part)}: {{\n{lines}\n }}")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def write_surface():
    import release_surface

    from diffcheck.native.precision import MODELS
    from diffcheck.optim import OPTIMIZERS
    from diffcheck.optim.variants import variants_of
    from diffcheck.stability.scenarios import SCENARIOS
    from diffcheck.strategies.formats import FORMATS
    from diffcheck.suite.defaults import _KINDS
    from diffcheck.suite.plugin import pytest_addoption

    pytest_addoption(parser := mock.Mock())
    options = [call.args[0] for call in parser.getgroup().addoption.call_args_list]
    words = {
        "dtypes": FORMATS,
        "precisions": MODELS,
        "project defaults": _KINDS,
        "pytest options": [each for each in options if each != "--no-defaults"],  # that one is hidden
        "scenarios": SCENARIOS,
    }
    surface = release_surface.describe()
    assert len(surface["attributes"]) == sum(len(each.split()) for each in release_surface.DOCUMENTED.values())
    surface["words"] = {kind: list(names) for kind, names in words.items()}
    surface["conventions"] = {name: list(variants_of(each)) for name, each in OPTIMIZERS.items()}
    write_json(STORED / "surface.json", surface)


def found(name, subject, settings, *flags):
    """What `diffcheck check` finds and shrinks."""
    command(1, f"check {subject} {settings} --out {STORED}/fixtures/{name}", *flags)
    replay_flags[name] = ["--subject", subject, *flags]


def write_found_fixtures():
    usual = "--dtypes float32 --examples 40"
    backward, swiglu = "--backward=release_numpy:scatter_add", "--spec=x[..., N], gate[..., N]"
    found("numpy-backward", "release_numpy:lookup", f"--like embedding {usual}", backward)
    found("numpy-forward-only", "release_numpy:softmax", f"--like softmax {usual}")
    found("numpy-buffer-unwritten", "release_numpy:abs_leaving_a_gap", f"--like abs {usual}")
    found("numpy-buffer-overrun", "release_numpy:abs_past_the_end", f"--like abs {usual}")
    found("torch-function", "release_torch:sigmoid", f"--like sigmoid {usual}")
    found("torch-spec", "release_torch:swiglu", usual, swiglu, "--reference=release_torch:plain_swiglu")
    found("torch-spec-without-reference", "release_torch:swiglu", usual, swiglu)
    found("torch-optimizer", "release_torch:MyAdam", f"--like adam {usual}")
    found("jax-function", "release_jax:tanh", f"--like tanh {usual}")
    for backend, op, dtype in (
        ("numpy", "cube", "float64"),
        ("torch", "shrink", "float32"),
        ("jax", "shrink", "float32"),
    ):
        name, chosen = f"{backend}-declared-op", f"--backends {backend} --dtypes {dtype} --effort quick"
        command(1, f"run {op} --module release_ops {chosen} -n 0 --out {STORED}/fixtures/{name}")
        replay_flags[name] = ["--module", "release_ops"]


def judged(name, case, subject=None, like=None, **settings):
    """A case of our choice, since shrinking leaves few layouts and odd bits. The release judges it and saves it."""
    from diffcheck.own.replay import replay_file

    from diffcheck.findings import fixture
    from diffcheck.suite.selection import imported

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.json")
        for suffix, content in fixture.encode(fixture.Fixture(case, name.split("-")[0], **settings), {}).items():
            path.with_suffix(suffix).write_bytes(content)
        replayed = replay_file(path, imported(subject), like=imported(like), limits=None, strict=False, timeout=None)
    assert replayed.status == "failed" and "crashes" not in replayed.finding.title, (name, replayed)
    replayed.finding.save(STORED / "fixtures" / name)
    replay_flags[name] = ["--subject", subject] * bool(subject) + ["--like", like] * bool(like)


def drawn(shape, dtype="float32"):
    return RANDOM.normal(size=shape).astype(dtype)


def flip_case(dtype, shape, layout="contiguous", odd_values=()):
    from diffcheck.case import Case

    x, upstream = drawn(shape, dtype), drawn(shape, dtype)
    x.flat[1 : 1 + len(odd_values)] = odd_values
    if layout == "broadcast":
        x[1:], upstream[:, 1:] = x[:1], upstream[:, :1]
    layouts = {} if layout == "contiguous" else {"x": layout, "upstream": layout}
    return Case("flip", dtype, {"x": x}, {"axis": min(1, x.ndim - 1)}, (upstream,), layouts)


def write_chosen_fixtures():
    from diffcheck.case import Case

    from diffcheck.strategies.layouts import LAYOUTS

    dtypes = ["float32", "float64", "bfloat16", "float16"]
    for layout, dtype in zip(LAYOUTS, dtypes * 2, strict=True):
        info = ml_dtypes.finfo(dtype)
        odd = [-0.0, info.smallest_subnormal, -info.tiny, float(info.max) / 4]
        case = flip_case(dtype, (2, 3, 2, 2), layout, odd)
        judged(f"numpy-{layout.replace(' ', '-')}", case, "release_numpy:flip")
    for layout, dtype in (("channels last", "bfloat16"), ("offset", "float16"), ("broadcast", "float64")):
        case = flip_case(dtype, (2, 3, 2, 2), layout, [-0.0])
        judged(f"torch-{layout.replace(' ', '-')}", case, "release_torch:flip")
    nans = np.array([0x7FC00000, 0xFFC00123], "uint32").view("float32")
    judged("numpy-non-finite", flip_case("float32", (12,), odd_values=[np.inf, -np.inf, *nans]), "release_numpy:flip")
    judged("numpy-side-file", flip_case("bfloat16", (20, 32), "transposed"), "release_numpy:flip")
    judged("jax-float64", flip_case("float64", (2, 3), odd_values=[-0.0]), "release_jax:flip")
    judged("jax-vmap", flip_case("bfloat16", (2, 3)), "release_jax:flip", path="vmap")

    in_place = Case("flip", "float32", {"x": drawn(3)}, {"axis": 0}, ())
    judged("numpy-in-place", in_place, "release_numpy:flip_in_place", in_place=("x",), precision=("fast-math", "tf32"))
    inputs = {"x": drawn((2, 3)), "keep": drawn((2, 3)) > 0}
    options = {"scales": (0.5, 3.0), "order": "kept last", "shift": None}
    split = Case("split", "float32", inputs, options, (drawn((2, 3)), drawn((2, 3))))
    judged("numpy-spec", split, "release_numpy:split", "release_numpy:SPLIT")
    for backend in ("torch", "jax"):
        for path, upstream in (("forward", ()), ("second", (drawn((3, 5)),))):
            case = Case("multiply", "float32", {"a": drawn((3, 5)), "b": drawn((3, 5))}, {}, upstream)
            judged(f"{backend}-{path}", case, f"release_{backend}:multiply", path=path)


def write_trajectories():
    import release_torch

    from diffcheck.frameworks import step_subject
    from diffcheck.optim import OPTIMIZERS
    from diffcheck.optim.trajectory import Track, Trajectory

    def track(shape, missing=(), **more):
        return Track(drawn(shape), drawn((4, *shape)), np.isin(range(4), missing), **more)

    adam = {**OPTIMIZERS["adam"].defaults, "lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1}
    tracks = (track((2, 3), layout="transposed", gradient_layout="step 2"), track((2,), missing=[1]))
    events = {"restore_before": 3, "halve_lr_before": 4}
    judged(
        "torch-trajectory",
        Trajectory("adam", "float32", tracks, adam, grouped=True, **events).case,
        "release_torch:MyAdam",
    )

    sgd = {**OPTIMIZERS["sgd"].defaults, "lr": 0.1, "momentum": 0.9}
    run = Trajectory("sgd", "float32", (track((2, 3)), track((2,))), sgd, restore_before=2)
    judged("jax-trajectory", run.case, "release_jax:sgd")

    state = {"exp_avg": drawn((2, 3)), "exp_avg_sq": drawn((2, 3)) ** 2}
    with release_torch.break_torchs_optimizers():
        run = Trajectory("adam", "float32", (track((2, 3), state=state),), adam, "foreach", steps_before=5)
        judged("torch-built-in-optimizer", run.case)

    # The release's own optimizers have no known fault, so one is planted: the last step goes astray.
    sound = step_subject.StepSubject.run

    def faulty(subject, case, **settings):
        outcome = sound(subject, case, **settings)
        outcome.results["parameter 0"][-1] += 0.5
        return outcome

    tracks = (track((2, 3), missing=[1], state=state),)
    with mock.patch.object(step_subject.StepSubject, "run", faulty):
        run = Trajectory("adam", "float32", tracks, adam, steps_before=5, **events)
        judged("numpy-built-in-optimizer", run.case)


def write_plugin_folder():
    python(1, "-m", "pytest", "release_kernel_tests.py", EXAMPLES="40")
    shutil.move("diffcheck-fixtures", STORED)


def write_results():
    results = STORED / "results"
    run = "run shrink cube embedding sgd --module release_ops --backends numpy,torch --dtypes float64,bfloat16"
    run += " --effort quick --examples 40 --seed 3 -n 0"
    command(1, f"{run} --json {results}/run.json")
    for shard in (1, 2):
        command(1, f"{run} --shard {shard}/2 --json {results}/shard-{shard}.json")
    command(1, f"check release_numpy:softmax --like softmax --dtypes float32 --examples 40 --json {results}/check.json")
    command(0, f"run relu --backends numpy --dtypes float32 --examples 8 -n 0 --json {results}/clean.json")
    stability = f"stability sgd adam --backends numpy,torch --steps 12 --json {STORED}/stability"
    command(1, f"{stability}/exploded.json --scenario ill-conditioned --scenario noisy --lr 0.1")
    command(1, f"{stability}/infinity.json --scenario ill-conditioned --set lr=100.0 --max-norm inf")


def write_vectors():
    exports = {
        "softmax": "softmax --dtypes float32,bfloat16,float16,float64",
        "embedding": "embedding --dtypes float32 --precision tf32",
        "split": "release_numpy:SPLIT --dtypes float32",
    }
    for name, line in exports.items():
        command(
            0, f"export {line} --examples 4 --limits release_numpy:{name.upper()}_LIMITS --out {STORED}/vectors/{name}"
        )


def write_traces():
    traces = STORED / "traces"
    command(1, f"trace --log {traces}/torch-origin.jsonl --repro {traces}/torch release_train.py")
    command(1, f"trace --level 3 --log {traces}/torch-faulty.jsonl release_train.py")
    command(0, f"trace --level 3 --log {traces}/torch-healthy.jsonl release_train.py 4")
    runpy.run_path("release_traced.py")["write"](traces)


def write_all():
    import diffcheck

    assert Path(diffcheck.__file__).is_relative_to(os.environ["RELEASE_CHECKOUT"]), diffcheck.__file__
    STORED.mkdir()
    write_surface()
    write_chosen_fixtures()
    write_trajectories()
    write_vectors()
    write_traces()
    write_found_fixtures()
    write_json(STORED / "replay.json", {"flags": dict(sorted(replay_flags.items()))})
    write_plugin_folder()
    write_results()


def main(checkout):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True)

    if not git("rev-parse", "HEAD").startswith(RELEASE) or git("status", "--porcelain"):
        sys.exit(f"{checkout} is no clean checkout of {RELEASE}.")
    shutil.copytree(HERE / "project", PROJECT, ignore=shutil.ignore_patterns("__pycache__"))
    try:
        environment = {key: value for key, value in os.environ.items() if key != "MENDED"}
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, (checkout, PROJECT, HERE)))}
        environment |= {"RELEASE_CHECKOUT": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
        program = [sys.executable, "-c", "import write_stored; write_stored.write_all()"]
        subprocess.run(program, cwd=PROJECT, env=environment, check=True)
        for path in (each for each in (PROJECT / STORED).rglob("*") if each.is_file()):
            for place in (checkout, HERE, sys.prefix, sys.base_prefix + "/lib"):
                assert str(place).encode() not in path.read_bytes(), f"{path} names {place}"
        shutil.rmtree(HERE / STORED, ignore_errors=True)
        shutil.copytree(PROJECT / STORED, HERE / STORED)
    finally:
        shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
