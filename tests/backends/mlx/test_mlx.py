"""The tutorial's plug-in, as `pip install ./examples/mlx_backend` leaves it."""

import pytest

pytestmark = pytest.mark.slow
RUN = ("--backends=mlx", "--dtypes=float32", "--effort=quick", "-n0")


def test_its_ops_run_and_the_gradient_of_elu_is_found(mlx, cli, python, tmp_path):
    # Each signature of MLX's activations would cost a second of C++.
    result = cli("run", "elu,sum,softmax,sgd", *RUN, MLX_DISABLE_COMPILE="1")
    assert result.stdout.count("48 ok") == 3, result
    if not mlx.isnan(mlx.grad(pytest.importorskip("mlx.nn").elu)(mlx.array(100.0))):
        pytest.skip("the gradient of elu no longer overflows")
    assert "x = 100\n" in result.stdout and "gradient of x: got nan, expected 1" in result.stdout
    repros = [python(path, MLX_DISABLE_COMPILE="1") for path in tmp_path.glob("diffcheck-findings/elu*.py")]
    assert repros and all(each.returncode == 1 and each.stdout.startswith("got ") for each in repros)


def test_a_crash_is_a_finding_although_the_script_has_used_mlx(mlx, python):
    start = "import mlx.core as mx, mlx.nn as nn\nprint(mx.exp(mx.ones(1)))\n"
    if python("-c", start + "print(nn.log_softmax(mx.zeros((1, 1))))").returncode == 0:
        pytest.skip("log_softmax no longer crashes")
    check = """import diffcheck
limits = diffcheck.Limits(ranks=2, sizes={"N": [1]}, forward_only=True)
print(diffcheck.check(lambda x: nn.log_softmax(x), "log_softmax", dtypes="float32", strict=True, limits=limits))"""
    result = python("-c", start + check)
    assert result.returncode == 0 and "on mlx, float32: crashes with ProcessDied\n  x = [[0]]" in result.stdout, result
