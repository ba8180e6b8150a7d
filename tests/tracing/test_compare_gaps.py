"""What `diffcheck compare` couldn't read is never agreement."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import diffcheck
from diffcheck.cli import main

AGREE, DIFFER, NO_VERDICT = 0, 1, 2
OLD_HEADER = '{"format": "diffcheck-trace", "version": 1, "level": 3}\n'
OLD_RECORD = (  # as version 0.1.0 wrote it
    '{"dtype":"float64","shape":[2],"elements":2,"nan":0,"inf":0,"zeros":0,"min":1.0,"max":MAX,"mean":1.5,'
    '"overflow":null,"underflow":null,"device":"cpu","name":null,"event":"tensor","op":"OP","role":"forward",'
    '"step":0,"module":null,"file":"train.py","line":4,"gradient_of":null,"rule":null,"scale":null,"inputs":[]}\n'
)
HINT = "[device=gpu:0, op=exp, tensor=x, dtype=fp32]"
FINITE = f"[PRECISION] in {HINT}, numel=8, num_zero=0, max=2.000000e+00, min=1.000000e+00, mean=1.500000e+00\n"


@pytest.fixture
def compare(tmp_path):
    def run(a, b):
        for name, text in (("a", a), ("b", b)):
            (tmp_path / name).write_bytes(text.encode())
        result = CliRunner().invoke(main, ["compare", str(tmp_path / "a"), str(tmp_path / "b")], catch_exceptions=False)
        assert ("agree" in result.output.replace(str(tmp_path), "")) == (result.exit_code == AGREE), result.output
        return result

    return run


def run_steps(block, count=2, factor=2.0):
    for _ in range(count):
        np.exp(block.watch(np.array([1.0, 2.0])) * factor) + 1
        block.step()


@pytest.fixture
def logged(tmp_path):
    def run(program=run_steps, **options):
        with diffcheck.trace(3, log=tmp_path / "run", **options) as block:
            program(block)
        return (tmp_path / "run").read_text()

    return run


def old_log(ops=("multiply", "exp", "add"), largest=2.0):
    return OLD_HEADER + "".join(OLD_RECORD.replace("OP", op).replace("MAX", str(largest)) for op in ops)


def paddle_log(ops=("multiply", "exp", "add"), largest=2.0):
    return "".join(FINITE.replace("exp", op).replace("2.000000e+00", f"{largest:e}") for op in ops)


@pytest.fixture(params=["ours", "old", "paddle"])
def logs(request, logged):
    """A whole log, and one that differs from its first record on."""
    if request.param == "ours":
        return logged(), logged(lambda block: run_steps(block, factor=3.0))
    make = old_log if request.param == "old" else paddle_log
    return make(), make(largest=3.0)


def cuts(text):
    """At and round each line break, and in between."""
    breaks = {at + shift for at, char in enumerate(text) if char == "\n" for shift in range(-13, 15)}
    return [text[:end] for end in sorted(breaks | set(range(0, len(text), 41))) if 0 <= end < len(text) - 1]


@pytest.mark.slow
def test_a_log_that_is_cut_anywhere(compare, logs):
    whole = logs[0]
    for cut in cuts(whole):
        assert compare(whole, cut).exit_code == compare(cut, whole).exit_code == NO_VERDICT, cut


def test_both_logs_cut_alike(compare, logs):
    whole = logs[0]
    for cut in cuts(whole):
        can_tell = '"records"' in whole or (whole[len(cut)] != "\n" and not cut.endswith("\n"))
        result = compare(cut, cut)
        if can_tell:
            assert result.exit_code == NO_VERDICT, cut
        else:
            assert result.exit_code == NO_VERDICT or "Neither log says where its run ended" in result.stderr


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_difference_before_the_cut_is_one(compare, logs, ending):
    result = compare(logs[0], logs[1][:-30] + ending)
    assert (result.exit_code, result.output.splitlines()[1].split(",")[0]) == (DIFFER, "  multiply")
    assert "could not be compared in full" in result.output


@pytest.mark.parametrize(
    "save", [str, str.rstrip, lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n\r\n")]
)
def test_whole_logs_however_they_are_saved(compare, logs, save):
    whole, other = logs
    assert compare(whole, save(whole)).stdout == compare(whole, whole).stdout
    assert (compare(whole, save(whole)).exit_code, compare(whole, save(other)).exit_code) == (AGREE, DIFFER)


def test_a_nan_after_the_other_logs_cut_is_no_difference(compare):
    whole = paddle_log().replace("1.500000e+00", "nan")
    assert compare(whole, whole[:-30]).exit_code == compare(whole[:-30], whole).exit_code == NO_VERDICT


def test_an_old_log_beside_a_new_one(compare, logged):
    new = logged()
    result = compare(new, OLD_HEADER + new.partition("\n")[2])
    assert (result.exit_code, result.stderr) == (AGREE, "")


def test_a_record_that_is_missing_from_the_middle(compare, logged):
    lines = logged().splitlines(keepends=True)
    result = compare("".join(lines), "".join(lines[:2] + lines[3:]))
    assert (result.exit_code, "has 5 records, but its run wrote 6" in result.output) == (NO_VERDICT, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": ":1"}, "has 3 more records after"),
        ({"steps": "1:"}, "Nothing of step 0"),
        ({"only_ops": "add"}, "Only 2 of 6 records"),
    ],
)
def test_whole_logs_that_share_too_little(compare, logged, options, message):
    result = compare(logged(), logged(**options))
    assert (result.exit_code, message in result.output) == (NO_VERDICT, True)


def test_an_op_that_only_one_whole_log_has_at_its_end(compare, logged):
    def program(block, extra):
        x = block.watch(np.ones(2))
        for _ in range(10):
            x = x + 1
        return np.sqrt(x) if extra else x

    longer, shorter = logged(lambda block: program(block, True)), logged(lambda block: program(block, False))
    result = compare(longer, shorter)
    assert (result.exit_code, "Only A has this result" in result.output) == (NO_VERDICT, True)
    assert "sqrt, forward" in result.output and "check_model" in result.output
    assert compare(old_log(["add"] * 20 + ["sqrt"]), old_log(["add"] * 20)).exit_code == NO_VERDICT


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), RuntimeError(), SystemExit(1)], ids=repr)
@pytest.mark.parametrize(("steps", "status"), [(":", NO_VERDICT), (":2", AGREE)])
def test_runs_that_stop_count_only_if_they_got_through_their_steps(compare, tmp_path, stop, steps, status):
    with pytest.raises(type(stop)), diffcheck.trace(3, log=tmp_path / "run", steps=steps) as block:
        run_steps(block)
        raise stop
    log = (tmp_path / "run").read_text()
    assert compare(log, log).exit_code == status


def stated(path):
    return json.loads(path.read_text().partition("\n")[0])["records"]


def test_a_log_is_whole_only_between_the_times_that_its_block_is_open(tmp_path):
    block = diffcheck.trace(3, log=tmp_path / "run")
    for count in (3, 6):
        with block:
            assert stated(tmp_path / "run") is None
            run_steps(block, 1)
        assert stated(tmp_path / "run") == count


def test_a_traced_function_ends_its_own_log_but_not_a_blocks(jax, tmp_path):
    diffcheck.traced(jax.numpy.exp, level=3, log=tmp_path / "own")(np.ones(2))
    assert stated(tmp_path / "own") == 2
    with diffcheck.trace(3, log=tmp_path / "run"):
        diffcheck.traced(jax.numpy.exp)(np.ones(2))
        assert stated(tmp_path / "run") is None


def test_a_file_that_has_taken_the_logs_place_is_left_alone(tmp_path):
    with diffcheck.trace(log=tmp_path / "run") as block:
        run_steps(block)
        (tmp_path / "run").write_text("notes")
    assert (tmp_path / "run").read_text() == "notes"


def read_one(tmp_path, line):
    (tmp_path / "one").write_text(line)
    (record,) = diffcheck.read_trace(tmp_path / "one")
    return record


NANS = "nan -nan NaN NAN -nan(ind) nan(snan) nan(0x400000) NaNQ -1.#IND 1.#QNAN 1.#SNAN0e+000 -1.#IND00e+000".split()
INFS = "inf -inf +inf INF Inf Infinity -infinity 1.#INF -1.#INF00e+000".split()


@pytest.mark.parametrize("counts", ["num_nan={}, num_inf={}, num_zero=0, ", "find_nan={}, find_inf={}, ", ""])
@pytest.mark.parametrize("spelling", NANS + INFS)
def test_every_spelling_of_paddles(compare, tmp_path, spelling, counts):
    nan, inf = (1, 0) if spelling in NANS else (0, 1)
    values = f"{counts.format(nan, inf)}max={spelling}, min=1.000000e+00, mean={spelling}"
    line = f"[PRECISION] {'[ERROR] ' if counts else ''}in {HINT}, numel=8, {values}"
    record = read_one(tmp_path, line)
    assert (record.nan, record.inf, record.min, record.max, record.mean) == (nan, inf, 1.0, None, None)
    result = compare(FINITE * 3, f"{FINITE}{line}\n{FINITE}")
    assert (result.exit_code, f"only B has {'NaN' if nan else 'Inf'}" in result.output) == (DIFFER, True)


@pytest.mark.parametrize(
    ("hint", "values", "dtype"),
    [
        ("[op=exp] [tensor=x] [dtype=float]", "max=2.000000e+00, min=-1.000000e-05, mean=1.500000e+00===", "float32"),
        (HINT.replace("fp32", "double"), "max=2, min=-1e-05, mean=1.5", "float64"),
        (HINT.replace("fp32", "::paddle::platform::bfloat16"), "max=2, min=-1e-05, mean=1.5", "bfloat16"),
        (HINT, "max=2.000000e+000, min=-1.000000e-005, mean=1.500000e+000", "float32"),
        (HINT, "max=2.000000e+00, min=-1.000000e-05, mean=1.500000e+00epoch 2", "float32"),
    ],
)
def test_paddles_other_forms(tmp_path, hint, values, dtype):
    record = read_one(tmp_path, f"===[PRECISION] in {hint}, numel=8, {values}\n")
    assert (record.op, record.name, record.dtype) == ("exp", "x", dtype)
    assert (record.max, record.min, record.mean) == (2, -1e-5, 1.5)


@pytest.mark.parametrize(
    "line",
    [
        FINITE.replace("max=2.000000e+00", "max=?"),
        FINITE.replace("num_zero", "num_other"),
        FINITE.replace("] in", "] [ERROR] in"),
        FINITE.replace("1.500000e+00", "-nan(i"),
        FINITE.replace("tensor=x", "tensor=\nx"),
        FINITE[30:],
        FINITE[:46] + FINITE,
    ],
)
def test_a_line_that_looks_like_paddles_but_cannot_be_read(compare, line):
    log = FINITE + line + FINITE
    result = compare(log, log)
    assert (result.exit_code, "can't read the PaddlePaddle record in line 2" in result.output) == (NO_VERDICT, True)
    assert compare(line, line).exit_code == NO_VERDICT


def test_other_output_between_paddles_lines_changes_nothing(compare):
    noise = "[PRECISION] 0.93 [RECALL] 0.8\n[\n1]\n{\nnumel=8, max of all=3\n 50%|##  |\r"
    whole = paddle_log()
    result = compare(whole, noise + whole.replace("\n", "\n" + noise))
    assert (result.exit_code, result.stdout) == (AGREE, compare(whole, whole).stdout)


def test_the_evidence_has_the_mean_where_only_that_differs(compare):
    record = OLD_RECORD.replace("MAX", "2.0").replace("OP", "exp")
    result = compare(OLD_HEADER + record, OLD_HEADER + record.replace('"mean":1.5', '"mean":1.25'))
    assert result.exit_code == DIFFER and "mean 1.5" in result.output and "mean 1.25" in result.output
