"""Planted faults are located to op, role and line."""

import gc
import math
import threading
import weakref

import pytest
from trace_helpers import caught, marked

import diffcheck

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def model_with(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Lambda(function), nn.Linear(4, 3))


def train(model, optimizer=None, steps=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(5, 4)), torch.tensor([0, 1, 2, 0, 1])).backward()
        optimizer.step()  # step


def test_a_forward_fault_is_told_from_its_echoes():
    divisor = torch.tensor([0.0, 0.0, 0.0, 2.0])
    model = model_with(lambda x: x / divisor)  # forward
    error = caught(lambda: train(model))
    origin = error.origin
    assert (origin.op, origin.role, origin.file, origin.line) == ("divide", "forward", __file__, marked("forward"))
    assert (origin.module, origin.step, origin.device, origin.dtype, origin.shape) == ("1", 0, "cpu", "float32", (5, 4))
    assert (origin.elements, origin.nan, origin.inf, origin.inputs[1].zeros) == (20, 0, 15, 3)
    assert f"Inf born in divide, forward, from {__file__} line {marked('forward')}" in str(error)
    assert "3 zeros" in str(error)
    assert "it became NaN in" in str(error)
    assert error.reached.op == "loss"


def test_a_backward_fault_shows_its_forward_line():
    def root(x):
        y = x - x.detach()
        y = y.sqrt()  # backward
        return y + x

    error = caught(lambda: train(model_with(root)))
    origin = error.origin
    assert (origin.op, origin.role, origin.gradient_of) == ("divide", "backward", "sqrt")
    assert (origin.line, origin.module) == (marked("backward"), "1")
    assert error.reached.name in ("0.weight.grad", "0.bias.grad")


def test_a_fault_in_a_loss():
    logits = leaf(1.0, 2.0)
    origin = caught(lambda: F.cross_entropy(logits[None], torch.tensor([-100]))).origin  # loss
    assert (origin.op, origin.role, origin.line) == ("nll_loss", "loss", marked("loss"))


@pytest.mark.parametrize(("how", "op"), [("foreach", "addcdiv"), ("fused", "fused_adam"), (None, "addcdiv")])
def test_a_fault_in_an_optimizer(how, op):
    model = model_with(lambda x: x * torch.tensor([0.0, 1, 1, 1]))
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0, **{how or "foreach": bool(how)})
    error = caught(lambda: train(model, optimizer))
    origin = error.origin
    assert (origin.op, origin.role, origin.line, origin.name) == (op, "optimizer", marked("step"), "0.weight")
    assert (origin.nan, error.reached.op) == (4, "parameter")


def test_shrinking_never_gives_a_fused_optimizer_tensors_of_different_shapes():
    from diffcheck.backends.torch.tracing.internals import facts_of
    from diffcheck.backends.torch.tracing.ops import _rerun

    step, tensors = torch.ops.aten._fused_sgd_.default, [torch.ones(4), torch.ones(4)]
    options = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0) | {"lr": 1.0}
    options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    rerun = _rerun(step, facts_of(step), ([tensors[:1], tensors[1:], []], options), tensors, 0)
    assert rerun.run([torch.ones(2), torch.ones(2)]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="differ in shape"):
        rerun.run([torch.ones(2), torch.ones(4)])


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_by_hand_is_an_optimizer_and_ends_a_step(through_data):
    w = leaf(1.0, 2.0)

    def run():
        for step in range(5):
            (w * w).sum().backward()
            with torch.set_grad_enabled(through_data):
                (w.data if through_data else w).div_(0.0 if step == 2 else 2.0)  # by hand

    error = caught(run)
    assert (error.origin.role, error.origin.step, error.origin.line) == ("optimizer", 2, marked("by hand"))
    assert (error.reached.op, error.reached.step) == ("parameter", 2)
    w = leaf(1.0, 2.0)
    assert caught(run, steps=2).origin.step == 2


def test_an_in_place_op_on_a_view():
    def spoil(x):
        x = x.clone()
        x[:, :2].mul_(0).log_()  # in place
        return x

    origin = caught(lambda: train(model_with(spoil))).origin
    assert (origin.op, origin.line, origin.shape) == ("log", marked("in place"), (5, 2))


def test_the_backward_of_an_in_place_op_on_a_view():
    def run():
        x = leaf(0.0, 1.0).clone()
        x[:1].sqrt_()  # view backward
        x.sum().backward()

    origin = caught(run).origin
    assert (origin.role, origin.line) == ("backward", marked("view backward"))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_written_value_is_blamed_on_the_line_that_wrote_it(value):
    def spoil(x):
        x = x.clone()
        x[0, 0] = value  # written
        return x

    assert caught(lambda: train(model_with(spoil))).origin.line == marked("written")


def test_a_custom_backward_shows_the_call_and_the_rule():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g / torch.zeros_like(g)  # rule

    origin = caught(lambda: train(model_with(lambda x: Clip.apply(x)))).origin  # apply
    assert (origin.op, origin.role, origin.gradient_of, origin.line) == ("divide", "backward", "Clip", marked("apply"))
    assert origin.rule == f"{__file__}:{marked('rule')}"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_fault_inside_a_checkpoint(reentrant):
    from torch.utils.checkpoint import checkpoint

    inner = model_with(lambda x: (x * 0).sqrt())  # checkpointed
    x = torch.ones(2, 4, requires_grad=True)
    origin = caught(lambda: checkpoint(inner, x, use_reentrant=reentrant).sum().backward()).origin
    assert (origin.role, origin.gradient_of, origin.line) == ("backward", "sqrt", marked("checkpointed"))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: torch.autograd.grad(f(x), x),
        lambda f, x: torch.func.grad(f)(x.detach()),
        lambda f, x: torch.func.vmap(torch.func.grad(f))(x.detach()),
        lambda f, x: torch.compile(f, backend="aot_eager")(x).backward(),
    ],
    ids=["grad", "func.grad", "vmap", "compile"],
)
def test_other_ways_to_a_gradient(differentiate):
    def f(x):
        return x.sqrt().sum()  # other ways

    origin = caught(lambda: differentiate(f, leaf(0.0, 1.0))).origin
    assert (origin.role, origin.line) == ("backward", marked("other ways"))


def test_a_second_derivative():
    def run():
        x = leaf(0.0, 1.0)
        y = x**1.5  # second
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()

    origin = caught(run).origin
    assert (origin.role, origin.line) == ("backward", marked("second"))


def test_a_discarded_nan_is_not_blamed_for_a_later_one():
    def run():
        x = leaf(-1.0, 1.0)
        kept = torch.where(x > 0, x.detach().log(), 0)
        (x / kept).sum().backward()  # later

    assert caught(run).origin.line == marked("later")


def test_where_passes_on_only_the_case_that_it_chose():
    def run():
        x = leaf(-1.0, -2.0)
        unused = x.log()
        used = x.sqrt()  # chosen
        torch.where(x > 0, unused, used).sum().backward()

    assert caught(run).origin.line == marked("chosen")


def test_a_nan_that_where_discards_comes_back_in_the_gradient():
    x = leaf(-1.0, 1.0)
    error = caught(lambda: torch.where(x > 0, x.sqrt(), 0).sum().backward())
    assert (error.origin.op, error.origin.role) == ("sqrt", "forward")
    assert "it entered the backward pass in multiply" in str(error)


def test_a_row_that_is_masked_whole_is_the_softmaxs_nan():
    def run():
        scores = leaf(1.0, 2.0).masked_fill(torch.tensor([True, True]), -math.inf)  # mask
        scores.softmax(0).sum().backward()  # softmax

    error = caught(run)
    assert (error.origin.op, error.origin.line) == ("softmax", marked("softmax"))
    assert f"a mask: masked_fill, forward, from {__file__} line {marked('mask')}" in str(error)


def test_a_mask_does_not_hide_an_overflow_beside_it():
    scores = torch.tensor([-math.inf, 100.0])
    assert caught(lambda: (scores * leaf(1.0, 1.0)).exp().sum().backward()).origin.op == "exp"


def test_two_origins_in_one_tensor_are_both_named():
    x = leaf(-1.0, 1.0)
    error = caught(lambda: (x.log() / torch.tensor([1.0, 0.0])).sum().backward())
    assert error.origin.op == "log"
    assert "it has mixed with NaN born in divide" in str(error)


def test_a_nan_from_outside_is_not_blamed_on_the_op_that_reads_it():
    model = model_with(torch.relu)
    model[2].weight.data[0, 0] = math.nan
    origin = caught(lambda: train(model)).origin
    assert (origin.op, origin.name, origin.module) == ("input", "2.weight", "2")
    data = torch.tensor([math.nan])
    assert caught(lambda: data.mul_(2)).origin.op == "input"


def test_what_a_kernel_outside_torch_writes_is_caught():
    def spoil(gradient):
        result = torch.zeros_like(gradient)
        result.numpy()[0] = math.nan
        return result

    def in_backward():
        w.register_hook(spoil)
        w.sum().backward()

    def in_update():
        w.sum().backward()
        w.detach().numpy()[0] = math.nan

    for run, reached in ((in_backward, "gradient"), (in_update, "parameter")):
        w = leaf(1.0, 2.0)
        error = caught(run)
        assert (error.origin.op, error.reached.op) == ("input", reached)


def test_a_large_tensor_is_spared_a_check_only_where_it_must_stay_finite():
    def large():
        return torch.full((2**15,), 1e38)

    assert caught(lambda: large().mul_(0.5).add_(1e-8).mul_(7.0).clone()).origin.op == "multiply"
    assert caught(lambda: large().add(1.0, alpha=3e38)).origin.op == "add"
    assert caught(lambda: (large() * 9).mul_(0.0).relu()).origin.inf == 2**15


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_a_loss_the_blocks_results_are_checked(mode):
    with mode():
        origin = caught(lambda: torch.full((2,), 1e6).to(torch.float16).relu()).origin
    assert (origin.op, origin.dtype) == ("cast", "float16")


def test_sparse_gradients_and_complex_numbers():
    table = nn.Embedding(3, 2, sparse=True)
    assert caught(lambda: (table(torch.tensor([1])) * 0).sqrt().sum().backward()).origin.gradient_of == "sqrt"
    assert caught(lambda: torch.zeros(2, dtype=torch.complex64).log()).origin.inf == 2


def amp_steps(function, steps):
    model, scaler = model_with(function), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(torch.randn(2, 4)), torch.tensor([0, 1]))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def test_a_grad_scalers_overflow_is_recorded_but_is_no_fault():
    with diffcheck.trace() as block:
        assert amp_steps(torch.tanh, 10) < 2.0**20
    assert [(each.step, each.scale) for each in block.records][:2] == [(0, 2.0**22), (1, 2.0**21)]


def test_a_grad_scaler_does_not_excuse_a_division_by_zero():
    assert caught(lambda: amp_steps(lambda x: (x * 0).sqrt(), 12)).origin.gradient_of == "sqrt"


def test_immediate_raises_at_the_op():
    done = []

    def run():
        x = torch.full((2,), -math.inf)
        done.append("mask")
        torch.where(x > 0, x.log(), 0)  # immediate
        done.append("log")

    assert caught(run, immediate=True).origin.line == marked("immediate")
    assert done == ["mask"]
    assert caught(lambda: leaf(0.0).sqrt().backward(), immediate=True).origin.role == "backward"


def test_another_exception_passes_with_a_note_and_everything_is_restored():
    run_backward = torch.autograd._engine_run_backward
    with pytest.raises(RuntimeError, match="probability") as raised, diffcheck.trace():
        torch.multinomial(torch.full((2,), -1.0).sqrt(), 1)
    assert "NaN born in sqrt" in raised.value.__notes__[0]
    assert torch.autograd._engine_run_backward is run_backward
    leaf(0.0).sqrt().backward()


def test_the_innermost_block_decides():
    with diffcheck.trace() as outer:
        with diffcheck.trace(level=1) as inner:
            leaf(0.0).sqrt().backward()
        leaf(1.0).sqrt().backward()
    assert (outer.findings, inner.findings) == (0, 1)
    assert outer.counts["sqrt", "forward", "float32"] == 1


def test_a_block_belongs_to_its_thread():
    origins = []

    def work():
        leaf(0.0).log().backward()
        origins.append(caught(lambda: leaf(0.0).sqrt().backward()).origin)

    with diffcheck.trace() as block:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        with pytest.raises(diffcheck.NonFiniteError):
            leaf(0.0).sqrt().backward()
    assert (origins[0].gradient_of, block.findings) == ("sqrt", 1)


def test_steps_follow_the_optimizers_and_their_window_is_kept():
    def run():
        first, second = leaf(1.0), leaf(1.0)
        optimizers = [torch.optim.SGD([each], 0.0) for each in (first, second)]
        for step in range(6):
            for _ in range(2):
                (first * second / (step not in (1, 4))).backward()
            for optimizer in optimizers:
                optimizer.zero_grad()
                optimizer.step()

    assert caught(run).origin.step == 1
    assert caught(run, steps="2:").origin.step == 4
    with diffcheck.trace(steps=range(2, 4)):
        run()


def test_filters_by_op_role_and_variable():
    def run():
        train(model_with(lambda x: (x * 0).sqrt()))

    for quiet in ({"skip_ops": "div"}, {"skip_ops": "sqrt:1"}, {"skip_roles": "backward"}, {"only_ops": "matmul"}):
        with diffcheck.trace(**quiet):
            run()
    for loud in ({"skip_ops": "divide:2"}, {"only_roles": ["backward"]}, {"only_ops": "*:1"}):
        assert caught(run, **loud).origin.op == "divide"
    with pytest.warns(UserWarning, match="no op matched divde"), diffcheck.trace(only_ops="divde"):
        run()


def test_op_counts():
    with diffcheck.trace() as block, torch.autocast("cpu", torch.bfloat16):
        train(model_with(torch.tanh), steps=2)
    assert block.counts["matmul", "forward", "bfloat16"] == 4
    assert block.counts["tanh_backward", "backward", "bfloat16"] == 2
    assert block.counts["nll_loss", "loss", "float32"] == 2
    assert block.counts["add", "optimizer", "float32"] == 8


def test_no_tensor_is_kept_alive():
    with diffcheck.trace(level=1):
        x = leaf(0.0).log()
        x.backward()
        storage = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
        assert storage() is None
