"""One name for an op in every framework, and what the tracer knows of each."""

from functools import cache

ROLES = ("forward", "backward", "loss", "optimizer")
FROM_OUTSIDE = "input"  # the op of an origin that the tracer didn't see
LAST_RESULT = "result"  # the op of a record of the last tensor, in a block without a backward pass

# Ours follow the array API standard, else torch.nn.functional. The others are ATen's, jax's, NumPy's and Paddle's.
_SPELLINGS = {
    "add": "add_any elementwise_add",
    "attention": """flash_attention_forward scaled_dot_product_cudnn_attention scaled_dot_product_efficient_attention
        scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu""",
    "batch_norm": "cudnn_batch_norm native_batch_norm native_batch_norm_legit",
    "broadcast": "broadcast_in_dim broadcast_to",
    "cast": "astype convert_element_type to to_copy",
    "clip": "clamp clamp_max clamp_min",
    "concat": "cat concatenate",
    "convolution": "conv_general_dilated",
    "divide": "div elementwise_div true_divide",
    "group_norm": "native_group_norm",
    "layer_norm": "native_layer_norm",
    "matmul": "addmm addmv baddbmm bmm dot dot_general matmul_v2 mm mv",
    "max": "amax reduce_max",
    "min": "amin reduce_min",
    "multiply": "elementwise_mul mul",
    "negative": "neg",
    "nll_loss": "nll_loss2d_forward nll_loss_forward",
    "norm": "linalg_vector_norm",
    "pow": "elementwise_pow integer_pow power",
    "prod": "reduce_prod",
    "sigmoid": "logistic",
    "softmax": "safe_softmax",
    "subtract": "elementwise_sub rsub sub",
    "sum": "reduce_sum",
    "where": "select_n",
}
_OURS = {other: ours for ours, others in _SPELLINGS.items() for other in others.split()}

ALLOCATES = frozenset("empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize".split())
FILLS = frozenset(
    """broadcast fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros
    zeros_like""".split()
)
# These copy or choose values. A NaN or Inf that was put there on purpose has done no harm while it meets only them.
MOVES = ALLOCATES.union(
    FILLS,
    """cast clip clone concat constant_pad_nd contiguous copy device_put dynamic_slice dynamic_update_slice flatten
    flip gather index index_copy index_fill index_put index_put_impl index_select lift_fresh masked_fill
    masked_scatter masked_select max maximum min minimum name pad repeat reshape rev roll scatter select_scatter
    sharding_constraint slice slice_scatter sort split squeeze stack stop_gradient take tile top_k topk transpose tril
    triu unsafe_view where""".split(),
)
HAS_POLE = frozenset("addcdiv divide log log10 log2 pow reciprocal rsqrt xlogy".split())  # infinite at an operand of 0
SUMS = frozenset({"convolution", "matmul", "mean", "sum"})  # here a mask's -inf stops being a mask

# How an op may enlarge the rounding errors of its operands.
ADDS = frozenset("add cumsum gradient lerp loss mean output parameter result subtract sum".split())  # terms may cancel
SUMS_UPSTREAM = frozenset(  # for the gradient of a bias, or of a norm's weight
    "batch_norm_backward convolution_backward group_norm_backward layer_norm_backward".split()
)
SCALES = frozenset("divide multiply pow reciprocal rsqrt sqrt square".split())  # here they can't
EXPONENTIALS = frozenset(  # an operand's absolute error becomes a relative one
    """attention attention_backward cos exp exp2 expm1 log_softmax log_softmax_backward logsumexp sigmoid sin softmax
    tan""".split()
)
NORMALISES = frozenset("addcdiv fused_adagrad fused_adam fused_adamw".split())  # Adam makes a full step of noise
JUMPS = frozenset("ceil floor fmod frac heaviside masked_fill rem remainder round sgn sign trunc where".split())
HAS_KINK = frozenset(  # their slopes jump
    """abs adaptive_max_pool2d adaptive_max_pool3d clip hardsigmoid hardswish hardtanh leaky_relu masked_fill max
    max_pool2d_with_indices max_pool3d_with_indices maximum min minimum prelu_kernel reduce_window_max relu sort
    threshold top_k topk where""".split()
)


@cache
def op_name(spelling: str) -> str:
    name = spelling.removeprefix("aten.").strip("_").removeprefix("foreach_").removesuffix("_data")
    stem = name.removesuffix("_backward")
    return _OURS.get(stem, stem) + name[len(stem) :]
