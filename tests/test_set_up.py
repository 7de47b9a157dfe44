"""The scripts that set a clone up, and what keeps the tests' own servers from outliving them."""

import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from itertools import product

import fsspec
import psutil
import pytest

from scripts import ROOT, programs
from scripts.once import run_once
from tests import tools
from tests.s3_rig import BUCKET, PREFIX
from tests.selection import covering
from tests.services.rig import wait_until

STARTS_A_SERVER = """
import runpy, subprocess, sys
watch = runpy.run_path("tests/watchdog.py")["watch"]
server = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], start_new_session=True)
watch(server.pid)
print(server.pid, flush=True)
input()
"""


def test_a_step_runs_once_for_callers_at_the_same_time_and_again_for_new_inputs(tmp_path):
    runs, together = [], threading.Barrier(4)

    def call(inputs):
        together.wait()
        run_once(lambda: runs.append(subprocess.run([sys.executable, "-c", ""])), inputs, tmp_path / "stamp")

    with ThreadPoolExecutor(4) as pool:
        for inputs, expected in (("old", 1), ("old", 1), ("new", 2)):
            list(pool.map(call, [inputs] * 4))
            assert len(runs) == expected


def test_a_part_that_fails_leaves_its_tests_out_with_the_reason_and_is_made_anew(tmp_path, monkeypatch):
    def interrupted(folder, _sources):
        (folder / "half").touch()
        raise OSError("no network")

    monkeypatch.setattr(programs, "FOLDER", tmp_path)
    monkeypatch.setitem(programs.PARTS, "part", programs.Part(interrupted, []))
    programs.main(["part"])
    for ci, outcome in (("", pytest.skip.Exception), ("true", pytest.fail.Exception)):
        monkeypatch.setenv("CI", ci)
        with pytest.raises(outcome, match="part could not be installed: no network"):
            tools.installed("part")

    monkeypatch.setitem(programs.PARTS, "part", programs.Part(lambda folder, _: (folder / "whole").touch(), []))
    assert [file.name for file in programs.install("part").iterdir()] == ["whole"]
    assert programs.why_missing("part") is None


def test_a_matrix_keeps_every_value_in_as_many_cases_as_its_longest_side():
    cases = [{"a": a, "b": b, "c": c} for a, b, c in product(range(2), range(5), range(3))]
    kept = [cases[index] for index in covering(cases)]
    assert len(kept) == 5
    assert [len({case[name] for case in kept}) for name in "abc"] == [2, 5, 3]


def test_a_server_ends_when_the_tests_are_killed():
    command = [sys.executable, "-c", STARTS_A_SERVER]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tests:
        server = psutil.Process(int(tests.stdout.readline()))
        tests.kill()

    def has_ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_each_identity_of_the_s3_server_has_its_rights_and_no_more(s3):
    inside, outside = f"{BUCKET}/{PREFIX}/rights", f"{BUCKET}/rights"
    with s3.acting_as("prefix"):
        files = fsspec.filesystem("s3")
        files.pipe_file(inside, b"text")
        for refused in (lambda: files.pipe_file(outside, b"text"), lambda: files.mkdir("another")):
            with pytest.raises(PermissionError):
                refused()
    with s3.acting_as("no_delete"):
        files = fsspec.filesystem("s3")
        files.pipe_file(outside, b"text")
        with pytest.raises(PermissionError):
            files.rm_file(outside)
        answer = files.call_s3("delete_objects", Bucket=BUCKET, Delete={"Objects": [{"Key": "rights"}]})
        assert [(error["Key"], error["Code"]) for error in answer["Errors"]] == [("rights", "AccessDenied")]
        assert files.cat_file(inside) == files.cat_file(outside) == b"text"
    with s3.acting_as("full") as files:
        files.rm([inside, outside])
        assert not files.exists(inside) and not files.exists(outside)


def test_the_s3_server_is_on_loopback_only(s3):
    sockets = psutil.Process(s3.pid).net_connections()
    addresses = [address for socket in sockets for address in (socket.laddr, socket.raddr) if address]
    assert {address.ip for address in addresses} == {"127.0.0.1"}


def test_no_installed_package_replaces_anothers_modules():
    owners = defaultdict(set)
    for package in metadata.distributions():
        name = package.name  # each use parses the package's metadata again
        for file in package.files or ():
            if file.suffix == ".py" and file.name != "__init__.py":  # the parts of a namespace share those
                owners[str(file)].add(name)
    assert owners["urllib3/connection.py"] == {"urllib3"}
    assert {file: names for file, names in owners.items() if len(names) > 1} == {}
