import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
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
    code, shown = re.search(r"```python\n(.*?)```\s*```\n(.*?)```", PAGES[0].read_text(), re.DOTALL).groups()
    (tmp_path / "example.py").write_text(code)
    assert python("example.py").stdout == shown


@pytest.mark.slow
def test_the_manual_shows_a_finding_as_it_is_printed(cli, live):
    live("torch-half-precision-accumulator")
    live("jax-half-precision-accumulator")
    page = (ROOT / "docs" / "running.md").read_text()
    command, shown = re.search(r"```\n\$ diffcheck (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert shown in cli(*shlex.split(command)).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_the_optimizer_table_is_that_of_the_declarations():
    generator = runpy.run_path(str(ROOT / "docs" / "optimizer_table.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run: python docs/optimizer_table.py"


def test_the_catalogue_and_the_deviations_are_those_of_the_declarations():
    for path, page in runpy.run_path(str(ROOT / "docs" / "catalogue_pages.py"))["PAGES"].items():
        assert path.read_text() == page(), "Run: python docs/catalogue_pages.py"
