"""The examples that check code from PyPI. Their packages come with the extra `examples`."""

import gc
import importlib.metadata
import importlib.util
import os
from pathlib import Path

import pytest
from trace_helpers import marked

import diffcheck

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.examples]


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


@pytest.fixture
def flax():
    needs("flax", "optax")
    return importlib.import_module("flax_programs")


def test_tracing_the_state_of_flax_modules(flax):
    step, parts = diffcheck.traced(flax.nnx_step), flax.nnx_parts()
    step(*parts, 1.0)
    with pytest.raises(diffcheck.NonFiniteError) as raised:
        step(*parts, 0.0)
    assert (raised.value.origin.gradient_of, raised.value.origin.line) == ("sqrt", marked("root", flax.__file__))
    assert raised.value.reached.name.startswith("model.")

    model, optimizer = flax.nnx_parts()
    step = diffcheck.traced(lambda shift: flax.nnx_step(model, optimizer, shift))
    step(1.0)
    with pytest.raises(diffcheck.NonFiniteError, match="pass all state as arguments"):
        step(0.0)
    assert optimizer.step[...] == 2


@pytest.mark.filterwarnings("error:The loss scaler")
def test_tracing_flaxs_dynamic_scale(flax):
    with diffcheck.trace() as block:
        assert flax.train(diffcheck.traced(flax.scaled_step()), 3, scale=2048.0) == 512
    assert [each.scale for each in block.records] == [2048, 1024]

    def origin(step, steps, **options):
        with pytest.raises(diffcheck.NonFiniteError) as raised:
            flax.train(diffcheck.traced(step), steps, **options)
        assert raised.value.origin.line == marked("scaled", flax.__file__)
        return raised.value.origin.op, raised.value.origin.step

    def without_the_norm(step):
        return lambda w, scale: step(w, scale)[:2]

    assert origin(flax.scaled_step(guards=False), 1) == ("cast", 0)
    assert origin(flax.scaled_step(1e-3, shift=0.0), 1) == ("divide", 0)
    assert origin(without_the_norm(flax.scaled_step(1e6)), 20, scale=8.0) == ("cast", 3)
    assert origin(without_the_norm(flax.scaled_step()), 20, minimum_scale=65536.0) == ("cast", 9)
    with pytest.warns(UserWarning, match=r"skipped every traced step \(3\)"):
        flax.train(diffcheck.traced(without_the_norm(flax.scaled_step())), 3)
        gc.collect()
    flax.train(diffcheck.traced(lambda w, scale: (w + 1, scale)), 12)
    gc.collect()
