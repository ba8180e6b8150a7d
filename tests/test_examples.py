"""The examples that check code from PyPI. Their packages come with the extra `examples`."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


def needs(*packages):
    if missing := [each for each in packages if importlib.util.find_spec(each) is None]:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{missing[0]} is not installed")


def test_rewrites_of_llama_layers(python):
    needs("torch", "transformers")
    result = python(EXAMPLES / "third_party_transformers.py")
    assert result.returncode == 0, result.stderr
    assert (
        result.stdout.count(" on torch: ok") == 3 and "only when the largest |hidden_states| is below" in result.stdout
    )


@pytest.mark.parametrize("kernels", [("softmax", "relu_squared", "kl_div", "tvd"), ("rope",)], ids=" ".join)
def test_ligers_sound_kernels(kernels, python):
    needs("liger_kernel", "triton")
    result = python(EXAMPLES / "third_party_liger.py", *kernels)
    assert result.stdout.count(" on torch: ok") == len(kernels), result.stdout + result.stderr


def test_ligers_cross_entropy_on_transposed_logits(python):
    needs("liger_kernel", "triton")
    if (version := importlib.metadata.version("liger-kernel")) != "0.8.7":
        pytest.skip(f"the fault was seen in 0.8.7, not {version}")
    printed = python(EXAMPLES / "third_party_liger.py", "cross_entropy").stdout
    assert "wrong gradient of logits" in printed and "only when logits is transposed" in printed
