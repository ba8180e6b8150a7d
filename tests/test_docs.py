import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README, TUTORIAL = PAGES[0], ROOT / "docs" / "tutorial.md"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def shown_commands(page):
    """Each command after a `$`, with the output that the page shows for it."""
    return re.findall(r"```\n\$ (.*?)\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page not in (README, TUTORIAL)  # these have tests of their own
    for number, code in enumerate(python_blocks(page))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, python, tmp_path):
    for framework in re.findall(r"^import (torch|jax)$", code, re.MULTILINE):
        pytest.importorskip(framework)
    (tmp_path / "example.py").write_text(code)
    result = python("example.py")
    assert result.returncode == 0, result.stderr


def test_the_readme_shows_what_its_example_prints(python, tmp_path, torch):
    [(code, shown)] = re.findall(r"```python\n(.*?)```\s*```\n(.*?)```", README.read_text(), re.DOTALL)
    assert python_blocks(README) == [code]
    (tmp_path / "example.py").write_text(code)
    assert python("example.py").stdout == shown


@pytest.mark.slow
def test_the_tutorial_leads_from_a_finding_to_a_replayed_fixture(python, tmp_path, torch):
    def lines(text):
        return set(re.sub(r"[\d.]+%", "%", text).splitlines())  # a resolution depends on the processor's rounding

    def follow(command, shown):
        program, *words = shlex.split(command)
        arguments = [each for word in words for each in (tmp_path.glob(word) if "*" in word else [word])]
        result = python(*arguments) if program == "python" else python("-m", program, *arguments)
        assert lines(shown) <= lines(result.stdout), result.stdout + result.stderr
        return result.returncode

    kernels, test = python_blocks(TUTORIAL)
    failing, repro, passing = shown_commands(TUTORIAL)
    bug, fix = re.search(r"change `(.*?)` to `(.*?)`", TUTORIAL.read_text()).groups()
    (tmp_path / "my_kernels.py").write_text(kernels)
    (tmp_path / "test_kernels.py").write_text(test)
    assert follow(*failing) == 1
    assert follow(*repro) == 1
    (tmp_path / "my_kernels.py").write_text(kernels.replace(bug, fix))
    assert follow(*passing) == 0


@pytest.mark.slow
def test_the_manual_shows_a_finding_as_it_is_printed(cli, live):
    live("torch-half-precision-accumulator")
    live("jax-half-precision-accumulator")
    [(command, shown)] = shown_commands(ROOT / "docs" / "running.md")
    assert shown in cli(*shlex.split(command)[1:]).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_the_optimizer_table_is_that_of_the_declarations():
    generator = runpy.run_path(str(ROOT / "docs" / "optimizer_table.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run: python docs/optimizer_table.py"


def test_the_catalogue_and_the_deviations_are_those_of_the_declarations():
    for path, page in runpy.run_path(str(ROOT / "docs" / "catalogue_pages.py"))["PAGES"].items():
        assert path.read_text() == page(), "Run: python docs/catalogue_pages.py"
