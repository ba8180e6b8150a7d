"""A jax function against a torch original, paired by value."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import diffcheck

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
jnp, nn = jax.numpy, torch.nn

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torch_to_jax_port.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gelu", "layer", "says"),
    [
        (partial(jax.nn.gelu, approximate=False), None, ""),
        (jax.nn.gelu, "blocks.0.act", "wrong output"),
        (lambda x: x * (x > 1), "blocks.0.act", "never produces its output"),
    ],
)
def test_the_example(gelu, layer, says):
    torch.manual_seed(0)
    original, ids = EXAMPLE["Transformer"](), torch.randint(100, (2, 16))
    report = diffcheck.check_model(EXAMPLE["ported"](original, gelu), like=original, inputs=(ids,))
    assert report.ok == (layer is None) and any(each.startswith("gradients") for each in report.not_tested), report
    assert layer is None or (report.findings[0].layer == layer and says in str(report.findings[0])), report


def channels_last(original, dtype="float32", eps=1e-5):
    """The norm is folded into the convolution, whose own output the port therefore never has."""
    own = {name: jnp.asarray(x.numpy()) for name, x in original.state_dict().items()}
    scale = own["1.weight"] * jax.lax.rsqrt(own["1.running_var"] + eps)
    kernel = (own["0.weight"].transpose(2, 3, 1, 0) * scale).astype(dtype)
    shift = ((own["0.bias"] - own["1.running_mean"]) * scale + own["1.bias"]).astype(dtype)

    def port(x):
        x = x.transpose(0, 2, 3, 1).astype(dtype)
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jnp.tanh(y + shift).transpose(0, 3, 1, 2)

    return port


@pytest.fixture
def convolutional():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Tanh()).eval()
    original[1].running_var.uniform_(0.05, 0.2)
    return original, (np.random.default_rng(0).normal(size=(2, 3, 9, 7)).astype("float32"),)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transposed_and_folded_layers_pass(dtype, convolutional):
    original, inputs = convolutional
    report = diffcheck.check_model(channels_last(original, dtype), like=original, inputs=inputs)
    assert report.ok and "0 on their own" in str(report), str(report)
    assert {row.layer for row in report.layers if row.status == "passed"} >= {"1", "2"}


@pytest.mark.slow
def test_a_repro_takes_the_ports_layer(convolutional, tmp_path, python):
    original, inputs = convolutional
    port = channels_last(original)
    (finding,) = diffcheck.check_model(lambda x: port(x) * 1.001, like=original, inputs=inputs).findings
    assert finding.layer == ""
    original.append(nn.Softsign())
    finding = diffcheck.check_model(lambda x: port(x) / 5, like=original, inputs=inputs).findings[0]
    for layer, status in (("lambda x: x / 5", 1), ("torch.nn.Softsign()", 0)):
        (tmp_path / "repro.py").write_text(finding.repro().replace("layer = None", f"layer = {layer}"))
        assert (result := python("repro.py")).returncode == status and "expected" in result.stdout, result.stderr


def test_a_port_that_cannot_be_traced_is_judged_as_a_whole(convolutional):
    original, inputs = convolutional
    sound, wrong = channels_last(original), channels_last(original, eps=1e-3)
    report = diffcheck.check_model(lambda x: np.asarray(sound(x)), like=original, inputs=inputs)
    assert report.ok and "can't trace" in str(report)
    assert not diffcheck.check_model(lambda x: np.asarray(wrong(x)), like=original, inputs=inputs).ok
