"""`[tool.diffcheck]`."""

import json

import pytest
from click.testing import CliRunner

from diffcheck.cli import main

TABLE = '[tool.diffcheck]\nbackends = ["numpy"]\ndtypes = "float32, float16"\nexamples = 8\nseed = 7\nworkers = 0\n'


@pytest.mark.slow
@pytest.mark.parametrize("saved", [TABLE, "\ufeff" + TABLE.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_they_apply_unless_an_option_is_given(saved, cli, tmp_path):
    (tmp_path / "pyproject.toml").write_bytes((saved + "strict = true").encode())
    for arguments, wanted in ([], (7, True)), (["--seed=1", "--no-strict"], (1, False)):
        assert cli("run", "relu", "--json=r.json", *arguments).returncode == 0
        results = json.loads((tmp_path / "r.json").read_text())
        assert (results["seed"], results["settings"]["strict"]) == wanted
        assert [(each["backend"], each["dtype"], each["cases"]) for each in results["checks"]] == [
            ("numpy", "float16", 2),
            ("numpy", "float32", 6),
        ]


def test_check_takes_them_from_a_folder_above(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(TABLE + 'out = "kept"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    result = CliRunner().invoke(main, ["check", "numpy:abs", "--like=relu", "--framework=numpy"])
    assert result.exit_code == 1 and "dtypes float64, bfloat16" in result.output
    assert list((tmp_path / "kept").glob("relu-*.json"))


@pytest.mark.slow
def test_the_suite_takes_them_under_pytest(pytester):
    pytester.makepyprojecttoml(TABLE)
    suite = ("-p", "diffcheck.suite.plugin", "--pyargs", "diffcheck.suite", "--ops=relu")
    pytester.runpytest_subprocess(*suite).assert_outcomes(passed=2, skipped=1)
    pytester.runpytest_subprocess(*suite, "--dtypes=float64").assert_outcomes(passed=1, skipped=1)


@pytest.mark.parametrize(
    ("table", "says"),
    [
        ("[tool.diffcheck]\nexmaples = 3", "Did you mean examples"),
        ("[tool.diffcheck]\nseed = true", "Give a whole number."),
        ("[tool.diffcheck]\nbackends = [1]", "Give a list of names."),
        ('[tool.diffcheck]\nstrict = "no"', "Give true or false."),
        ("[tool]\ndiffcheck = 3", "can't be read"),
        ("[tool.diffcheck\n", "can't be read"),
    ],
)
def test_a_mistake_is_an_error_that_names_the_file(table, says, cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text(table)
    result = cli("run", "relu")
    assert result.returncode == 2
    assert "pyproject.toml" in result.stderr and says in result.stderr
