"""`diffcheck run --baseline`, on a framework whose `sin` gets planted faults."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import toy
from click.testing import CliRunner
from helpers import ROOT, SUPPORT

from diffcheck.cli import main
from diffcheck.running.registry import backends
from diffcheck.search.symptoms import Share, symptom_in

RELEASED = ROOT / "tests" / "release" / "stored"
ON_TOY = ("--module=toy_backend", "--backends=toy", "--dtypes=float32", "--examples=24", "--effort=quick")


def sine(value=lambda x, y: y, slope=lambda x, g: g):
    return lambda x: toy.Node(value(x.values, np.sin(x.values)), x, slope(x.values, np.cos(x.values)))


def far_out(x, y, to=0):
    return np.where(abs(x) > 30, np.float32(to), y)


def raising(text):
    def value(x, y):
        if x.size > 8:
            raise RuntimeError(f"{text} of {x.shape}, with {x.size} elements")
        return y

    return sine(value)


SOUND, FAR_OUT, TWO_FAULTS = sine(), sine(far_out), sine(far_out, lambda x, g: -g)
RECORDED = {}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs `sin` with this implementation, and gives the exit status, what was printed and the results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "toy_backend", raising=False)
    monkeypatch.setattr("diffcheck.search.calls.oracle.peer_values", lambda *given: ())  # they import every framework
    importlib.import_module("toy_backend")

    def run(sin, *flags, saves="last.json", name="sin"):
        monkeypatch.setattr(toy, "sin", sin)
        result = CliRunner().invoke(main, ["run", name, *ON_TOY, "-n0", f"--json={saves}", *flags])
        return result.exit_code, result.output, json.loads(Path(saves).read_text()) if result.exit_code < 2 else None

    yield run
    del backends()["toy"]


def record(run, sin, name="old.json"):
    """Tests that start from the same baseline share its run."""
    if sin not in RECORDED:
        RECORDED[sin] = run(sin)[2]
    Path(name).write_text(json.dumps(RECORDED[sin]))
    return RECORDED[sin]


def new_symptoms(results):
    return {symptom for each in results["findings"] if not each["known"] for symptom in each["symptoms"]}


def edited(change, source="old.json"):
    results = json.loads(Path(source).read_text())
    change(results)
    Path("old.json").write_text(json.dumps(results))


@pytest.mark.slow
def test_known_findings_pass_under_any_seed_and_the_results_are_the_next_baseline(run):
    assert new_symptoms(record(run, TWO_FAULTS)) == {"wrong output", "wrong gradient of x"}
    shutil.rmtree("diffcheck-findings", ignore_errors=True)  # the one file is enough
    for seed in (0, 2):
        status, printed, _ = run(TWO_FAULTS, "--baseline=old.json", f"--seed={seed}", saves="old.json")
        assert status == 0 and "0 new findings, 2 known from the baseline, 0 fixed." in printed, printed
    status, printed, results = run(FAR_OUT, "--baseline=old.json", "--markdown=summary.md")
    assert status == 0 and [each["title"] for each in results["fixed"]] == ["wrong gradient of x"]
    for text in (printed, Path("summary.md").read_text()):
        assert "Fixed: sin on toy (eager), float32: wrong gradient of x" in text and "1 known" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "symptom"),
    [
        (FAR_OUT, sine(lambda x, y: far_out(x, np.where(x == 0, np.float32("nan"), y))), "non-finite output"),
        (raising("no kernel"), raising("bad stride"), "crashes with RuntimeError: bad stride of with elements"),
    ],
    ids=["nan", "crash"],
)
def test_another_symptom_in_the_same_op_fails(run, old, new, symptom):
    record(run, old)
    assert old is FAR_OUT or run(old, "--baseline=old.json", "--seed=1")[0] == 0
    status, printed, results = run(new, "--baseline=old.json", "--seed=1")
    assert (status, new_symptoms(results)) == (1, {symptom}), printed


@pytest.mark.slow
def test_the_accuracy_test_runs_behind_a_fault_that_is_in_every_case(run):
    slope, half = lambda x, g: -g, "--dtypes=bfloat16"
    assert new_symptoms(run(sine(slope=slope), half, saves="old.json")[2]) == {"wrong gradient of x"}
    biased = sine(lambda x, y: (y.astype("float32") * 1.015).astype(y.dtype), slope)
    assert new_symptoms(run(biased, half, "--baseline=old.json", saves="old.json")[2]) == {"inaccurate output"}
    assert run(biased, half, "--baseline=old.json", "--seed=1")[0] == 0


@pytest.mark.slow
def test_a_known_symptom_fails_once_it_has_spread_or_its_own_case_is_fixed(run):
    record(run, FAR_OUT)
    status, printed, _ = run(sine(lambda x, y: far_out(x, 2 * y)), "--baseline=old.json")
    assert status == 1 and "the baseline has this symptom in" in printed
    status, printed, _ = run(sine(lambda x, y: np.where(x == 0, np.float32(1), y)), "--baseline=old.json")
    assert status == 1 and "1 new finding, 0 known from the baseline, 1 fixed" in printed


@pytest.mark.slow
def test_a_finding_in_another_dtype_excuses_nothing(run):
    record(run, FAR_OUT)
    status, printed, _ = run(FAR_OUT, "--baseline=old.json", "--dtypes=float64")
    assert status == 1 and "1 of the baseline's findings lie outside this run" in printed


@pytest.mark.slow
def test_a_hunt_goes_on_past_what_is_known(run):
    record(run, FAR_OUT)
    hunting = ("--baseline=old.json", "--time=0.3", "--seed=1")
    assert run(FAR_OUT, *hunting)[0] == 0
    assert new_symptoms(run(TWO_FAULTS, *hunting)[2]) == {"wrong gradient of x"}


def as_the_first_release_wrote(results):
    for record in (*results["findings"], *results["checks"]):
        for key in ("symptoms", "stored", "accuracy"):
            record.pop(key, None)
        record |= {"fixture": record["fixture"].replace(str(Path.cwd()), "/elsewhere")} if "fixture" in record else {}


@pytest.mark.slow
def test_older_results_are_read_by_their_words_and_their_fixtures(run):
    faulty = sine(lambda x, y: far_out(x, y, "nan"))
    run(faulty, saves="old.json")
    edited(as_the_first_release_wrote)
    status, printed, _ = run(faulty, "--baseline=old.json", "--seed=1")
    assert status == 0 and "from an older diffcheck" in printed and "have no case" not in printed
    assert "1 fixed" in run(SOUND, "--baseline=old.json")[1]
    shutil.rmtree("diffcheck-findings")
    status, printed, _ = run(SOUND, "--baseline=old.json")
    assert status == 0 and "1 of the baseline's findings have no case" in printed and "0 fixed" in printed


@pytest.mark.slow
def test_the_first_releases_own_file_is_a_baseline(cli):
    arguments = ("run", "cube", "--module=release_ops", "--backends=numpy", "--dtypes=float64", "--examples=20", "-n1")
    path = f"{RELEASED.parent / 'project'}:{ROOT}:{SUPPORT}"
    result = cli(*arguments, f"--baseline={RELEASED / 'results' / 'run.json'}", PYTHONPATH=path)
    assert result.returncode == 0 and "0 new findings, 1 known" in result.stdout, result


@pytest.mark.slow
def test_shards_merge_only_with_the_same_baseline(run):
    record(run, TWO_FAULTS)
    for shard in (1, 2):
        assert run(FAR_OUT, "--baseline=old.json", f"--shard={shard}/2", saves=f"{shard}.json")[0] == 0
    merged = CliRunner().invoke(main, ["merge", "1.json", "2.json"])
    assert merged.exit_code == 0 and "1 known from the baseline, 1 fixed" in merged.output
    assert "The baseline is one shard" in run(FAR_OUT, "--baseline=1.json", "--shard=2/2", saves="2.json")[1]
    assert "differ in baseline" in CliRunner().invoke(main, ["merge", "1.json", "2.json"]).output


def test_a_damaged_or_foreign_baseline_is_refused(run):
    record(run, FAR_OUT, "good.json")

    def refusal(*flags):
        status, printed, _ = run(SOUND, *flags)
        assert status == 2, printed
        return printed

    def with_case(change):
        return lambda results: (stored := results["findings"][0]["stored"]).update(fixture=change(stored["fixture"]))

    for change, says in (
        (lambda results: results.update(version=99), "Upgrade diffcheck"),
        (lambda results: results["findings"][0].update(symptoms=[]), "damaged results"),
        (with_case(lambda text: text[:80]), "damaged results: the case of sin-toy-eager-float32: damaged fixture"),
        (with_case(lambda text: text.replace('"sin"', '"cos"')), "a case of something else"),
        (lambda results: results["findings"][0]["stored"].update(arrays="?"), "damaged results: the case of"),
        (lambda results: results["settings"].update(device="cuda"), "for the device cuda, but this run is on cpu"),
    ):
        edited(change, "good.json")
        assert says in refusal("--baseline=old.json")
    for path, says in (
        ("missing.json", "can't be read"),
        (next(RELEASED.glob("fixtures/*/*.json")), "not results of diffcheck"),
        (RELEASED / "results" / "check.json", "results of `diffcheck check`"),
        (next((RELEASED / "stability").glob("*.json")), "results of `diffcheck stability`"),
        (RELEASED / "results" / "run.json", "no check on toy"),
    ):
        assert says in refusal(f"--baseline={path}")
    assert "would be overwritten" in refusal("--baseline=good.json", "--junit=good.json")


def test_an_optimizers_update_and_parameter_are_one_result():
    assert symptom_in("wrong update", "update 0, step 1: got 1, expected 2") == "wrong parameter"
    assert symptom_in("inaccurate parameter 0", "") == "inaccurate parameter"


def test_a_share_must_grow_by_much_and_beyond_chance():
    assert Share(60, 100).exceeds(Share(10, 100))
    assert not Share(3, 4).exceeds(Share(0, 4)) and not Share(300, 1000).exceeds(Share(100, 1000))
