"""The report page in a real browser, and the files for CI."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from helpers import lacks_tool
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import diffcheck
from diffcheck.cli import main

HOSTILE = "</script><img src=x onerror=document.title='owned'>```]]>\x1b"
USERS = f"""
import numpy as np, diffcheck

@diffcheck.op("x[...]", name={HOSTILE!r}.replace(" ", "/"))
def hostile(xp, x):
    return x * x, lambda g: g * x * 3

def drops_the_tail(x):
    y = np.tanh(x)
    if x.ndim and x.shape[-1] > 64:
        y[..., x.shape[-1] // 64 * 64 :] = 0
    return y

def shouts(x):
    raise ValueError({HOSTILE!r})
"""
DTYPES = ("float32", "bfloat16", "float16")
PADDLE = "[PRECISION] in [device=cpu, op=op{0}, tensor=, dtype=fp32], numel=4, max={1:e}, min={1:e}, mean={1:e}\n"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with the results of a run, of two checks, of stability trials and of a comparison."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "mine.py").write_text(USERS)
    for name, jump in (("a.log", 1), ("b.log", 50)):
        (folder / name).write_text("".join(PADDLE.format(i, (i + 1.0) * jump ** (i >= 3000)) for i in range(5000)))
    ops = ("relu", "softmax", "sgd", HOSTILE.replace(" ", "/"), "--module=mine", "--backends=numpy", "-n0")
    for arguments in (
        ("run", *ops, "--effort=quick", "--json=run.json", "--html=run.html", "--junit=run.xml", "--markdown=run.md"),
        ("check", "mine:drops_the_tail", "--like=tanh", "--framework=numpy", "--html=tail.html"),
        ("check", "mine:shouts", "--like=tanh", "--framework=numpy", "--html=shouts.html", "--junit=shouts.xml"),
        ("stability", "sgd", "adam", "--backends=numpy", "--lr=0.01", "--json=stability.json", "--html=stability.html"),
        ("compare", "a.log", "b.log", "--html=compare.html"),
    ):
        result = subprocess.run([sys.executable, "-m", "diffcheck", *arguments], cwd=folder, capture_output=True)
        assert (result.returncode, result.stderr) == (int(arguments[0] != "stability"), b"")
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        lacks_tool("Chromium and its driver are not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # Chromium has no sandbox for root, as which CI runs.
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-background-networking", "window-size=1280,1000"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=1)
        driver.implicitly_wait(20)
        yield driver


@pytest.fixture
def visit(browser, saved):
    def open_page(name):
        browser.get((saved / name).as_uri())
        return lambda selector: browser.find_element("css selector", selector)

    yield open_page
    assert browser.get_log("browser") == []
    assert browser.title == "diffcheck report"


def shown_rows(browser):
    return [row.text for row in browser.find_elements("css selector", ".matrix tbody th") if row.is_displayed()]


@pytest.mark.slow
def test_the_matrix_is_filtered_and_leads_to_its_details(visit, browser):
    find = visit("run.html")
    assert len(shown_rows(browser)) == 4
    find(".filters .passed input").click()
    assert [row[:9] for row in shown_rows(browser)] == ["</script>"]
    assert not any(each.is_displayed() for each in browser.find_elements("css selector", ".matrix td.passed"))
    find(".matrix .finding a").click()
    assert "got 3, expected 2" in find(".card:target").text
    find(".filters .passed input").click()
    find("#name-filter").send_keys("SOFT")
    assert shown_rows(browser) == ["softmax"]
    find(".matrix tr:not([hidden]) [data-dtype=bfloat16]").click()
    assert "mask: " in find("details:target[open]").text
    assert find("details:target .scatterlayer .point") and find("details:target option:checked").text == "bfloat16"


@pytest.mark.slow
def test_the_filter_holds_after_back(visit, browser):
    visit("run.html")(".filters .passed input").click()
    visit("tail.html")
    browser.back()
    assert browser.find_element("css selector", ".matrix tr[hidden]") and len(shown_rows(browser)) == 1


@pytest.fixture(scope="module")
def several(saved):
    """A page with a lost accuracy, a wrong value in three dtypes and a NaN, whose names sort the other way."""
    results = json.loads((saved / "run.json").read_text())
    (first, *_), check = results["findings"], next(each for each in results["checks"] if each["errors"])
    found = [
        ("a", "float32", "inaccurate output"),
        *(("b", x, "wrong output") for x in DTYPES),
        ("c", "float16", "non-finite output"),
    ]
    results["findings"] = [
        first
        | {"name": name, "dtype": dtype, "title": title, "detail": first["detail"] | {"headline": f"{name} {dtype}"}}
        for name, dtype, title in found
    ]
    failed = {"errors": [[0, 1e-8, 1e-7]], "failures": [[1, "non-finite output"]]}
    results["checks"] = [check | {"name": name, "dtype": dtype} | failed for name, dtype, _ in found]
    (saved / "several.json").write_text(json.dumps(results))
    assert report(saved / "several.json", "--html", saved / "several.html").exit_code == 0


@pytest.mark.slow
def test_findings_are_ranked_and_each_cell_opens_its_own(several, visit, browser):
    find = visit("several.html")
    ranked = [each.text for each in browser.find_elements("css selector", ".index td:nth-child(2)")]
    assert ranked == ["c", "b", "a"] and "3 findings" in find(".verdict").text and "5 cells" in find(".filters").text
    for dtype in DTYPES:
        find(f".matrix tbody tr:nth-child(2) [data-dtype={dtype}]").click()
        assert find("details:target[open] summary").text.endswith(f"b {dtype}")


@pytest.mark.slow
def test_a_chart_shows_failures_and_their_line_and_repeats_no_label(several, visit, browser):
    find = visit("several.html")
    find(".matrix tbody th a").click()
    assert find("details:target .scatterlayer .point")
    traces = {
        each["name"]: each for each in browser.execute_script("return document.querySelector(':target .chart').data")
    }
    assert traces["fails above"]["y"] == [4e-7] and traces["failed"]["text"] == ["non-finite output"]
    assert [each.text for each in browser.find_elements("css selector", ":target .xtick")] == ["1e0", "1e1"]


@pytest.mark.slow
def test_accuracy_and_what_a_failure_left_untested(visit, saved):
    find = visit("run.html")
    find(".matrix [href='#op-3']").click()
    assert "gradient of x" in find(":target .accuracy").text and "%" in find(":target .accuracy").text
    assert "float16, since the search stopped" in visit("shouts.html")("#summary").get_attribute("textContent")


@pytest.mark.slow
def test_failed_trials_keep_the_banner_from_green(visit, saved):
    run = ("run", "relu", "--backends=numpy", "--dtypes=float32", "-n0", "--effort=quick", "--json=clean.json")
    subprocess.run([sys.executable, "-m", "diffcheck", *run], cwd=saved, check=True, capture_output=True)
    report(saved / "clean.json", saved / "stability.json", "--html", saved / "both.html")
    find = visit("both.html")
    assert "passed" not in find(".verdict").get_attribute("class") and "trials failed" in find(".verdict").text
    assert "lr=0.01" in find(".settings").text


@pytest.mark.slow
def test_a_finding_shows_its_shape_and_a_repro_to_copy(visit, browser, saved):
    find = visit("tail.html")
    assert find(".heatmaplayer image")
    picture = browser.execute_script("return document.querySelector('[data-chart=picture]').source")
    failing = [start for start, ratio in zip(picture["columns"], picture["ratios"][0], strict=True) if ratio > 4]
    assert failing and min(failing) > picture["shape"][-1] - 67
    assert find(".repro pre").get_property("textContent") in [p.read_text() for p in saved.glob("*/tanh-*.py")]
    find(".repro button").click()
    assert browser.find_element("xpath", "//button[text()='Copied' or text()='Selected']")


@pytest.mark.slow
def test_a_users_message_stays_text(visit, saved):
    assert HOSTILE[:-1] in visit("shouts.html")("#findings").text
    assert HOSTILE[:-1] in ElementTree.parse(saved / "shouts.xml").find(".//failure").text


@pytest.mark.slow
def test_stability_curves_and_where_two_runs_part(visit, browser):
    find = visit("stability.html")
    assert find(".scatterlayer .lines path") and "exploded at step" in find("#stability").text
    find = visit("compare.html")
    assert find(".annotation").text == "they part" and "op3000" in find("#comparison pre").text
    curve = browser.execute_script("return document.querySelector('.chart').source")
    assert curve["first"] == 3001 and len(curve["points"]) <= 2000


@pytest.mark.slow
def test_a_models_page_plots_excess_against_depth(visit, browser, saved, torch):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()), (torch.randn(16, 8),)
    wrong = torch.nn.Sequential(model[0], torch.nn.GELU())
    for each in (model, wrong):
        each.add_module("<b>last</b>", torch.nn.Tanh())
    diffcheck.check_model(wrong, like=model, inputs=inputs, html=saved / "model.html")
    find = visit("model.html")
    assert "FAILED" in find(".verdict").text and "1 (GELU for SiLU), float32: wrong output" in find(".flagged").text
    assert find("[data-chart=layers] .scatterlayer") and "<b>last</b>" in find("#layers table").get_attribute(
        "textContent"
    )
    forward, _, failed = browser.execute_script("return document.querySelector('[data-chart=layers]').data")
    assert forward["x"] == [1, 2, 3] and forward["y"][1] > 1000 > 4 > forward["y"][2] and failed["x"] == [2]


def test_a_notebook_shows_a_report_as_a_table():
    def shouts(x):
        raise ValueError(HOSTILE[:-1])

    table = ElementTree.fromstring(diffcheck.check(shouts, "tanh", framework="numpy")._repr_html_())
    head, error, *others = ["".join(row.itertext()) for row in table]
    assert "FAILED" in head and error.startswith("error") and HOSTILE[:-1] in error
    assert any(each.startswith("not tested") and "float16" in each for each in others)


@pytest.mark.slow
def test_junit_and_markdown(saved):
    suite = ElementTree.parse(saved / "run.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors")) == ("16", "0")
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) > 0
    summary = (saved / "run.md").read_text()
    assert "1 finding." in summary and "</script>" not in summary.split("````text")[0]


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_give_the_same_page_however_they_were_saved(saved, tmp_path, encoding):
    text = json.dumps(dict(reversed(json.loads((saved / "run.json").read_text()).items())), indent=4)
    (tmp_path / "r.json").write_text(text, encoding, newline="\r\n")
    assert report(tmp_path / "r.json", "--html", tmp_path / "r.html").exit_code == 0
    is_the_same = (tmp_path / "r.html").read_bytes() == (saved / "run.html").read_bytes()
    assert is_the_same  # a diff of two such pages would take minutes


@pytest.mark.slow
def test_a_run_and_stability_trials_share_a_page_and_no_input_is_overwritten(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(saved / "run.json", saved / "stability.json").exit_code == 0
    page = (tmp_path / "diffcheck-report.html").read_text()
    assert ('id="matrix"' in page, 'id="stability"' in page) == (True, True)
    assert "would be overwritten" in report(saved / "run.json", "--html", saved / "run.json").output
    assert "not results" in report(next(saved.glob("*/tanh-*.json"))).output


def places(node, path=()):
    yield path
    for key in node if isinstance(node, dict) else range(min(len(node), 2)) if isinstance(node, list) else ():
        yield from places(node[key], (*path, key))


@pytest.mark.slow
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_damaged_results_give_an_error_or_a_page_and_never_a_traceback(saved, tmp_path, data):
    holder = {"document": json.loads((saved / "run.json").read_text())}
    *parents, last = data.draw(st.sampled_from(list(places(holder))[1:]))
    node = holder
    for key in parents:
        node = node[key]
    node[last] = data.draw(st.sampled_from([None, -1, 0, 1e300, "x", [], {}, [[]], True]))
    (tmp_path / "r.json").write_text(json.dumps(holder["document"]))
    result = report(tmp_path / "r.json", *(f"--{kind}={tmp_path / kind}" for kind in ("html", "junit", "markdown")))
    assert result.exit_code == 0 or (result.exit_code == 2 and "r.json" in result.output), result.exception
