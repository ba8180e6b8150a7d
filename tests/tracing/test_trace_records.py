"""Records, levels, logs and options, on NumPy alone."""

import json
import math
import re

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from trace_helpers import caught, marked

import diffcheck
from diffcheck.cli import main
from diffcheck.strategies.formats import FORMATS
from diffcheck.tracing import measure
from diffcheck.tracing.log import MAX_LINE

EDGES = [0.0, -0.0, math.nan, math.inf, -math.inf, 65519.0, -65520.0, 2.0**-25, 2.0**-25 * 1.01, 1e-40, 1e38]


def assert_equals_numpy(summary, values):
    wide = values.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    assert (summary.dtype, summary.shape, summary.elements) == (values.dtype.name, values.shape, values.size)
    assert (summary.nan, summary.inf, summary.zeros) == (np.isnan(wide).sum(), np.isinf(wide).sum(), (wide == 0).sum())
    assert (summary.min, summary.max) == ((finite.min(), finite.max()) if finite.size else (None, None))
    if finite.size:
        assert (
            abs(summary.mean - math.fsum(finite / finite.size))
            <= finite.size * np.spacing(np.abs(finite).max() / 2) * 4
        )
    if values.dtype == np.float32:
        half = finite.astype(np.float16)
        assert (summary.overflow, summary.underflow) == (np.isinf(half).sum(), ((half == 0) & (finite != 0)).sum())


@given(hnp.arrays(hnp.floating_dtypes(endianness="="), hnp.array_shapes(min_dims=0, min_side=0)))
def test_counts_equal_numpys(values):
    assert_equals_numpy(measure.summarise(values), values)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_counts_of_a_large_strided_array_on_every_backend(dtype, backend):
    values = np.random.default_rng(0).choice([*EDGES, 1.0, -2.5], (700, 500)).astype(FORMATS[dtype].dtype)
    framework = pytest.importorskip(backend)
    if backend == "torch":
        from diffcheck.backends.torch.subject import to_torch

        array = to_torch(values).T
    elif backend == "jax":
        with framework.enable_x64(True):
            array = framework.device_put(values.T)
    else:
        array = values.T
    with pytest.raises(diffcheck.NonFiniteError) as raised:
        diffcheck.check_numerics(array, op="add", name="out")
    assert_equals_numpy(raised.value.origin, values.T)
    assert (raised.value.origin.op, raised.value.origin.name) == ("add", "out")
    assert f"first at {np.argwhere(~np.isfinite(values.T))[0].tolist()}" in str(raised.value)


def program(block):
    x = block.watch(np.array([0.0, 1e-9, 300.0], np.float32), "x")
    square = np.square(x + 1)  # square
    return np.tanh(x + 1) + square * np.log(x)


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (1, "log:origin multiply:echo add:echo"),
        (2, "square:range log:origin multiply:echo add:echo"),
        (3, "add:tensor square:range add:tensor tanh:tensor log:origin multiply:echo add:echo"),
    ],
)
def test_levels(level, expected, tmp_path, caplog):
    with diffcheck.trace(level, log=tmp_path / "new" / "run.jsonl") as block:
        program(block)
    assert [f"{each.op}:{each.event}" for each in block.records] == expected.split()
    assert list(diffcheck.read_trace(tmp_path / "new" / "run.jsonl")) == list(block.records)
    assert "Inf born in log" in caplog.text


def test_level_2_counts_overflow_and_underflow(caplog):
    with diffcheck.trace(2) as block:
        block.watch(np.array([1e-9, 1e-9, 1e5, 1.0, 0.0], np.float32)) * 1
        block.watch(np.array([1e-9, 1e5])) * 1
    assert [(each.overflow, each.underflow) for each in block.records] == [(1, 2)]
    assert "in float16 1 would overflow and 2 underflow" in caplog.text


def test_level_0_records_only_origins():
    with pytest.raises(diffcheck.NonFiniteError), diffcheck.trace() as block:
        program(block)
    assert [(each.op, each.inputs[0].name) for each in block.records] == [("log", "x")]


@pytest.fixture
def log(tmp_path):
    with diffcheck.trace(3, log=tmp_path / "run.jsonl") as block:
        program(block)
    return tmp_path / "run.jsonl"


def test_a_log_is_strict_json_with_a_header(log):
    lines = [json.loads(line, parse_constant=pytest.fail) for line in log.read_text().splitlines()]
    assert lines[0] == {"format": "diffcheck-trace", "version": 2, "level": 3, "records": 7}
    assert (lines[2]["file"], lines[2]["line"]) == (__file__, marked("square"))


def test_a_log_that_was_cut_anywhere_reads_up_to_the_cut(log):
    whole, content = list(diffcheck.read_trace(log)), log.read_bytes()
    for end in range(content.index(b"\n"), len(content) - 1, 7):
        log.write_bytes(content[:end])
        complete = (content[:end] + content[end : end + 1].strip(content.replace(b"\n", b""))).count(b"\n") - 1
        with pytest.warns(UserWarning, match="cut short here|but its run wrote 7"):
            assert list(diffcheck.read_trace(log)) == whole[:complete]


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
def test_a_log_that_was_sorted_and_indented_reads_the_same_and_can_be_replaced(log, indent):
    records = list(diffcheck.read_trace(log))
    assert any(each.inputs for each in records)
    lines = (json.dumps(json.loads(line), sort_keys=True, indent=indent) for line in log.read_text().splitlines())
    log.write_text("".join(f"  {line}\n\n" for line in lines), newline="\r\n")
    assert list(diffcheck.read_trace(log)) == records
    diffcheck.trace(log=log)
    assert not list(diffcheck.read_trace(log))


@given(st.data())
def test_a_damaged_log_gives_a_clear_error_or_a_comparison(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("logs")
    with diffcheck.trace(3, log=folder / "whole.jsonl") as block:
        program(block)
    pieces = re.split(rb"([,:\n])", (folder / "whole.jsonl").read_bytes())
    odd = st.sampled_from([b"-1", b"0", b"1e999", b"9" * 400, b"null", b"[[]]", b"\n{\n", b'"\\ud800"'])
    pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(odd | st.binary(max_size=4))
    (folder / "damaged.jsonl").write_bytes(b"".join(pieces))
    result = CliRunner().invoke(main, ["compare", str(folder / "whole.jsonl"), str(folder / "damaged.jsonl")])
    assert result.exception is None or isinstance(result.exception, SystemExit)
    assert result.exit_code != 2 or "damaged.jsonl" in result.output


def test_a_log_as_windows_saves_it(log):
    whole = list(diffcheck.read_trace(log))
    log.write_bytes(b"\xef\xbb\xbf\r\n" + log.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list(diffcheck.read_trace(log)) == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace('"nan":0', '"nan":"0"', 1), "line 2: damaged"),
        (lambda text: text.replace('"sketch":[', '"sketch":["0",', 1), "line 2: damaged"),
        (lambda text: text.replace('"reads":[]', '"reads":[[]]', 1), "line 2: damaged"),
        (lambda text: text.replace('"nan":0,', "", 1), "line 2: damaged"),
        (lambda text: text.replace('"scale":null', '"scale":NaN', 1), "line 2: damaged"),
        (lambda text: text.replace('"scale":null', '"scale":1e999', 1), "line 2: damaged"),
        (lambda text: text.replace("\n", "\n{\n", 1), "line 2: damaged"),
        (lambda text: text + "[1]\n", "line 9: damaged"),
        (lambda text: text + "[" * 100_000 + "\n", "line 9: damaged"),
        (lambda text: text + "1" * 2 * MAX_LINE, "line 9: over the limit"),
        (lambda text: "", "not a trace log"),
        (lambda text: "loss 2.5\n", "not a trace log"),
    ],
)
def test_a_bad_log_is_refused(log, change, message):
    log.write_text(change(log.read_text()))
    with pytest.raises(diffcheck.UsageError, match=message):
        list(diffcheck.read_trace(log))


def test_a_log_replaces_only_a_log(log, tmp_path):
    diffcheck.trace(log=log)
    assert not list(diffcheck.read_trace(log))
    (script := tmp_path / "train.py").write_text("work")
    with pytest.raises(diffcheck.UsageError, match="not a trace log"):
        diffcheck.trace(log=script)
    assert script.read_text() == "work"
    with pytest.raises(diffcheck.UsageError, match="Can't write"):
        diffcheck.trace(log=tmp_path)


def test_a_block_can_be_entered_again_but_not_twice(tmp_path):
    block = diffcheck.trace(1, log=tmp_path / "run.jsonl")
    for _ in range(2):
        with block:
            np.log(block.watch(np.zeros(1)))
            block.step()
    assert [each.step for each in diffcheck.read_trace(tmp_path / "run.jsonl")] == [0, 1]
    with block, pytest.raises(diffcheck.UsageError, match="running already"):
        block.__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_roles": "forward,backwrd"}, "Unknown role 'backwrd'. Did you mean backward"),
        ({"only_roles": ["optimiser"]}, "Did you mean optimizer"),
        ({"skip_ops": "backward"}, "is a role.*skip_roles"),
        ({"only_roles": "loss", "skip_roles": "loss"}, "no role"),
        ({"only_ops": 3}, "not a list of names"),
        ({"skip": "log"}, "Unknown option 'skip'. Did you mean skip_ops"),
        ({"level": 4}, "Unknown level"),
        ({"level": 1, "immediate": True}, "can't raise at the op"),
        *(({"steps": steps}, "no window of steps") for steps in ("5:2", "1-3", -1, range(0, 9, 2), "1 2", (1, 2, 3))),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(diffcheck.UsageError, match=message):
        diffcheck.trace(**options)


def logged_steps(**options):
    with diffcheck.trace(**options) as block:
        for _ in range(4):
            np.log(block.watch(np.zeros(1), "h.1.weight"))
            block.step()
    return [each.step for each in block.records]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("steps", "1:3", [1, 2]),
        ("steps", "2", [2]),
        ("steps", ":1", [0]),
        ("skip_ops", "exp, LOG", []),
        ("skip_ops", "log:h.1", []),
        ("skip_ops", "log:h.10,log:eight", [0, 1, 2, 3]),
        ("only_ops", "l*:weight", [0, 1, 2, 3]),
        ("skip_roles", "forward", []),
        ("only_roles", "backward,loss", []),
    ],
)
def test_filters_by_argument_and_by_environment(name, value, expected, monkeypatch):
    assert logged_steps(level=1, **{name: value}) == expected
    monkeypatch.setenv(f"DIFFCHECK_TRACE_{name.upper()}", value)
    monkeypatch.setenv("DIFFCHECK_TRACE_LEVEL", "1")
    assert logged_steps() == expected


def test_an_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("DIFFCHECK_TRACE_LEVEL", "1")
    assert caught(lambda: diffcheck.check_numerics(math.nan), level=0).origin.nan == 1
    monkeypatch.setenv("DIFFCHECK_TRACE_SKIP_ROLES", "forwrd")
    with pytest.raises(diffcheck.UsageError, match="Did you mean forward"):
        diffcheck.trace()
