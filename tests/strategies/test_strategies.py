import itertools
import math
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from diffcheck import strategies as dc
from diffcheck.ops import CATALOGUE
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import LAYOUTS, place

SEARCH = settings(max_examples=3000, database=None, derandomize=True, phases=["generate"])


def cases(op, dtype, count, seed="0"):
    dealt = itertools.islice(recipes(CATALOGUE[op].domain, FORMATS[dtype], seed, count), count)
    return [build_case(CATALOGUE[op], each.recipe) for each in dealt]


@given(st.data(), dc.dtypes(), dc.shapes("..., N"))
def test_value_strategies_give_finite_arrays_of_the_shape_and_dtype(data, dtype, shape):
    strategy = data.draw(st.sampled_from([dc.arrays, dc.saturating, dc.extreme_scales, dc.offsets, dc.ties]))
    array = data.draw(strategy(shape, dtype))
    assert (array.shape, array.dtype.name) == (shape, dtype)
    assert np.isfinite(array.astype(float)).all()


@given(dc.broadcast_shapes(3))
def test_broadcast_shapes_broadcast(shapes):
    assert len(np.broadcast_shapes(*shapes)) == max(map(len, shapes))


@given(dc.inputs("table[V, 2*D]: positive, ids[...]: ids(V), keep[...]: mask, p[V]: distribution", dc.dtypes()))
def test_inputs_fit_their_spec(arrays):
    table, ids, keep, p = arrays
    assert table.shape[1] % 2 == 0 and (table > 0).all()
    assert ((ids >= 0) & (ids < len(table))).all()
    assert (keep.shape, keep.dtype) == (ids.shape, bool)
    assert p.astype(float).sum() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        (dc.shapes(), lambda shape: shape == ()),
        (dc.shapes(), lambda shape: 0 in shape),
        (dc.shapes("M, N"), lambda shape: shape[0] == 257),
        (dc.broadcast_shapes(), lambda pair: len(pair[0]) < len(pair[1])),
        (dc.broadcast_shapes(), lambda pair: len(pair[0]) == len(pair[1]) and pair[0] > pair[1]),
        (dc.saturating(8), lambda x: (x < -5).all()),
        (dc.saturating(8), lambda x: x.min() < 88.7 < x.max()),
        (dc.extreme_scales(8, "float16"), lambda x: np.isinf(x * x).all()),
        (dc.extreme_scales(8), lambda x: x.all() and (x * x < 1e-38).all()),
        (dc.offsets(8), lambda x: 0 < x.std() < 1e-3 * -x.mean()),
        (dc.ties(8), lambda x: (np.signbit(x) & (x == 0)).any()),
        (dc.repeated_ids(5, 300), lambda ids: np.bincount(ids).max() > 256),
        (dc.repeated_ids(5, 12), lambda ids: len(set(np.bincount(ids))) > 2),
        (dc.masks((3, 4)), lambda kept: kept.any() and not kept.any(-1).all()),
        (dc.masked_scores(300), lambda x: np.isinf(x[:256]).all() and np.isfinite(x[-1])),
        (dc.strided(dc.arrays((2, 3))), lambda x: 0 in x.strides),
        (dc.strided(dc.arrays((2, 3))), lambda x: x.flags.f_contiguous),
    ],
)
def test_public_strategies_reach_their_triggers(strategy, wanted):
    assert wanted(find(strategy, wanted, settings=SEARCH))


@pytest.mark.parametrize("strategy", [dc.arrays(2, "int8"), dc.inputs("x[N"), dc.repeated_ids(0)])
def test_bad_arguments_are_named(strategy):
    with pytest.raises(InvalidArgument, match="Use one of|A spec looks like|at least 1"):
        find(strategy, lambda _: True)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(dc.arrays(dtype=dc.dtypes()))
@settings(max_examples=30)
def test_a_layout_keeps_every_bit(layout, array):
    assert place(array, layout).view.tobytes() == array.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_forty_half_precision_cases_reach_a_block_edge_on_every_dimension(name):
    domain = CATALOGUE[name].domain
    sizes = [
        domain.solve({k: v.shape for k, v in case.inputs.items()}, case.options) for case in cases(name, "bfloat16", 40)
    ]
    edges = ((label, size) for each in sizes for label, size in each.items() if size == domain.nearest(label, 257))
    reached = {label.rstrip("0123456789") for label, _ in edges}
    assert reached == set(domain.dims)


def test_long_reductions_and_repeated_ids_are_reached():
    assert max(case.args[0].shape[case.options["axis"]] for case in cases("mean", "float16", 40)) > 65504
    stalls = (
        c for c in cases("embedding", "bfloat16", 40) if c.args[1].size and np.bincount(c.args[1].ravel()).max() > 2048
    )
    assert any((case.upstream[0] > 0).all() for case in stalls)


def test_the_lstm_is_checked_with_a_loss_on_its_last_state_alone():
    upstreams = [case.upstream[0] for case in cases("lstm", "float32", 120)]
    assert any(len(g) > 32 and g[-1].all() and not g[:-1].any() for g in upstreams)


def layout_of(case, label):
    return next(value.layout for slot, value in case.values.items() if str(slot) == label)


def test_layouts_are_drawn_independently_and_a_good_share_of_cases_is_ordinary():
    drawn = cases("layer_norm", "float32", 120)
    for name in ("x", "weight", "bias", "upstream"):
        assert {layout_of(case, name) for case in drawn} == set(LAYOUTS)
        assert any(set(map(str, case.layouts)) == {name} for case in drawn)
    ordinary = [case for case in drawn if case.args[0].size and 0.1 < np.abs(case.args[0]).max() < 15]
    assert len(ordinary) > len(drawn) / 3


@pytest.mark.parametrize("seed", "012")
def test_an_image_op_always_meets_a_channels_last_image(seed):
    images = [case for case in cases("group_norm", "float16", 40, seed) if case.args[0].ndim == 4]
    assert any(layout_of(case, "x") == "channels last" and min(case.args[0].shape) > 1 for case in images)


def test_options_are_crossed():
    seen = Counter(
        (c.options["reduction"], c.options["label_smoothing"] > 0) for c in cases("cross_entropy", "float32", 120)
    )
    assert len(seen) == 6
    assert min(seen.values()) >= 10


def test_every_permutation_of_three_axes_is_drawn():
    drawn = {case.options["axes"] for case in cases("transpose", "float32", 120)}
    assert sum(len(axes) == 3 for axes in drawn) == math.factorial(3)
    assert {len(axes) for axes in drawn} >= {2, 3, 4}


@given(dc.gradient_streams((3, 2), "bfloat16", steps=5))
def test_a_gradient_stream_is_finite_and_has_its_steps_first(stream):
    assert (stream.shape, stream.dtype.name) == ((5, 3, 2), "bfloat16")
    assert np.isfinite(stream).all()


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_a_formats_limits_are_those_of_its_dtype(fmt):
    info = ml_dtypes.finfo(fmt.dtype)
    limits = (info.eps / 2, info.max, info.smallest_normal, info.smallest_subnormal)
    assert (fmt.roundoff, fmt.max, fmt.tiny, fmt.subnormal) == tuple(map(float, limits))
