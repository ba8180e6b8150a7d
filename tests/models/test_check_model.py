"""`check_model` names the layer of each planted bug, and passes sound rewrites."""

import copy
import gc
import random

import pytest

import diffcheck

torch = pytest.importorskip("torch")

import tiny_models as tiny  # noqa: E402
from tiny_models import changed  # noqa: E402
from torch import nn  # noqa: E402

ATTENTION, MLP = "blocks.1.attention", "blocks.1.mlp"


def swapped(model):
    mlp = copy.deepcopy(model).get_submodule(MLP)
    return changed(model, MLP, gate=mlp.up, up=mlp.gate)


def untied(model):
    return changed(model, "head", weight=nn.Parameter(model.head.weight.detach().clone()))


# Each with its layer, and a part of its headline.
BUGS = {
    "gelu for silu": (lambda m: changed(m, MLP, act=nn.GELU()), f"{MLP}.act", "wrong output"),
    "eps": (lambda m: changed(m, "blocks.0.norm2", eps=1e-4), "blocks.0.norm2", "wrong output"),
    "rotary base": (lambda m: changed(m, ATTENTION, base=5e5), ATTENTION, "wrong input of submodule out"),
    "merged heads": (lambda m: changed(m, ATTENTION, transposes=False), ATTENTION, "wrong input of submodule out"),
    "mask": (lambda m: changed(m, ATTENTION, diagonal=2), ATTENTION, "wrong input of submodule out"),
    "bias": (lambda m: changed(m, f"{MLP}.down", bias=None), f"{MLP}.down", "wrong output"),
    "residual": (lambda m: changed(m, "blocks.0", tiny.WithoutResidual), "blocks.0", "wrong output"),
    "swapped projections": (swapped, f"{MLP}.gate", "wrong output"),
    "one element": (lambda m: changed(m, MLP, act=tiny.SpoilsOneElement()), f"{MLP}.act", "wrong output"),
    "backward": (lambda m: changed(m, f"{MLP}.act", tiny.CustomSilu, gain=1.03), f"{MLP}.act", "gradient of input"),
    "weight's gradient": (lambda m: changed(m, f"{MLP}.up", tiny.DetachedLinear), f"{MLP}.up", "gradient of weight"),
    "tied weight's gradient": (lambda m: changed(m, "head", tiny.DetachedLinear), "head", "gradient of weight"),
    "untied": (untied, "embedding", "gradient of weight"),
    "cut off": (lambda m: changed(m, f"{MLP}.up", tiny.CutOffLinear), f"{MLP}.up", "no gradient of output"),
    "detached": (
        lambda m: changed(m, "blocks.1", tiny.WithDetachedBranch),
        "blocks.1",
        "output of submodule attention",
    ),
    "dropout left on": (lambda m: changed(m, MLP, drop=nn.Dropout()), f"{MLP}.drop", "another result"),
    "in a fused layer": (lambda m: tiny.with_fused_qkv(m, diagonal=2), ATTENTION, "wrong input of submodule out"),
    "inlined": (lambda m: tiny.without_act(m, tiny.InlinedRelu), MLP, "never produces the output of submodule act"),
    "one module renamed": (
        lambda m: tiny.without_act(m, tiny.RenamedRelu, activation=nn.ReLU()),
        f"{MLP}.act",
        "never produces its output",
    ),
    "renamed": (lambda m: tiny.Renamed(changed(m, MLP, act=nn.ReLU())), f"{MLP}.act", "never produces its output"),
    "renamed, backward": (
        lambda m: tiny.Renamed(changed(m, f"{MLP}.act", tiny.CustomSilu, gain=1.03)),
        f"{MLP}.act",
        "gradient of input",
    ),
}
SOUND = {
    "a copy": copy.deepcopy,
    "fused QKV": tiny.with_fused_qkv,
    "SDPA": lambda m: changed(m, ATTENTION, tiny.Sdpa),
    "reordered sums": lambda m: changed(m, f"{MLP}.down", tiny.LinearInHalves),
    "float32 norm": lambda m: changed(m, "blocks.0.norm1", tiny.Float32Norm),
    "custom backward": lambda m: changed(m, f"{MLP}.act", tiny.CustomSilu),
    "checkpoint": lambda m: changed(m, "blocks.0", tiny.Checkpointed),
    "folded scale": tiny.with_folded_scale,
    "renamed": tiny.Renamed,
    "train mode": lambda m: copy.deepcopy(m).train(),
}
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]


@pytest.fixture
def check():
    original, ids = tiny.decoder()
    return lambda change, dtype=torch.float32, **more: diffcheck.check_model(
        change(original).to(dtype), like=original, inputs=(ids,), **more
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_laid_at_its_own_layer_alone(bug, dtype, check):
    change, layer, says = BUGS[bug]
    report = check(change, dtype)
    assert report.findings[0].layer == layer and says in str(report.findings[0]).splitlines()[0], report
    assert len(report.findings) == 1 + (bug == "swapped projections"), report


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rewrite", SOUND)
def test_a_sound_rewrite_passes(rewrite, dtype, check):
    report = check(SOUND[rewrite], dtype)
    assert report.ok, report
    assert [each.excuse for each in report.warnings] == (["made up for"] if rewrite == "folded scale" else [])


def test_a_half_model_is_also_judged_in_float32(check):
    report = check(BUGS["eps"][0], torch.bfloat16)
    assert report.findings[0].case.dtype == "float32" and "times the error of sound rounding" in str(report)
    statuses = {row.dtype: row.status for row in report.layers if row.layer == "blocks.0.norm2"}
    assert statuses == {"bfloat16": "passed", "float32": "failed"}


def test_a_kernel_that_keeps_to_a_half_type_is_not_held_to_float32(check):
    def change(model):
        return changed(model, ATTENTION, tiny.HalfOnlySdpa)

    report = check(change, torch.bfloat16)
    assert report.ok and "float32 in blocks.*.attention" in str(report), report
    assert check(change).findings[0].layer == ATTENTION  # in a float32 model it loses digits


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("result", ["outputs", "gradients"])
def test_the_stated_resolution_is_caught(result, dtype, check):
    resolution = next(row for row in check(copy.deepcopy, dtype).accuracy if row.result == result).resolution
    assert resolution < 0.03

    def change(model):
        model = changed(model, f"{MLP}.act", tiny.CustomSilu, gain=1 + resolution * (result == "gradients"))
        if result == "outputs":
            model.get_submodule(f"{MLP}.act").register_forward_hook(lambda module, args, y: y * (1 + resolution))
        return model

    finding = check(change, dtype).findings[0]
    assert (finding.layer, getattr(torch, finding.case.dtype)) == (f"{MLP}.act", dtype)


class ReadsItsWeights(tiny.Mlp):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * nn.functional.linear(x, self.up.weight, self.up.bias))


def test_the_report_says_which_layers_were_judged_with_their_parent(check):
    report = check(lambda m: changed(m, MLP, ReadsItsWeights))
    assert report.ok and "not at all: blocks.*.mlp.up, blocks.*.mlp.drop." in str(report), report


def test_a_fault_in_every_layer_is_one_finding(check):
    report = check(lambda m: changed(changed(m, "blocks.0.mlp", act=nn.GELU()), MLP, act=nn.GELU()))
    assert [each.layer for each in report.findings] == ["blocks.0.mlp.act"]
    assert f"likewise in 1 more: {MLP}.act" in report.findings[0].diagnosis


@pytest.mark.parametrize(("bug", "hiding"), [("swapped projections", "down"), ("gelu for silu", "up")])
def test_a_wrong_layer_is_an_error_although_a_zero_weight_hides_it(bug, hiding):
    original, ids = tiny.decoder()
    for each in original.get_submodule(f"{MLP}.{hiding}").parameters():
        nn.init.zeros_(each)
    report = diffcheck.check_model(BUGS[bug][0](original), like=original, inputs=(ids,))
    assert report.findings and report.findings[0].layer == BUGS[bug][1], report


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1), (torch.bfloat16, 0.05)], ids=str)
def test_a_difference_that_cancels_is_a_warning(dtype, size):
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False)), torch.randn(64, 8)
    original[0].bias.data *= size
    report = diffcheck.check_model(changed(original, "0", bias=None).to(dtype), like=original, inputs=(x,))
    assert report.ok and [each.layer for each in report.warnings] == ["0"], report


def test_an_overflow_in_float16_names_its_layer():
    original, ids = tiny.decoder()
    original.get_submodule(MLP).up.weight.data *= 1e5
    finding = diffcheck.check_model(copy.deepcopy(original).half(), like=original, inputs=(ids,)).findings[0]
    assert finding.layer == f"{MLP}.up" and "beyond the range of float16" in str(finding)


@pytest.mark.slow
def test_the_callers_autocast_is_the_models():
    original, ids = tiny.decoder()
    with torch.autocast("cpu", torch.bfloat16):
        sound, wrong = (
            diffcheck.check_model(each, like=original, inputs={"ids": ids})
            for each in (original, changed(original, MLP, act=nn.GELU()))
        )
    assert sound.ok and sound.layers[0].dtype == "bfloat16", sound
    assert wrong.findings[0].layer == f"{MLP}.act"


def convolutional():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3))
    return nn.Sequential(*layers, nn.Dropout()), torch.randn(4, 3, 12, 12)


def test_both_models_and_the_random_state_are_left_as_they_were():
    original, x = convolutional()
    model = copy.deepcopy(original).bfloat16()
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    before, states = (
        copy.deepcopy([each.state_dict() for each in (model, original)]),
        (torch.get_rng_state(), random.getstate()),
    )
    report = diffcheck.check_model(model, like=original, inputs=(x,))
    assert report.ok and "Dropout was turned off in both models." in report.notes, report
    torch.testing.assert_close([each.state_dict() for each in (model, original)], before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient and (gradient == 1).all() and original[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert model.training and model[5].p == 0.5 and not model[0]._forward_hooks


@pytest.mark.slow
def test_no_run_outlives_its_check(check):
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert check(tiny.Renamed).ok
    before = tensors()
    assert check(tiny.Renamed).ok and tensors() == before


@torch.library.custom_op("diffcheck_tests::float32_exp", mutates_args=())
def float32_exp(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype is torch.float32
    return x.exp()


class Exp(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_an_op_of_the_original_that_has_no_float64_version():
    sound, wrong = (
        diffcheck.check_model(Exp(each), like=Exp(float32_exp), inputs=(torch.linspace(-9, 9, 300),))
        for each in (lambda x: 2 ** (x * 1.4426950408889634), lambda x: x.exp() * 1.001)
    )
    assert sound.ok and "float32_exp in the original" in str(sound) and wrong.findings, sound


def test_updated_buffers_are_results():
    original, x = convolutional()
    finding = diffcheck.check_model(changed(original, "1", momentum=0.2), like=original, inputs=(x,)).findings[0]
    assert finding.layer == "1" and "new value of running_" in str(finding)


class GarbageAtPadding(tiny.Mlp):
    def forward(self, x):
        return super().forward(x).masked_fill(self.padding[..., None], 7.0)


@pytest.mark.slow
def test_padding_is_left_out(check):
    padding = torch.arange(12) >= torch.tensor([[12], [8]])

    def change(model):
        return changed(model, "blocks.0.mlp", GarbageAtPadding, padding=padding)

    assert check(change).findings[0].layer == "blocks.0.mlp"
    assert check(change, ignore=padding).ok
    assert check(lambda m: changed(change(m), ATTENTION, base=10.0), ignore=padding).findings[0].layer == ATTENTION


def halving(graph, inputs):
    """A compiler that gets silu wrong."""
    for node in (each for each in graph.graph.nodes if each.target is torch.nn.functional.silu):
        node.target = torch.nn.functional.hardswish
    graph.recompile()
    return graph


@pytest.mark.slow
def test_compiled_models(check):
    assert check(lambda m: torch.compile(copy.deepcopy(m), backend="aot_eager")).ok
    assert check(lambda m: torch.compile(swapped(m), backend="aot_eager")).findings[0].layer == f"{MLP}.gate"
    report = check(lambda m: changed(m, "blocks.1", mlp=torch.compile(copy.deepcopy(m.blocks[1].mlp), backend=halving)))
    assert report.findings[0].layer == MLP and "wrong only as a compiled whole" in str(report), report


def test_a_crash_names_its_layer(check):
    finding = check(lambda m: changed(m, MLP, down=nn.Linear(3, 3))).findings[0]
    assert finding.layer == f"{MLP}.down" and "crashes with RuntimeError" in str(finding)


def test_an_output_of_another_shape_is_a_finding(check):
    assert "got [2, 12, 9], expected [2, 12, 50]" in str(
        check(lambda m: changed(m, "", head=nn.Linear(32, 9))).findings[0]
    )


def test_gradients_are_judged_under_inference_mode_too(check):
    with torch.inference_mode():
        assert "gradient of input" in str(check(BUGS["backward"][0]).findings[0])


def test_a_frozen_model_says_that_no_gradient_was_judged(check):
    report = check(lambda m: copy.deepcopy(m).requires_grad_(False))
    assert report.ok and any(each.startswith("gradients: no parameter") for each in report.not_tested)


def test_an_original_that_gives_nan_gets_no_verdict():
    original, ids = tiny.decoder()
    original.blocks[0].norm1.eps = -100.0
    report = diffcheck.check_model(copy.deepcopy(original), like=original, inputs=(ids,))
    assert not report.ok and not report.findings and report.problems


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"like": torch.relu}, "Give the original as a torch module"),
        ({"model": nn.ReLU}, "Give a torch module, or a jax function"),
        ({"inputs": (torch.ones(2, 5),)}, "The original crashes on the inputs"),
        ({"ignore": torch.ones(2, 3)}, "attention_mask == 0"),
        ({"ignore": torch.eye(7, dtype=torch.bool)}, "which no layer's tensors have"),
        ({"model": Noisy(), "like": Noisy()}, "draws random numbers"),
    ],
)
def test_bad_input(arguments, says):
    given = {"model": nn.Linear(4, 4), "like": nn.Linear(4, 4), "inputs": (torch.ones(2, 3, 4),)} | arguments
    with pytest.raises(diffcheck.UsageError, match=says):
        diffcheck.check_model(given.pop("model"), **given)


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["mask", "one element", "backward", "cut off", "detached", "dropout left on"])
@pytest.mark.long
def test_the_repro_runs_the_layer_alone_and_passes_once_it_is_mended(bug, check, tmp_path, python):
    finding = check(BUGS[bug][0], out=tmp_path).findings[0]
    (path,) = tmp_path.glob("*.py")
    assert "Decoder" not in path.read_text() and next(iter(finding.case.inputs.values())).shape[:2] == (2, 12)
    failed = python(path)
    assert failed.returncode == 1 and "expected" in failed.stdout, failed.stderr
    mends = {"'diagonal': 2": "'diagonal': 1", "SpoilsOneElement": "CustomSilu", "1.03": "1.0", "'p': 0.5": "'p': 0.0"}
    mended = path.read_text()
    for old, new in (mends | {"CutOffLinear": "LinearInHalves", "WithDetachedBranch": "Block"}).items():
        mended = mended.replace(old, new)
    path.write_text(mended)
    assert (passed := python(path)).returncode == 0, passed.stdout + passed.stderr
