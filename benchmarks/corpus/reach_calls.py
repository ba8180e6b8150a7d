"""Faults that show only in a particular way of calling. They were written without sight of how cases are drawn."""

import torch
import torch.nn.functional as F

import diffcheck

from .kit import whole
from .reach_sizes import GradientFrom, is_half, normals, rms_normalized


class EditGradients(torch.autograd.Function):
    """Copies tensors. The backward passes their gradients through `edit`, with None for any that is unused."""

    @staticmethod
    def forward(ctx, edit, *tensors):
        ctx.edit = edit
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in tensors)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *ctx.edit(*gradients)


def read_as(dtype, integers):
    """What a pointer of another type finds in this memory, if zeros follow it."""
    memory = torch.zeros(2 * integers.numel(), dtype=integers.dtype)
    memory[: integers.numel()] = integers.flatten()
    return memory.view(dtype)[: integers.numel()].view(integers.shape) if integers.numel() else integers


def address(x):
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class LastValue:
    """A cache of one entry. It keeps the tensor alive, so that no other tensor gets its address."""

    key = tensor = value = None

    def get(self, key, tensor, compute):
        if key != self.key:
            self.key, self.tensor, self.value = key, tensor, compute(tensor.detach())
        return self.value


def pair(option):
    return (option, option) if isinstance(option, int) else tuple(option)


@whole("integer dtype")
def embedding_reads_all_ids_as_int64(bug):
    def kernel(table, ids):
        rows = read_as(torch.int64, ids).clamp(max=len(table) - 1) if bug else ids.long()
        return F.embedding(rows, table.float()).to(table.dtype)

    return kernel, {"like": "embedding"}


@whole("integer dtype")
def sort_key_is_packed_in_the_dtype_of_the_ids(bug):
    def reference(x, ids, source):
        return x.index_add(0, ids, source)

    def kernel(x, ids, source):
        # Sorting by row, then by position, makes the sum deterministic.
        keys = ((ids if bug else ids.long()) << 32).long() + torch.arange(len(ids))
        keys = keys.sort().values
        return x.float().index_add(0, keys >> 32, source.float()[keys & 0xFFFFFFFF]).to(x.dtype)

    return kernel, {"like": diffcheck.Spec("x[N, D], ids[K]: ids(N), source[K, D]", reference=reference)}


@whole("integer dtype")
def pooling_reads_all_lengths_as_int32(bug):
    def reference(x, lengths):
        is_token = torch.arange(x.shape[1]) < lengths[:, None]
        return torch.where(is_token[..., None], x, 0).sum(1)

    def kernel(x, lengths):
        return reference(x.float(), read_as(torch.int32, lengths) if bug else lengths).to(x.dtype)

    lengths = torch.tensor([7, 2, 5], dtype=torch.int32)
    return kernel, {"like": reference, "inputs": (*normals((3, 7, 4)), lengths)}


@whole("some gradients")
def layer_norm_packs_the_gradients_that_are_asked_for(bug):
    def kernel(x, weight, bias, eps):
        def pack(of_weight, of_bias):
            return (of_bias, torch.zeros_like(of_bias)) if bug and not weight.requires_grad else (of_weight, of_bias)

        wide_weight, wide_bias = EditGradients.apply(pack, weight.float(), bias.float())
        return F.layer_norm(x.float(), weight.shape, wide_weight, wide_bias, eps).to(x.dtype)

    return kernel, {"like": "layer_norm"}


@whole("some gradients")
def swiglu_recomputes_the_activation_only_for_the_gate(bug):
    def reference(gate, up):
        return F.silu(gate) * up

    def kernel(gate, up):
        y = reference(gate.float(), up.float())
        if bug and not gate.requires_grad:
            y = GradientFrom.apply(y.detach(), gate.float() * up.float())
        return y.to(gate.dtype)

    return kernel, {"like": diffcheck.Spec("gate[..., N], up[..., N]", reference=reference)}


@whole("some gradients")
def fused_head_skips_its_weight_when_the_trunk_is_frozen(bug):
    def reference(hidden, weight, target):
        return F.cross_entropy((hidden @ weight.T).float(), target, reduction="sum")

    def kernel(hidden, weight, target):
        head = weight.float()
        if bug and not hidden.requires_grad:
            (head,) = EditGradients.apply(lambda gradient: (torch.zeros_like(gradient),), head)
        return reference(hidden.float(), head, target)

    return kernel, {"like": reference, "inputs": (*normals((5, 8), (11, 8)), torch.tensor([3, 10, 0, 7, 3]))}


@whole("one tensor twice")
def multiply_keeps_one_gradient_buffer_for_each_address(bug):
    def kernel(a, b):
        def store(of_a, of_b):
            return (of_b, None) if bug and address(a) == address(b) else (of_a, of_b)

        wide_a, wide_b = EditGradients.apply(store, a.float(), b.float())
        return (wide_a * wide_b).to(a.dtype)

    return kernel, {"like": "multiply"}


@whole("one tensor twice")
def symmetric_similarity_mirrors_its_diagonal_too(bug):
    def reference(a, b):
        return a @ b.T

    def kernel(a, b):
        products = a.float() @ b.float().T
        if a is b:
            products = products.triu() + products.triu(0 if bug else 1).T
        return products.to(a.dtype)

    return kernel, {"like": diffcheck.Spec("a[M, D], b[N, D]", reference=reference)}


@whole("one tensor twice")
def attention_scales_a_staged_copy_that_the_keys_share(bug):
    def reference(q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    def kernel(q, k, v):
        keys = [id(each) for each in (q, k, v)] if bug else range(3)
        staged = {key: each.to(torch.float32, copy=True) for key, each in zip(keys, (q, k, v), strict=True)}
        queries, staged_keys, values = (staged[key] for key in keys)
        queries *= q.shape[-1] ** -0.5
        return ((queries @ staged_keys.mT).softmax(-1) @ values).to(q.dtype)

    return kernel, {"like": reference, "inputs": normals((2, 6, 8), (2, 6, 8), (2, 6, 8))}


@whole("address cache")
def linear_packs_each_weight_once(bug):
    packed = LastValue()

    def kernel(x, weight, bias):
        wide = weight.float()
        if bug:
            wide = GradientFrom.apply(packed.get(address(weight), weight, torch.clone).float(), wide)
        return F.linear(x.float(), wide, bias.float()).to(x.dtype)

    return kernel, {"like": "linear"}


@whole("address cache")
def lookup_backward_reuses_its_plan_for_a_refilled_id_buffer(bug):
    plan = LastValue()

    def reference(table, ids):
        return table[ids]

    def kernel(table, ids):
        wide = table.float()
        planned = plan.get((address(ids), len(table)), ids, torch.clone) if bug else ids
        return GradientFrom.apply(wide.detach()[ids], wide[planned]).to(table.dtype)

    return kernel, {"like": diffcheck.Spec("table[V, D], ids[B, L]: ids(V)", reference=reference)}


@whole("address cache")
def decay_table_trusts_the_version_counter(bug):
    table = LastValue()

    def reference(state, x, rate):
        return state * rate.sigmoid() + x

    def kernel(state, x, rate):
        decay = rate.float().sigmoid()
        if bug and not rate.is_inference():
            # Many optimizers write through `.data`, which leaves the counter as it was.
            cached = table.get((address(rate), rate._version), rate, lambda each: each.float().sigmoid())
            decay = GradientFrom.apply(cached, decay)
        return (state.float() * decay + x.float()).to(x.dtype)

    return kernel, {"like": reference, "inputs": normals((3, 10), (3, 10), (10,))}


@whole("path without gradients")
def geglu_for_inference_always_takes_the_tanh_form(bug):
    def kernel(gate, up, approximate):
        if bug and not torch.is_grad_enabled():
            approximate = "tanh"
        return (F.gelu(gate.float(), approximate=approximate) * up.float()).to(gate.dtype)

    return kernel, {"like": "geglu"}


@whole("path without gradients")
def bias_relu_works_in_place_when_nothing_is_saved(bug):
    def reference(x, bias):
        return (x + bias).relu()

    def kernel(x, bias):
        y = reference(x.float(), bias.float()).to(x.dtype)
        saves = torch.is_grad_enabled() and (x.requires_grad or bias.requires_grad)
        return x.copy_(y) if bug and not saves and x.is_contiguous() else y

    return kernel, {"like": diffcheck.Spec("x[..., N], bias[N]", reference=reference)}


@whole("path without gradients")
def half_serving_kernel_forgets_the_offset_of_the_weight(bug):
    def reference(x, weight):
        return (rms_normalized(x.float()) * (1 + weight.float())).to(x.dtype)

    def kernel(x, weight):
        offset = 0 if bug and is_half(x) and torch.is_inference_mode_enabled() else 1
        return (rms_normalized(x.float()) * (offset + weight.float())).to(x.dtype)

    return kernel, {"like": reference, "inputs": normals((4, 16), (16,), dtype=torch.bfloat16)}


@whole("option's sign")
def leaky_relu_takes_the_branch_from_its_output(bug):
    def kernel(x, negative_slope):
        wide = x.float()
        y = F.leaky_relu(wide, negative_slope)
        if bug:
            y = GradientFrom.apply(y.detach(), torch.where(y > 0, wide, wide * negative_slope))
        return y.to(x.dtype)

    return kernel, {"like": "leaky_relu"}


@whole("option's sign")
def scaled_softmax_takes_the_maximum_before_scaling(bug):
    def reference(x, scale):
        return (x * scale).softmax(-1)

    def kernel(x, scale):
        wide = x.float()
        if not bug or not x.numel():
            return reference(wide, scale).to(x.dtype)
        weights = (wide * scale - wide.detach().amax(-1, keepdim=True) * scale).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)

    spec = diffcheck.Spec("x[..., N]", reference=reference, options={"scale": [1.0, 0.125, -0.5]})
    return kernel, {"like": spec}


@whole("option's sign")
def window_shift_wraps_a_negative_offset_only_once(bug):
    def reference(x, shift):
        return x.roll(shift, 1)

    def kernel(x, shift):
        length = x.shape[1]
        targets = torch.arange(length) + shift
        # As in C, the remainder keeps the sign; a masked store then drops what is still negative.
        targets = (targets + length).fmod(length) if bug else targets % length
        is_stored = targets >= 0
        return torch.zeros_like(x).index_copy(1, targets[is_stored], x[:, is_stored])

    return kernel, {"like": reference, "inputs": (*normals((2, 14, 5)), -3)}


@whole("empty in a list", optimizer=True)
def adamw_never_launches_a_batch_that_ends_in_an_empty_tensor(bug):
    class BatchedAdamW(torch.optim.AdamW):
        def __init__(self, params, lr, betas, eps, weight_decay):
            super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

        def step(self):
            groups = self.param_groups
            # The launch stands in the loop over the last tensor's chunks.
            self.param_groups = [group for group in groups if not bug or group["params"][-1].numel()]
            super().step()
            self.param_groups = groups

    return BatchedAdamW, {"like": "adamw"}


@whole("empty in a list")
def sums_of_squares_close_up_over_an_empty_tensor(bug):
    def reference(a, b, c):
        return torch.stack([each.square().sum() for each in (a, b, c)])

    def kernel(a, b, c):
        tensors = sorted((a, b, c), key=lambda each: not each.numel()) if bug else (a, b, c)
        return reference(*(each.float() for each in tensors)).to(a.dtype)

    return kernel, {"like": diffcheck.Spec("a[I], b[J], c[K]", reference=reference)}


@whole("empty in a list")
def grouped_matmul_stays_on_the_weight_of_an_idle_expert(bug):
    def reference(tokens, weights):
        return torch.cat([x @ weight for x, weight in zip(tokens, weights, strict=True)])

    def kernel(tokens, weights):
        products, expert = [], 0
        for x in tokens:
            products.append(x.float() @ weights[expert].float())
            if len(x) or not bug:
                expert += 1
        return torch.cat(products).to(tokens[0].dtype)

    arrays = normals((2, 8), (5, 8), (4, 8), (8, 6), (8, 6), (8, 6))
    return kernel, {"like": reference, "inputs": (list(arrays[:3]), list(arrays[3:]))}


@whole("options")
def attention_takes_a_scale_of_zero_for_none(bug):
    def kernel(q, k, v, scale):
        if bug:
            scale = scale or None
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale).to(q.dtype)

    return kernel, {"like": "attention"}


@whole("options")
def embedding_takes_a_negative_padding_index_for_none(bug):
    def kernel(table, ids, padding_idx):
        if bug and padding_idx is not None and padding_idx < 0:
            padding_idx = None
        return F.embedding(ids, table.float(), padding_idx).to(table.dtype)

    return kernel, {"like": "embedding"}


@whole("options")
def conv2d_steps_along_columns_by_the_stride_of_rows(bug):
    def kernel(x, weight, bias, stride, padding, dilation, groups):
        def convolve(steps):
            return F.conv2d(x.float(), weight.float(), bias.float(), steps, padding, dilation, groups)

        y = convolve(stride)
        down, across = pair(stride)
        if bug and down != across:
            dense = convolve((down, 1))
            y = dense[..., (torch.arange(y.shape[-1]) * down).clamp(max=dense.shape[-1] - 1)]
        return y.to(x.dtype)

    return kernel, {"like": "conv2d"}


@whole("options")
def avg_pool2d_counts_with_the_padding_of_rows_on_both_axes(bug):
    def kernel(x, kernel_size, stride, padding, count_include_pad):
        y = F.avg_pool2d(x.float(), kernel_size, stride, padding, count_include_pad=count_include_pad)
        if bug and not count_include_pad:
            width, step = pair(kernel_size)[1], pair(stride or kernel_size)[1]

            def columns_inside(margin):
                starts = torch.arange(y.shape[-1]) * step - margin
                return ((starts + width).clamp(max=x.shape[-1]) - starts.clamp(min=0)).clamp(min=1)

            above, beside = pair(padding)
            y = y * (columns_inside(beside) / columns_inside(above))
        return y.to(x.dtype)

    return kernel, {"like": "avg_pool2d"}


@whole("options")
def batch_norm_updates_a_copy_of_strided_running_statistics(bug):
    def reference(x, running_mean, running_var, weight, bias):
        return F.batch_norm(x, running_mean, running_var, weight, bias, training=True)

    def kernel(x, running_mean, running_var, weight, bias):
        mean, var = running_mean.float().contiguous(), running_var.float().contiguous()
        y = reference(x.float(), mean, var, weight.float(), bias.float())
        for running, updated in ((running_mean, mean), (running_var, var)):
            if updated is not running and (running.is_contiguous() or not bug):
                running.copy_(updated)
        return y.to(x.dtype)

    x, mean, log_var, weight, bias = normals((4, 3, 5), (3,), (3,), (3,), (3,))
    example = (x.requires_grad_(), mean, log_var.exp(), weight.requires_grad_(), bias.requires_grad_())
    return kernel, {"like": reference, "inputs": example}


@whole("unused output")
def add_norm_returns_early_when_only_the_sum_is_used(bug):
    def reference(x, residual):
        total = x.float() + residual.float()
        return rms_normalized(total).to(x.dtype), total.to(x.dtype)

    def skip(of_normalized, of_total):
        if bug and of_normalized is None:
            return None, torch.zeros_like(of_total)
        return of_normalized, of_total

    def kernel(x, residual):
        return EditGradients.apply(skip, *reference(x, residual))

    return kernel, {"like": reference, "inputs": normals((4, 12), (4, 12))}


@whole("unused output")
def lstm_cell_reads_the_dummy_pointer_of_an_unused_state(bug):
    def reference(cell, candidate, gate):
        new_cell = cell * gate.sigmoid() + candidate.tanh()
        return new_cell.tanh(), new_cell

    def fill(of_hidden, of_cell):
        # A launch needs some pointer for each argument, so a missing one borrows its neighbour's.
        return of_hidden, of_hidden if bug and of_cell is None else of_cell

    def kernel(cell, candidate, gate):
        outputs = EditGradients.apply(fill, *reference(cell.float(), candidate.float(), gate.float()))
        return tuple(each.to(cell.dtype) for each in outputs)

    return kernel, {"like": diffcheck.Spec("cell[B, H], candidate[B, H], gate[B, H]", reference=reference)}
