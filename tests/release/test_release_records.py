"""The first release's results, test vectors and trace logs open whole."""

import html
import json
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import diffcheck

STORED = Path(__file__).parent / "stored"
RESULTS, STABILITY, VECTORS, TRACES = (STORED / each for each in ("results", "stability", "vectors", "traces"))


def read(path):
    return json.loads(Path(path).read_text())


def holds(new, old):
    """Whether `new` has all that `old` has. Keys may be added."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(holds, new, old))
    return new == old


def page_text(command, *files):
    pytest.importorskip("plotly")
    pytest.importorskip("jinja2")
    command(0, "report", *files)
    return html.unescape(Path("diffcheck-report.html").read_text("utf-8"))


@pytest.mark.parametrize(
    ("names", "whole", "status"),
    [(["run"], "run", 1), (["shard-1", "shard-2"], "run", 1), (["check"], "check", 1), (["clean"], "clean", 0)],
)
def test_merging_keeps_everything(names, whole, status, command):
    command(status, "merge --json merged.json", *(RESULTS / f"{name}.json" for name in names))
    merged, stored = read("merged.json"), read(RESULTS / f"{whole}.json")
    assert stored["checks"]
    for key in ("checks", "findings"):
        assert len(merged[key]) == len(stored[key])
        for entry in stored.pop(key):
            assert any(holds(each, entry) for each in merged[key]), entry
    del stored["version"]
    assert holds(merged, stored)


def test_a_missing_shard_fails(command):
    command(1, "merge --json merged.json", RESULTS / "shard-2.json")
    assert read("merged.json")["problems"]


@pytest.mark.parametrize("name", ["run", "check"])
def test_junit_has_each_check_and_finding(name, command):
    command(0, "report --junit report.xml --markdown report.md", RESULTS / f"{name}.json")
    stored, tree = read(RESULTS / f"{name}.json"), ElementTree.parse("report.xml")
    errors = [each for each in stored["findings"] if not each["known"]]
    assert len(tree.findall(".//testcase")) == len(stored["checks"])
    assert len(tree.findall(".//failure")) == len(errors) > 0
    assert all(any(error["message"] in each.text for each in tree.iter("failure")) for error in errors)
    assert errors[0]["message"] in Path("report.md").read_text("utf-8")


def test_the_page_has_each_finding(command):
    text, stored = page_text(command, RESULTS / "shard-1.json", RESULTS / "shard-2.json"), read(RESULTS / "run.json")
    assert {each["known"] for each in stored["findings"]} == {True, False}
    for finding in stored["findings"]:
        assert finding["deviation" if finding["known"] else "fixture"] in text
    detail = stored["findings"][0]["detail"]
    assert all(each in text for each in (detail["failure"], detail["repro"], *detail["case"], *detail["diagnosis"]))


@pytest.mark.parametrize("name", ["exploded", "infinity"])
def test_the_page_has_each_stability_result(name, command):
    path = STABILITY / f"{name}.json"
    assert ("Infinity" in path.read_text()) == (name == "infinity")  # bare, which strict JSON readers refuse
    text = page_text(command, path, RESULTS / "check.json").replace(" ", "")
    for result in read(path)["results"]:
        losses = ",".join(json.dumps(each) for each in result["losses"])
        assert all(each.replace(" ", "") in text for each in (losses, result["cause"] or "", result["detail"]))


def test_stability_results_keep_their_keys(command):
    command(1, "stability sgd --backends numpy --scenario ill-conditioned --lr 0.1 --steps 12 --json today.json")
    today, stored = read("today.json"), read(STABILITY / "exploded.json")
    assert today.keys() >= stored.keys() and today["results"][0].keys() >= stored["results"][0].keys()
    assert all(holds(today[key], stored[key]) for key in ("format", "settings", "hyperparameters"))


def test_results_keep_their_keys(command):
    command(1, "check release_numpy:softmax --like softmax --dtypes float32 --examples 40 --json today.json")
    today, stored = read("today.json"), read(RESULTS / "check.json")
    assert today["format"] == stored["format"]
    for part in (
        lambda r: r,
        lambda r: r["checks"][0],
        lambda r: r["findings"][0],
        lambda r: r["findings"][0]["detail"],
    ):
        assert part(today).keys() >= part(stored).keys()


def softmax(t, axis):
    powers = np.exp(t["input.x"] - t["input.x"].max(axis, keepdims=True))
    y, g = powers / powers.sum(axis, keepdims=True), t["upstream.0"]
    return {"output.0": y, "gradient.x": y * (g - (g * y).sum(axis, keepdims=True))}


def embedding(t, padding_idx, scale_grad_by_freq):
    table, ids = t["input.table"], t["input.ids"]
    gradient = np.zeros_like(table)
    np.add.at(gradient, ids, t["upstream.0"])
    if scale_grad_by_freq:
        gradient /= np.maximum(np.bincount(ids.ravel(), minlength=len(table)), 1)[:, None]
    if padding_idx is not None:
        gradient[padding_idx] = 0
    return {"output.0": table[ids], "gradient.table": gradient}


def split(t, **options):
    import release_numpy

    outputs = release_numpy.plain_split(t["input.x"], t["input.keep"], **options)
    return {f"output.{index}": each for index, each in enumerate(outputs)}


EXPORTS = {
    softmax: "softmax --dtypes float32,bfloat16,float16,float64 --limits release_numpy:SOFTMAX_LIMITS",
    embedding: "embedding --dtypes float32 --precision tf32 --limits release_numpy:EMBEDDING_LIMITS",
    split: "release_numpy:SPLIT --dtypes float32 --limits release_numpy:SPLIT_LIMITS",
}


def read_vectors(folder):
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safetensors.safe_open(path, "numpy") as file:
            yield safetensors.numpy.load_file(path), file.metadata()


def passes(kernel, tensors, metadata, error=0.0):
    """By the documented rule."""
    wide = {name: each if each.dtype.kind in "ib" else each.astype(np.float64) for name, each in tensors.items()}
    results = kernel(wide, **json.loads(metadata["options"]))
    assert {f"expected.{name}" for name in results} == {name for name in tensors if name.startswith("expected.")}
    for name, result in results.items():
        got, expected, allowed = result + error, tensors[f"expected.{name}"], tensors[f"allowed.{name}"]
        if not (np.isinf(allowed) | (got == expected) | (abs(got - expected) <= allowed)).all():
            return False
    return True


def outline(tensors, metadata):
    dtypes = {(name, each.dtype.name) for name, each in tensors.items()}
    about = {(key, metadata[key]) for key in ("format", "op", "dtype", "precision")}
    return dtypes | about | set(metadata) | {("option", name) for name in json.loads(metadata["options"])}


@pytest.mark.parametrize("kernel", EXPORTS, ids=lambda kernel: kernel.__name__)
def test_vectors(kernel, command):
    command(0, f"export {EXPORTS[kernel]} --examples 4 --seed 0")
    stored, today = list(read_vectors(VECTORS / kernel.__name__)), list(read_vectors("diffcheck-vectors"))
    for vectors in (stored, today):
        assert all(passes(kernel, *each) for each in vectors)
        assert not all(passes(kernel, *each, error=0.5) for each in vectors)
    for old in stored:
        assert any(outline(*new) >= outline(*old) for new in today)


def assert_same_record(record, fields):
    for name, value in fields.items():
        if name == "inputs":
            for each, its_fields in zip(record.inputs, value, strict=True):
                assert_same_record(each, its_fields)
        else:
            assert getattr(record, name) == (tuple(value) if isinstance(value, list) else value), name


LOGS = ["catalogue", "jax", "numpy", "range", "scaled-hook", "torch-faulty", "torch-healthy", "torch-origin"]


@pytest.mark.parametrize("name", LOGS)
def test_read_trace_gives_every_field_of_every_record(name):
    path = TRACES / f"{name}.jsonl"
    lines = path.read_text().splitlines()[1:]
    assert lines
    for record, line in zip(diffcheck.read_trace(path), lines, strict=True):
        assert_same_record(record, json.loads(line))


def test_comparing_stored_logs(command):
    healthy, faulty = TRACES / "torch-healthy.jsonl", TRACES / "torch-faulty.jsonl"
    command(0, "compare", healthy, healthy)
    command(1, "compare", healthy, faulty)


def test_a_stored_log_compares_with_a_new_one(command):
    pytest.importorskip("torch")
    shutil.copy(TRACES / "torch-faulty.jsonl", "today.jsonl")  # a new log replaces an old one
    command(0, "trace --level 3 --log today.jsonl", STORED.parent / "project" / "release_train.py", "4")
    command(0, "compare today.jsonl", TRACES / "torch-healthy.jsonl")
    command(1, "compare today.jsonl", TRACES / "torch-faulty.jsonl")


@pytest.mark.parametrize(
    ("name", "framework"), [("torch", "torch"), ("jax", "jax"), ("numpy", "numpy"), ("catalogue", "numpy")]
)
def test_a_tracers_repro_fails_until_its_inputs_are_harmless(name, framework):
    module = pytest.importorskip(framework)
    shutil.copytree(TRACES / name, "repro")
    (script,) = Path("repro").glob("*.py")

    def status():
        x64 = framework == "jax" and module.config.jax_enable_x64
        with pytest.raises(SystemExit) as stop:
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                if framework == "jax":  # the script turns it on
                    module.config.update("jax_enable_x64", x64)
        return stop.value.code

    assert status() == 1
    inputs = safetensors.numpy.load_file(script.with_suffix(".safetensors"))
    safetensors.numpy.save_file({key: np.ones_like(x) for key, x in inputs.items()}, script.with_suffix(".safetensors"))
    assert status() == 0
