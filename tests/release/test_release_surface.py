"""Each name, parameter and flag of the first release is still there."""

import copy
import json
from pathlib import Path

import click
import numpy as np
import pytest
from release_surface import breaks, command_breaks, describe, describe_command, parameter_breaks, parameters

import diffcheck

RELEASED = json.loads((Path(__file__).parent / "stored" / "surface.json").read_text())
WORDS = RELEASED["words"]


def test_nothing_of_the_surface_is_broken():
    assert breaks(RELEASED, describe()) == []


def test_errors_are_caught_by_their_bases():
    assert issubclass(diffcheck.UsageError, ValueError)
    assert issubclass(diffcheck.NonFiniteError, FloatingPointError)


@pytest.mark.parametrize("dtype", WORDS["dtypes"])
def test_dtype(dtype):
    report = diffcheck.check(lambda x: x + 1, "abs", framework="numpy", dtypes=[dtype], examples=4)
    assert report.findings[0].case.dtype == report.findings[0].case.args[0].dtype.name == dtype


@pytest.mark.parametrize("precision", WORDS["precisions"])
def test_precision(precision):
    assert diffcheck.check(np.abs, "abs", framework="numpy", dtypes="float32", examples=4, precision=precision).ok


@pytest.mark.parametrize("scenario", WORDS["scenarios"])
def test_scenario(scenario):
    (result,) = diffcheck.check_stability("adam", scenario, framework="numpy", steps=3).results
    assert len(result.losses) > 1


@pytest.mark.parametrize("optimizer", RELEASED["conventions"])
def test_conventions(optimizer):
    pytest.importorskip("torch")

    def refusing(params, lr):  # only the names are of interest
        raise NotImplementedError

    def check(convention):
        settings = {"framework": "torch", "dtypes": "float32", "examples": 1}
        return diffcheck.check_optimizer(refusing, optimizer, conventions=convention, **settings)

    assert not check(RELEASED["conventions"][optimizer]).findings
    with pytest.raises(diffcheck.UsageError):
        check("no such convention")


@pytest.mark.parametrize("option", WORDS["pytest options"])
def test_option_of_the_suite(option, pytestconfig):
    assert pytestconfig.getoption(option, "absent") != "absent"


def released(a, b=1, *, c=2, **rest): ...


@pytest.mark.parametrize(
    "later",
    [
        pytest.param(lambda a, *, c=2, **rest: 0, id="removed"),
        pytest.param(lambda a, b=1, **rest: 0, id="keyword removed"),
        pytest.param(lambda x, b=1, *, c=2, **rest: 0, id="renamed"),
        pytest.param(lambda a, b=1, *, d=2, **rest: 0, id="keyword renamed"),
        pytest.param(lambda a, c=2, b=1, **rest: 0, id="reordered"),
        pytest.param(lambda a, new=0, b=1, *, c=2, **rest: 0, id="inserted"),
        pytest.param(lambda a, *, b=1, c=2, **rest: 0, id="now by keyword only"),
        pytest.param(lambda a, /, b=1, *, c=2, **rest: 0, id="now by position only"),
        pytest.param(lambda a, b, *, c=2, **rest: 0, id="now required"),
        pytest.param(lambda a, b=1, *, c=2, new, **rest: 0, id="new and required"),
        pytest.param(lambda a, b=1, *, c=3, **rest: 0, id="another default"),
        pytest.param(lambda a, b=1, *, c=2: 0, id="no other keywords"),
    ],
)
def test_a_planted_break_of_a_signature_is_noticed(later):
    assert list(parameter_breaks(parameters(released), parameters(later)))


def test_a_signature_may_grow():
    def later(a=0, b=1, new=None, c=2, *, newer=None, **rest): ...

    assert not list(parameter_breaks(parameters(released), parameters(later)))


FILES = click.Argument(["files"], nargs=-1)
SEED, TAG = click.Option(["--seed"], default=0), click.Option(["--tag"], multiple=True)
STRICT = click.Option(["--strict/--no-strict"])


def breaks_in_command(*later):
    old, new = (describe_command(click.Command("c", params=each)) for each in ([FILES, SEED, TAG, STRICT], [*later]))
    return list(command_breaks(old, new))


@pytest.mark.parametrize(
    "later",
    [
        pytest.param([SEED, TAG, STRICT], id="argument removed"),
        pytest.param([click.Argument(["file"], required=False), SEED, TAG, STRICT], id="only one argument"),
        pytest.param([FILES, click.Argument(["new"]), SEED, TAG, STRICT], id="new required argument"),
        pytest.param([FILES, TAG, STRICT], id="flag removed"),
        pytest.param([FILES, click.Option(["--random-seed"], default=0), TAG, STRICT], id="flag renamed"),
        pytest.param([FILES, click.Option(["--seed"], default=1), TAG, STRICT], id="another default"),
        pytest.param([FILES, SEED, click.Option(["--tag"]), STRICT], id="only once"),
        pytest.param([FILES, SEED, TAG, click.Option(["--strict"], is_flag=True)], id="negation removed"),
        pytest.param([FILES, SEED, TAG, click.Option(["--strict", "--no-strict"])], id="now with a value"),
        pytest.param([FILES, SEED, TAG, STRICT, click.Option(["--new"], required=True)], id="new required flag"),
    ],
)
def test_a_planted_break_of_a_command_is_noticed(later):
    assert breaks_in_command(*later)


def test_a_command_may_grow():
    assert not breaks_in_command(FILES, click.Option(["--new"]), STRICT, TAG, click.Option(["-s", "--seed"], default=0))


@pytest.mark.parametrize(
    "keys",
    [
        ("names", "diffcheck.check"),
        ("names", "diffcheck.strategies.ties"),
        ("names", "diffcheck.Limits", 0),
        ("attributes", "Report.ok"),
        ("attributes", "Finding.save", 0),
        ("commands", "soak"),
        ("commands", "run", "flags", "--shard"),
        ("catalogue", "adam"),
        ("catalogue", "layer_norm", "inputs", 1),
        ("catalogue", "layer_norm", "options", 0),
        ("catalogue", "layer_norm", "paths", "jax"),
        ("catalogue", "layer_norm", "paths", "torch", 1),
    ],
    ids=str,
)
def test_a_removal_is_noticed_and_an_addition_allowed(keys):
    less = holder = copy.deepcopy(RELEASED)
    for key in keys[:-1]:
        holder = holder[key]
    del holder[keys[-1]]
    assert all(each.startswith(keys[1]) for each in breaks(RELEASED, less)) and breaks(RELEASED, less)
    is_required = keys[1:3] in (("Finding.save", 0), ("layer_norm", "inputs"))
    assert bool(breaks(less, RELEASED)) == is_required
