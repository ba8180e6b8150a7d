"""Shards, and workers on loopback sockets that share no folder with the controller."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

OPS = """
import os, pathlib, signal, diffcheck

@diffcheck.op("x[N]", sizes={"N": [600]})
def wrong(xp, x):
    return x * x, lambda g: g * x * 3

@diffcheck.op("x[...]")
def fatal(xp, x):
    if (token := pathlib.Path(os.environ.get("KILL_ONCE", "none"))).exists():
        token.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return x * 2, lambda g: g * 2
"""
RUN = ("run", "wrong", "fatal", "relu", "exp", "sgd", "--backends=numpy", "--dtypes=float64,float32", "--module=mine")
RUN += ("--examples=20",)
SERVER = """
import socket, sys, execnet.gateway_base, execnet.script.socketserver as server
server.execmodel = execnet.gateway_base.get_execmodel("thread")
server.startserver(socket.socket(fileno=int(sys.argv[1])))
"""


@pytest.fixture(autouse=True)
def users_ops(tmp_path):
    (tmp_path / "mine.py").write_text(OPS)


@pytest.fixture
def remote(tmp_path_factory):
    """Starts a socket server in a folder of its own, and gives its --tx."""
    servers = []

    def start(ops=OPS):
        folder = tmp_path_factory.mktemp("remote")
        (folder / "mine.py").write_text(ops)
        environment = os.environ | {
            "PYTEST_ADDOPTS": "--no-such-flag",
            "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        }
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [sys.executable, "-c", SERVER, str(listener.fileno())]
            servers.append(subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[listener.fileno()]))
            start.folders.append(folder)
            return f"--tx=socket=127.0.0.1:{listener.getsockname()[1]}"

    start.folders = []
    yield start
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture
def results(cli, tmp_path):
    def run(*arguments, status=1, name="r.json"):
        result = cli(*arguments, f"--json={name}")
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads((tmp_path / name).read_text())

    return run


@pytest.mark.slow
def test_socket_workers_give_what_one_process_gives_and_their_files_arrive_whole(remote, results, python, tmp_path):
    elsewhere = results(*RUN, remote(), remote())
    arrived = {each.name: each.read_bytes() for each in (tmp_path / "diffcheck-findings").iterdir()}
    assert {Path(name).suffix for name in arrived} == {".json", ".py", ".safetensors"}
    assert not any(list(folder.rglob("diffcheck-*")) for folder in remote.folders)
    assert python("-m", "diffcheck", "replay", "diffcheck-findings", "--module=mine").returncode == 1
    (tmp_path / "diffcheck-findings").rename(tmp_path / "first")
    assert results(*RUN, "-n0") == elsewhere
    assert {each.name: each.read_bytes() for each in (tmp_path / "diffcheck-findings").iterdir()} == arrived


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "socket"])
def test_the_check_of_a_killed_worker_is_run_again_or_reported(kind, remote, results, tmp_path, monkeypatch):
    (tmp_path / "token").touch()
    monkeypatch.setenv("KILL_ONCE", str(tmp_path / "token"))
    found = results(*RUN, *(["-n2"] if kind == "local" else [remote(), remote()]))
    assert any("fatal-numpy" in note and "queued again" in note for note in found["notes"])
    # A socket's worker can't be replaced, and the other one may have been sent home by then.
    left = "".join(found["problems"]).count("test_target[") if kind == "socket" else 0
    assert len(found["checks"]) + left == 10


@pytest.mark.slow
def test_a_worker_that_dies_in_a_hunt_fails_it(results, tmp_path, monkeypatch):
    (tmp_path / "token").touch()
    monkeypatch.setenv("KILL_ONCE", str(tmp_path / "token"))
    (problem,) = results("run", "fatal", "--backends=numpy", "--module=mine", "--time=2s", "-n1")["problems"]
    assert "test_hunt[" in problem and "crashed" in problem


@pytest.mark.slow
def test_when_the_last_worker_is_gone_what_is_left_is_reported(remote, results, tmp_path, monkeypatch):
    (tmp_path / "token").touch()
    monkeypatch.setenv("KILL_ONCE", str(tmp_path / "token"))
    found = results("run", "fatal", "relu", "--backends=numpy", "--module=mine", remote())
    assert any("No worker was left" in each and "fatal-numpy-eager-float64" in each for each in found["problems"])


@pytest.mark.slow
def test_a_worker_that_cannot_start_or_be_reached_says_why(remote, results):
    problem, *_ = results(*RUN, remote(), remote("raise OSError('no such driver')"))["problems"]
    assert "no such driver" in problem and "Traceback" not in problem
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (problem,) = results(*RUN, f"--tx=socket=127.0.0.1:{closed.getsockname()[1]}")["problems"]
    assert "can't be reached" in problem and "Traceback" not in problem


@pytest.mark.slow
def test_merged_shards_are_the_whole_run(cli, results, tmp_path):
    for number in "123":
        cli(*RUN, "-n0", f"--shard={number}/3", f"--json={number}.json")
    assert all(json.loads((tmp_path / f"{number}.json").read_text())["checks"] for number in "123")
    assert results("merge", "3.json", "1.json", "2.json") == results(*RUN, "-n0")
    assert results("merge", "3.json", "1.json")["problems"] == ["Shard 2/3 is missing."]
    (tmp_path / "again.json").write_bytes((tmp_path / "1.json").read_bytes())
    assert "both shard 1/3" in cli("merge", "1.json", "again.json").stderr
    cli(*RUN, "-n0", "--shard=2/3", "--seed=1", "--json=other.json")
    assert "differ in seed" in cli("merge", "1.json", "other.json").stderr


@pytest.mark.slow
def test_an_empty_shard_is_clean_and_a_missing_one_is_not(cli, results):
    parts = [
        results(
            "run", "relu", "--backends=numpy", "--dtypes=float32", "-n0", f"--shard={i}/2", status=0, name=f"{i}.json"
        )
        for i in "12"
    ]
    assert sorted(len(each["checks"]) for each in parts) == [0, 1]
    assert (cli("merge", "1.json", "2.json").returncode, cli("merge", "1.json").returncode) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "says"), [("--shard=0/2", "I from 1 to N"), ("--shard=3/2", "1/4"), ("--tx=somewhere", "ssh=HOST")]
)
def test_wrong_usage(cli, argument, says):
    result = cli("run", "relu", "--backends=numpy", argument)
    assert result.returncode == 2 and says in result.stderr
