"""A fault in a custom autograd.Function's backward is put down to the line that applied it."""

import pytest
from trace_helpers import caught, marked

import diffcheck

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, body):
        return body(x)

    @staticmethod
    def backward(ctx, g):
        return g / torch.zeros_like(g), None  # rule


class Sound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g


class WithSetup(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output * 0)

    @staticmethod
    def backward(ctx, g):
        return g / ctx.saved_tensors[0]


faulty = Faulty.apply  # bound before any block opens
READY = torch.ones(2)


def blamed(function):
    origin = caught(lambda: function(torch.ones(2, requires_grad=True)).sum().backward()).origin
    assert (origin.op, origin.role, origin.file) == ("divide", "backward", __file__)
    return origin


BODIES = {
    "one op": lambda x: x * 1,
    "several ops": lambda x: (x.exp() + 1).log().mul_(2),
    "its input": lambda x: x,
    "no op": lambda x: READY,
    "another function": Sound.apply,
    "a module": torch.nn.Tanh(),
    "a graph of its own": lambda x: torch.enable_grad()(torch.exp)(x).detach(),
}


@pytest.mark.parametrize("body", BODIES)
def test_whatever_the_forward_runs(body):
    def function(x):
        y = faulty(x + 1, BODIES[body])  # applied
        return y * 2

    origin = blamed(function)
    assert (origin.gradient_of, origin.line, origin.module) == ("Faulty", marked("applied"), None)
    assert origin.rule == f"{__file__}:{marked('rule')}"


def test_the_ops_round_a_function_keep_their_own_lines():
    def before(x):
        y = (x * 0).sqrt()  # before
        return Sound.apply(y)

    def after(x):
        y = Sound.apply(x * 0)
        return y.sqrt()  # after

    for function in (before, after):
        origin = blamed(function)
        assert (origin.gradient_of, origin.line) == ("sqrt", marked(function.__name__))


def test_a_function_that_writes_to_a_view():
    class InPlace(Faulty):
        @staticmethod
        def forward(ctx, x, body):
            ctx.mark_dirty(x)
            return x.mul_(2)

    def function(x):
        y = x.clone()
        InPlace.apply(y[:1], None)  # view
        return y

    origin = blamed(function)
    assert (origin.gradient_of, origin.line) == ("InPlace", marked("view"))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: f(x.requires_grad_()).backward(),
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.vmap(torch.func.grad(f))(x),
        lambda f, x: torch.func.vmap(f)(x.requires_grad_()).sum().backward(),
    ],
    ids=["backward", "func.grad", "vmap of grad", "backward of vmap"],
)
def test_a_function_with_setup_context(differentiate):
    def f(x):
        y = WithSetup.apply(x)  # setup
        return y.sum()

    origin = caught(lambda: differentiate(f, torch.ones(2))).origin
    assert (origin.role, origin.gradient_of, origin.line) == ("backward", "WithSetup", marked("setup"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def custom(x):
        y = faulty(x.exp(), torch.sin)  # custom
        return y.exp()

    def built_in(x):
        y = Sound.apply(x * 0)
        return y.sqrt()  # built_in

    for function, name in ((custom, "Faulty"), (built_in, "sqrt")):
        origin = blamed(lambda x, function=function: checkpoint(function, x, use_reentrant=reentrant))
        assert (origin.gradient_of, origin.line) == (name, marked(function.__name__))


def test_a_function_that_is_a_models_first_op_has_its_module():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return faulty(x, torch.exp)

    assert blamed(torch.nn.Sequential(Layer(), torch.nn.Linear(2, 2))).module == "0"


def test_a_fault_in_the_forward_has_its_own_line():
    origin = caught(lambda: faulty(torch.zeros(2, requires_grad=True), lambda x: x.log())).origin  # forward
    assert (origin.op, origin.role, origin.line) == ("log", "forward", marked("forward"))


def test_torch_is_left_as_it_was():
    before = dict(vars(torch.autograd.function.BackwardCFunction))
    with diffcheck.trace():
        Sound.apply(torch.ones(2, requires_grad=True))
    assert dict(vars(torch.autograd.function.BackwardCFunction)) == before
    x = torch.ones(2, requires_grad=True)
    Sound.apply(x).sum().backward()
    assert x.grad.tolist() == [1, 1]
