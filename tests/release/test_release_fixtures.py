"""The first release's fixtures replay bit for bit, and their repros still run."""

import functools
import importlib
import inspect
import json
import runpy
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
import pytest
import safetensors.numpy

import diffcheck

HERE = Path(__file__).parent
STORED = HERE / "stored"
FLAGS = json.loads((STORED / "replay.json").read_text())["flags"]
FIXTURES = {
    f"{name}/{path.stem}": path for name in FLAGS for path in sorted((STORED / "fixtures" / name).glob("*.json"))
}
TANGENTS = (0.75, -0.5, 1, 0.25, -1.25, 0.625, -0.875, 1.5, -0.375, 0.5, -1, 1.125, -0.625)


class Stored:
    """A fixture, read as the first release's manual describes the format."""

    def __init__(self, path):
        self.path, self.document = path, json.loads(path.read_text())
        self.flags, self.backend = FLAGS[path.parent.name], self.document["backend"]
        self.entries = {each["name"]: each for each in self.document["inputs"] + self.document["upstream"]}
        self.options = {k: tuple(v) if isinstance(v, list) else v for k, v in self.document["options"].items()}
        self.is_trajectory = "parameter 0" in self.entries

    def array(self, name):
        entry = self.entries[name]
        dtype = np.dtype(entry["dtype"])
        if entry["values"] == "safetensors":
            return safetensors.numpy.load_file(self.path.with_suffix(".safetensors"))[name]
        array = np.empty(len(entry["values"]), dtype)
        for position, value in enumerate(entry["values"]):
            if str(value).startswith("nan:"):
                array.view(f"u{dtype.itemsize}")[position] = int(value[4:], 16)
            else:
                array[position] = float(value) if isinstance(value, str) else value
        return array.reshape(entry["shape"])

    def expected(self, name, step=None):
        array, layout = self.array(name), self.entries[name]["layout"]
        array = array if step is None else array[step, ...]
        return facts(array, strides_of(array, layout), layout == "offset")


def fixtures(keep=lambda stored: True):
    chosen = {name: stored for name, path in FIXTURES.items() if keep(stored := Stored(path))}
    assert chosen
    return pytest.mark.parametrize("stored", chosen.values(), ids=chosen, indirect=True)


@pytest.fixture
def stored(request):
    pytest.importorskip(request.param.backend)
    return request.param


def strides_of(array, layout):
    axes = list(range(array.ndim))  # the slowest first
    if layout == "transposed":
        axes[-2:] = axes[-2:][::-1]
    elif layout == "reversed axes":
        axes.reverse()
    elif layout == "channels last":
        axes.append(axes.pop(1))
    strides, stride = [0] * array.ndim, 2 if layout == "step 2" else 1
    for axis in reversed(axes):
        if layout != "broadcast" or (array != array.take([0], axis)).any():
            strides[axis] = stride
            stride *= array.shape[axis] + (3 if layout == "padded rows" and axis == axes[-1] else 0)
    return strides


def facts(array, strides, is_offset):
    """All that a kernel can tell of an array. The stride of an axis of length 1 means nothing."""
    strides = [stride for stride, size in zip(strides, array.shape, strict=True) if size > 1]
    return array.dtype.name, array.shape, array.tobytes(), strides, is_offset


def numpy_facts(x):
    x = np.asarray(x)
    return facts(x, [each // x.itemsize for each in x.strides], x.ctypes.data % (2 * x.itemsize) != 0)


def torch_facts(x):
    import torch

    bits = bytes(x.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist())
    array = np.frombuffer(bits, str(x.dtype).removeprefix("torch.")).reshape(x.shape)
    return facts(array, x.stride(), x.data_ptr() % (2 * x.element_size()) != 0)


def jax_facts(x):
    return numpy_facts(np.array(x, order="C"))


class Recorder:
    """Stands in for a user's functions, and notes what they are given."""

    def __init__(self):
        self.calls, self.upstream, self.tangents = [], [], []

    def numpy(self, function, args, options):
        self.calls.append(([numpy_facts(each) for each in args], options))
        result = function(*args, **options)
        if not isinstance(result, tuple):
            return result

        def backward(*upstream):
            self.upstream += map(numpy_facts, upstream)
            return result[1](*upstream)

        return result[0], backward

    def backward(self, function, args, options):
        self.upstream.append(numpy_facts(args[0]))
        return function(*args, **options)

    def torch(self, function, args, options):
        import torch

        def note_tangent(tangent):
            if tangent is not None:
                self.tangents.append(torch_facts(tangent))

        def watch_gradient(gradient):  # in the second derivative, a tangent arrives at it
            if gradient.requires_grad:
                gradient.register_hook(note_tangent)

        self.calls.append(([torch_facts(each) for each in args], options))
        for each in args:
            note_tangent(torch.autograd.forward_ad.unpack_dual(each).tangent)
            if each.requires_grad:
                each.register_hook(watch_gradient)
        y = function(*args, **options)
        if y.requires_grad:
            y.register_hook(lambda g: self.upstream.append(torch_facts(g)))
        return y

    def jax(self, function, args, options):
        import jax

        jax.debug.callback(lambda *values: self.calls.append(([*map(jax_facts, values)], options)), *args)
        return function(*args, **options)


def imported(reference):
    module, name = reference.split(":")
    return getattr(importlib.import_module(module), name)


def record_calls(monkeypatch, reference, record):
    function = imported(reference)

    @functools.wraps(function)
    def recording(*args, **options):
        return record(function, args, options)

    monkeypatch.setattr(reference.replace(":", "."), recording)


def replay(command, status, stored):
    output = command(status, "replay", stored.path, *stored.flags)
    if stored.backend == "jax":
        pytest.importorskip("jax").effects_barrier()
    return output


def test_the_stored_files_are_there():
    assert len(FLAGS) == 37 and {name.split("/")[0] for name in FIXTURES} == set(FLAGS)


@fixtures(lambda stored: stored.document["subject"] and not stored.is_trajectory)
def test_a_function_gets_the_stored_case(stored, command, mend, monkeypatch):
    recorder, document = Recorder(), stored.document
    named = inspect.signature(imported(document["subject"])).parameters
    record_calls(monkeypatch, document["subject"], getattr(recorder, stored.backend))
    for flag in (each for each in stored.flags if each.startswith("--backward=")):
        record_calls(monkeypatch, flag.removeprefix("--backward="), recorder.backward)
    mend()
    replay(command, 0, stored)

    names = [each["name"] for each in document["inputs"]]
    options = {name: value for name, value in stored.options.items() if name in named}
    assert ([stored.expected(name) for name in names], options) in recorder.calls
    if stored.backend != "jax":
        assert all(stored.expected(each["name"]) in recorder.upstream for each in document["upstream"])
    if stored.backend == "torch" and document["path"] in ("forward", "second"):
        for k, name in enumerate(names):
            x = stored.array(name)
            tangent = np.array([TANGENTS[(i + 5 * k) % 13] for i in range(x.size)], x.dtype).reshape(x.shape)
            assert numpy_facts(tangent) in recorder.tangents


@fixtures(lambda stored: stored.document["subject"])
def test_replay_still_finds_the_fault(stored, command):
    assert "failed" in replay(command, 1, stored)


@pytest.mark.slow
@fixtures(lambda stored: "--module" in stored.flags)
def test_a_declared_ops_fixture(stored, child):
    # One process for both, since most of the time goes into importing the framework.
    program = """
import os, runpy
for _ in range(2):
    try:
        runpy.run_module("diffcheck", run_name="__main__")
    except SystemExit as stop:
        print("status", stop.code)
    os.environ["MENDED"] = "1"
"""
    output = child(0, "-c", program, "replay", stored.path, *stored.flags)
    assert [line for line in output.splitlines() if line.startswith("status")] == ["status 1", "status 0"]


@fixtures(lambda stored: stored.is_trajectory and stored.backend == "torch")
def test_a_torch_optimizer_gets_the_stored_trajectory(stored, command, mend):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    seen = []

    def record(optimizer, args, kwargs):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        seen.append(
            {
                "optimizer": optimizer,
                "groups": [dict(group) for group in optimizer.param_groups],
                "params": [torch_facts(each) for each in params],
                "gradients": [None if each.grad is None else torch_facts(each.grad) for each in params],
                "state": {k: v.clone() for k, v in optimizer.state.get(params[0], {}).items() if hasattr(v, "clone")},
            }
        )

    mend()
    with register_optimizer_step_pre_hook(record):
        assert "passed" in replay(command, 0, stored)

    options, numbers = stored.options, [name.split()[1] for name in stored.entries if name.startswith("parameter")]
    first = [step["params"] for step in seen].index([stored.expected(f"parameter {n}") for n in numbers])
    for index in range(len(stored.array("gradients 0"))):
        step, is_halved = seen[first + index], index + 1 >= options.get("halve_lr_before", np.inf)
        for n, gradient in zip(numbers, step["gradients"], strict=True):
            is_missing = f"missing {n}" in stored.entries and stored.array(f"missing {n}")[index]
            assert gradient == (None if is_missing else stored.expected(f"gradients {n}", index))
        assert len(step["groups"]) == (len(numbers) if options.get("grouped") else 1)
        for group in step["groups"]:
            assert group["lr"] == options["lr"] / (2 if is_halved else 1)
            assert (group["betas"], group["eps"]) == (options["betas"], options["eps"])
            assert bool(group.get("foreach")) == (options.get("path") == "foreach")
        if index:
            is_new = step["optimizer"] is not seen[first + index - 1]["optimizer"]
            assert is_new == (index + 1 == options.get("restore_before"))
    if "steps_before" in options:
        state = seen[first]["state"]
        assert state["step"] == options["steps_before"]
        assert all(torch_facts(state[name]) == stored.expected(f"{name} 0") for name in ("exp_avg", "exp_avg_sq"))


@fixtures(lambda stored: stored.is_trajectory and stored.backend == "jax")
def test_an_optax_optimizer_gets_the_stored_trajectory(stored, command, mend, monkeypatch):
    import jax

    seen = []

    def record(factory, args, options):
        def note(gradients, params):
            seen.append((options, *([*map(jax_facts, jax.tree.leaves(each))] for each in (gradients, params))))

        def update(gradients, state, params):
            jax.debug.callback(note, gradients, params, ordered=True)
            return transformation.update(gradients, state, params)

        transformation = factory(*args, **options)
        return transformation._replace(update=update)

    record_calls(monkeypatch, stored.document["subject"], record)
    mend()
    assert "passed" in replay(command, 0, stored)
    first = [params for _, _, params in seen].index([stored.expected(f"parameter {n}") for n in (0, 1)])
    for step in range(4):
        options, gradients, _ = seen[first + step]
        assert options == {name: stored.options[name] for name in ("lr", "momentum")}
        assert gradients == [stored.expected(f"gradients {n}", step) for n in (0, 1)]


@fixtures(lambda stored: stored.path.parent.name == "torch-built-in-optimizer")
def test_a_fault_in_torchs_own_optimizer(stored, command, mend):
    with importlib.import_module("release_torch").break_torchs_optimizers():
        replay(command, 1, stored)
        assert script_status(stored) == 1
        mend()
        assert script_status(stored) == 0


@pytest.mark.slow
@fixtures(lambda stored: stored.path.parent.name == "numpy-built-in-optimizer")
def test_a_fault_in_the_native_optimizer(stored, command, child):
    """It was planted in the release, and today's optimizer is sound. Another rate stands in for the fault."""
    assert "passed" in replay(command, 0, stored)
    script = stored.path.with_suffix(".py")
    assert "allowed error" in child(0, script)
    Path("faulty.py").write_text(script.read_text().replace("'lr': 0.1,", "'lr': 0.2,"))
    assert "allowed error" in child(1, "faulty.py")


def script_status(stored):
    """In this process, to import its framework only once."""
    jax = pytest.importorskip("jax") if stored.backend == "jax" else None
    settings = {name: getattr(jax.config, name) for name in ("jax_enable_x64", "jax_default_device") if jax}
    try:
        runpy.run_path(str(stored.path.with_suffix(".py")), run_name="__main__")
    except SystemExit as stop:
        return stop.code
    finally:
        for name, value in settings.items():
            jax.config.update(name, value)
    return 0


@pytest.mark.slow
@fixtures(lambda stored: "built-in-optimizer" not in stored.path.parent.name)
def test_a_repro_fails_until_the_fault_is_mended(stored, child, mend):
    script = stored.path.with_suffix(".py")
    if "from diffcheck" in script.read_text():  # what it imports must be there in a process that has loaded nothing
        assert "expected" in child(1, script)
        mend()
        child(0, script)
    else:
        assert script_status(stored) == 1
        mend()
        assert script_status(stored) == 0


@pytest.mark.parametrize(("folder", "like"), [("numpy-forward-only", "softmax"), ("torch-optimizer", "adam")])
def test_a_check_replays_its_stored_folder_first(folder, like):
    (path,) = (STORED / "fixtures" / folder).glob("*.json")
    stored = Stored(path)
    pytest.importorskip(stored.backend)
    shutil.copytree(path.parent, "kept")
    check = diffcheck.check_optimizer if stored.is_trajectory else diffcheck.check
    report = check(imported(stored.document["subject"]), like, dtypes="float32", examples=1, out="kept")
    assert not report.problems
    inputs = [stored.array(each["name"]).tobytes() for each in stored.document["inputs"]]
    assert inputs in [[each.tobytes() for each in finding.case.args] for finding in report.findings]
    assert Path("kept", path.name).read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_the_plugin_finds_each_tests_stored_folder(child, monkeypatch):
    files = ["release_kernel_tests.py", "without_fixtures.py"]
    for name in files:
        shutil.copy(HERE / "project" / files[0], name)
    shutil.copytree(STORED / "diffcheck-fixtures", "diffcheck-fixtures")
    monkeypatch.setenv("EXAMPLES", "1")  # too few to find the fault again, as the second file shows
    output = child(1, "-m", "pytest", *files)
    assert "2 failed, 4 passed" in output and output.count(f"FAILED {files[0]}") == 2


@pytest.mark.slow
def test_a_stored_fixture_in_regressions_is_a_test(child, tmp_path):
    shutil.copytree(STORED / "fixtures" / "numpy-declared-op", "regressions")
    # The checkout's conftest.py is what loads the suite.
    line = ["-m", "pytest", "-p", "conftest", "-p", "no:cacheprovider", "--module=release_ops", "--backends=numpy"]
    assert "1 failed" in child(1, *line, tmp_path / "regressions", cwd=HERE.parents[1])
