"""Healthy torch code raises nothing, and gives the same bits."""

import contextlib
import math

import pytest

import diffcheck

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def filled_in_parts(x):
    buffer = torch.empty_like(x).fill_(math.nan).detach()
    buffer[:2] = x[:2]
    return buffer.index_copy(0, torch.tensor([2, 3]), x[2:])


def uninitialised(x):
    torch.use_deterministic_algorithms(True)  # `empty` is then all NaN
    try:
        buffer = torch.empty(8, 4)
    finally:
        torch.use_deterministic_algorithms(False)
    buffer.view(2, 4, 4)[0] = x
    return buffer.clone()[:4]


FUNCTIONS = {
    "empty": uninitialised,
    "filled in parts": filled_in_parts,
    "masked_fill": lambda x: x.masked_fill(~causal(4), -math.inf).softmax(-1),
    "added mask": lambda x: (x + nn.Transformer.generate_square_subsequent_mask(4)).logsumexp(-1),
    "log of a mask": lambda x: (x + causal(4).float().log()).softmax(-1),
    "mask that overflows half": lambda x: (x + ~causal(4) * torch.finfo().min).half().softmax(-1).float(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=causal(4).triu(1)),
    "masked classes": lambda x: F.cross_entropy(x.masked_fill(~causal(4), -math.inf), torch.zeros(4, dtype=int)),
    "masked minimum": lambda x: x.masked_fill(~causal(4), math.inf).amin(-1),
    "where": lambda x: x * torch.where(x > 0, x.detach().log(), 0),
    "nan_to_num": lambda x: x * (x.detach() / 0).nan_to_num(1, 1, 1),
    "nanmean": lambda x: x.masked_fill(~causal(4), math.nan).nanmean(-1),
    "norm at 0": lambda x: (x * 0).norm() + (x * 0).norm(3) + x.norm(math.inf),
    "std of a constant": lambda x: (x * 0).std(),
    "0 ** y": lambda x: 0 ** x.abs() + (x * 0) ** 0,
    "clamp": lambda x: x.clamp(-math.inf, math.inf),
    "ctc": lambda x: F.ctc_loss(x[:, None].log_softmax(-1), torch.tensor([[1, 1, 1]]), [4], [3], zero_infinity=True),
    "padded pool": lambda x: F.max_pool2d(F.pad(x[None], (1, 1), value=-math.inf), 2),
    "products": lambda x: x.prod() + x.prod(0) + x.repeat(8, 1).cumprod(0),
    "fill with a tensor": lambda x: x.repeat(30, 30).masked_fill(causal(120), x[0, 0]).sin(),
    "batched jacobian": lambda x: x * torch.autograd.functional.jacobian(torch.sin, x[0].detach(), vectorize=True),
    "dropout": lambda x: F.dropout(x),
    "cond": lambda x: x * torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.detach(),)),
    "meta and float8": lambda x: (
        x * (torch.ones(2, device="meta") / 0).numel() * x.detach().to(torch.float8_e5m2).float()
    ),
}


def bits(tensors):
    return [each.detach().numpy().tobytes() for each in tensors]


def same_with_and_without(run, level=0):
    results = []
    for block in (contextlib.nullcontext(), diffcheck.trace(level)):
        torch.manual_seed(0)
        with block:
            results.append(run())
    assert block.counts
    assert not block.findings
    assert bits(results[0]) == bits(results[1])


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("with_backward", [True, False])
def test_function(name, with_backward):
    def run():
        x = torch.randn(4, 4, requires_grad=with_backward)
        y = FUNCTIONS[name](x)
        return [y, *torch.autograd.grad(y, x, torch.randn_like(y))] if with_backward else [y]

    same_with_and_without(run)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(9, 8), nn.LSTM(8, 8, 2, dropout=0.1), nn.Linear(8, 3)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0][-1])


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.out = nn.TransformerEncoderLayer(8, 2, 16), nn.LazyLinear(3)

    def forward(self, x):
        return self.out(self.layer(x, nn.Transformer.generate_square_subsequent_mask(5))[-1])


def convolutional():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 3))


MODELS = {  # the model, a batch, and a layer inside it
    "convolutional": (convolutional, lambda: torch.randn(4, 1, 6, 6), "1"),
    "lstm": (Recurrent, lambda: torch.randint(9, (5, 4)), "embed"),
    "transformer": (Attentive, lambda: torch.randn(5, 4, 8), "layer.linear1"),
}


def train(model, batch, optimizer=torch.optim.AdamW, **options):
    model(batch())
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(batch()), torch.tensor([0, 1, 2, -100])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return list(model.state_dict().values())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("level", "options"), [(0, {}), (0, {"fused": True}), (3, {"foreach": True})])
def test_training(name, level, options):
    make, batch, _ = MODELS[name]
    same_with_and_without(lambda: train(make(), batch, **options), level)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("role", "fault"), [("forward", lambda y: y.log()), ("backward", lambda y: (y * 0).sqrt())])
def test_a_fault_in_one_layer_of_the_same_model_is_found(name, role, fault):
    make, batch, layer = MODELS[name]
    model = make()
    model.get_submodule(layer).register_forward_hook(lambda module, args, y: y + fault(y))
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace():
        train(model, batch)
    assert (raised.value.origin.role, raised.value.origin.module) == (role, layer)


def test_a_fault_in_a_node_that_runs_unseen_is_still_found():
    x = torch.tensor([1e-30, 1e30, 1e30], requires_grad=True)
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace():
        x.cumprod(0).sum().backward()
    assert (raised.value.origin.op, raised.value.origin.role) == ("cumprod_backward", "backward")


def test_a_parameter_may_hold_a_mask_and_a_closure_is_forward():
    transitions = nn.Parameter(torch.tensor([0.0, 1.0, -math.inf]))
    with diffcheck.trace() as block:
        optimizer = torch.optim.Adam([transitions])
        for _ in range(2):
            optimizer.step(lambda: transitions.logsumexp(0).backward())
    assert block.counts["logsumexp", "forward", "float32"] == 2


def test_a_compiled_function_runs_eagerly_in_the_block_and_is_compiled_after_it():
    graphs = []
    function = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with diffcheck.trace() as block:
        function(torch.ones(2))
    assert (block.counts["sin", "forward", "float32"], len(graphs)) == (1, 0)
    function(torch.ones(2))
    assert len(graphs) == 1
