import json
import os
import shlex
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ROOT

from diffcheck.cli import main
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.running.registry import why_unavailable

# Ops whose native gradient is wrong, or whose worker dies: the run's own paths, without a fault in a framework.
FAULTY_OPS = """
import os, time, diffcheck

@diffcheck.op("x[...]")
def a_wrong_square(xp, x):
    return x * x, lambda g: g * x * (2 if os.environ.get("FIXED") else 3)

@diffcheck.op("x[...]")
def dies(xp, x):
    os._exit(1)

@diffcheck.op("x[...]")
def waits(xp, x):
    time.sleep(600)
"""
NATIVE = ("--backends", "numpy", "--dtypes", "float64", "--module", "faulty")


@pytest.fixture(autouse=True)
def faulty_module(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_OPS)


@pytest.mark.slow
def test_run_ignores_the_users_pytest_setup_and_gives_the_same_results_with_any_workers(cli, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit")
    (tmp_path / "strategies.py").write_text("raise SystemExit")
    for workers in "02":
        result = cli(
            "run",
            "relu",
            "embedding",
            "--backends=numpy",
            "-n",
            workers,
            "--json",
            f"{workers}.json",
            PYTEST_ADDOPTS="-x -y",
            CI="1",
        )
        assert result.returncode == 0, result.stdout + result.stderr
    assert "relu" in result.stdout and "204 ok" in result.stdout
    results = json.loads((tmp_path / "2.json").read_text())
    assert results == json.loads((tmp_path / "0.json").read_text())
    assert (results["version"], results["findings"], len(results["checks"])) == (1, [], 8)
    assert sum(check["cases"] for check in results["checks"] if check["name"] == "relu") >= 72


@pytest.mark.slow
def test_a_finding_is_printed_saved_and_replayed_by_the_printed_command(cli, tmp_path):
    result = cli("run", "a_wrong_square", *NATIVE, "-n", "2", "--json", "results.json")
    assert result.returncode == 1
    (finding,) = json.loads((tmp_path / "results.json").read_text())["findings"]
    assert (finding["name"], finding["backend"], finding["dtype"], finding["known"]) == (
        "a_wrong_square",
        "numpy",
        "float64",
        False,
    )
    assert "gradient of x: got 3, expected 2" in result.stdout
    command = shlex.split(result.stdout.split("replay: diffcheck ")[1].splitlines()[0])
    assert (cli(*command).returncode, cli(*command, FIXED="1").returncode) == (1, 0)


@pytest.mark.slow
def test_strict_shows_a_known_deviation_with_the_other_backends_beside_it(cli, live):
    live("torch-half-precision-accumulator")
    arguments = ("run", "embedding", "--backends=torch", "--dtypes=bfloat16", "-n0", "--examples=40")
    assert cli(*arguments).returncode == 0
    result = cli(*arguments, "--strict")
    assert result.returncode == 1
    assert "got 256, expected 512" in result.stdout and "beside it: numpy 512" in result.stdout


@pytest.mark.slow
def test_a_dead_worker_is_never_a_pass(cli):
    result = cli("run", "dies", "relu", *NATIVE, "-n", "2")
    assert result.returncode == 1
    assert "dies-numpy-eager-float64] did not finish" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_ctrl_c_keeps_what_was_found(tmp_path, workers):
    command = [
        sys.executable,
        "-m",
        "diffcheck",
        "run",
        "a_wrong_square",
        "waits",
        *NATIVE,
        "-n",
        workers,
        "--json",
        "r.json",
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    ) as process:
        for _ in range(1200):
            if list(tmp_path.glob("diffcheck-findings/*.json")) or process.poll() is not None:
                break
            time.sleep(0.1)
        time.sleep(0.5)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert "Interrupted" in output and "got 3, expected 2" in output
    assert len(json.loads((tmp_path / "r.json").read_text())["findings"]) == 1


def test_list():
    rows = json.loads(CliRunner().invoke(main, ["list", "--json"]).output)
    assert {row["name"]: row["kind"] for row in rows} == dict.fromkeys(CATALOGUE, "op") | dict.fromkeys(
        OPTIMIZERS, "optimizer"
    )
    text = CliRunner().invoke(main, ["list"]).output
    assert (
        "gather(x[..., N], ids[..., K]: ids(N), axis=)\n    numpy, cupy; torch: eager compile forward second;" in text
    )
    assert "no torch second: the framework has no such derivative rule" in text
    assert sum(row["kind"] == "op" and {"torch", "jax"} <= set(row["backends"]) for row in rows) >= 120


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run sofmax", "Did you mean softmax"),
        ("run --backends troch", "Did you mean torch"),
        ("run --dtypes flaot16", "Did you mean float16"),
        ("run --device gpu", "Give cpu, cuda, or another"),
        ("run --effort hard", "Valid names: deep, default, quick"),
        ("run --examples 0", "1 or more"),
        ("run -n many", "whole number, or auto"),
        (f"run --out {shlex.quote(__file__)}", "is a file"),
        ("replay nowhere.json", "nowhere.json: can't be read"),
        ("check numpy:tanh", "either --like"),
        ("check numpy --like tanh", "Write MODULE:FN"),
        ("check numpy:tanhh --like tanh", "Did you mean tanh"),
        ("check no_such_module:f --like tanh", "Can't import"),
        ("export sofmax", "Did you mean softmax"),
    ],
)
def test_wrong_usage_exits_2(arguments, message):
    result = CliRunner().invoke(main, shlex.split(arguments))
    assert result.exit_code == 2
    assert message in result.output


def test_a_missing_framework_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    result = CliRunner().invoke(main, ["run", "--backends", "jax"])
    assert result.exit_code == 2 and "pip install jax optax" in result.output


@pytest.mark.skipif(why_unavailable("cupy", "cuda") is None, reason="there is a GPU")
def test_a_gpu_that_was_asked_for_is_required():
    result = CliRunner().invoke(main, ["run", "--device", "cuda", "--backends", "cupy"])
    assert result.exit_code == 2 and "cupy" in result.output


@pytest.mark.slow
def test_replay_goes_on_after_a_bad_fixture_and_imports_nothing_that_one_names(cli, tmp_path):
    (tmp_path / "kernels.py").write_text("import numpy as np\nprint('imported')\ndef relu(x):\n    return np.abs(x)\n")
    result = cli("check", "kernels:relu", "--like", "relu", "--out", "kept")
    assert result.returncode == 1 and "kernels:relu as relu on numpy, float32: wrong output" in result.stdout
    assert cli(*shlex.split(result.stdout.split("replay: diffcheck ")[1].splitlines()[0])).returncode == 1

    (tmp_path / "kept" / "a.json").write_text("{")
    result = cli("replay", "kept", ROOT / "tests" / "regressions")
    assert result.returncode == 2
    assert "a.json: damaged" in result.stderr and "Pass --subject" in result.stderr
    assert "imported" not in result.stdout and ": passed" in result.stdout


def read_safetensors(path):
    """As a C++ or Rust suite would, from the format alone."""
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    about = header.pop("__metadata__")
    types = {"F32": "<f4", "F64": "<f8"}
    return about, {
        k: np.frombuffer(data[slice(*v["data_offsets"])], types[v["dtype"]]).reshape(v["shape"])
        for k, v in header.items()
    }


def test_exported_vectors_pass_a_sound_kernel_and_fail_a_faulty_one(tmp_path):
    result = CliRunner().invoke(
        main, ["export", "softmax", "--dtypes", "float32", "--examples", "40", "--out", str(tmp_path / "v")]
    )
    assert result.exit_code == 0, result.output
    passed = {True: 0, False: 0}
    for path in (tmp_path / "v").iterdir():
        about, tensors = read_safetensors(path)
        x, g, axis = tensors["input.x"], tensors["upstream.0"], json.loads(about["options"])["axis"]
        assert about["version"] == "1"
        for is_sound in passed:
            powers = np.exp(x - x.max(axis, keepdims=True) if is_sound else x)
            y = powers / powers.sum(axis, keepdims=True)
            results = {"output.0": y, "gradient.x": y * (g - (g * y).sum(axis, keepdims=True))}
            checked = [(got, tensors[f"expected.{key}"], tensors[f"allowed.{key}"]) for key, got in results.items()]
            passed[is_sound] += all(
                (np.isinf(allowed) | (abs(got - expected) <= allowed)).all() for got, expected, allowed in checked
            )
    assert passed[True] == 40 > passed[False]
