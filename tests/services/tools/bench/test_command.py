"""What the user sees."""

import json
import signal
import socket
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest

from tests.services.tools.bench.mock_server import PIECES, chunk, prompt_of, reply


def test_the_report_counts_tokens_steps_and_agreement(bench, serve):
    def respond(body):
        changed = prompt_of(body) if body["speculation"] == 4 else None
        pieces = ["an", "other"] if changed == "row 0" else PIECES
        return reply(body, pieces, logprob=-0.25 if changed == "row 1" else -0.5)

    options = ["--speculation", 'off,4,{"tree": [2,2]}', "--limit", 4, "--logprobs", "--baseline", 4]
    result = bench(serve(respond=respond).url, *options)
    (load,) = result.report["results"]
    assert [(arm["tokens_per_step"], arm["same_text"], arm["same_logprobs"]) for arm in load["figures"].values()] == [
        (1, 4, 4),
        (3.5, 3, 2),
        (3.5, 4, 4),
    ]
    assert load["speed_ups"]["off"].keys() == {"4", '{"tree": [2,2]}'}
    assert load["speed_ups"]["4"]["off"]["latency"]["rounds"] == 4
    assert result.report["samples"][0]["reply"]["text"] == "".join(PIECES)
    assert "Speed-up over 4" in result.stdout and "3 of 4" in result.stdout and "2 of 4" in result.stdout


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((503, "[bold]too\nbusy"), "HTTP 503: [bold]too busy"),
        ([chunk({"content": "a"})], "without a finish reason"),
        ([chunk({"content": "a"}, "stop")], "no usage"),
        ([chunk({"content": "a"}), {"error": {"message": "out of memory"}}], "out of memory"),
        ([{"choices": [1]}], "not an OpenAI chunk"),
    ],
)
def test_a_failed_request_is_counted_and_shown(bench, serve, answer, message):
    server = serve(respond=lambda body: answer if prompt_of(body) == "row 1" else reply(body))
    result = bench(server.url, "--limit", 3)
    assert result.exit_code == 1
    assert [sample["reply"] is None for sample in result.report["samples"]] == [False, True, False]
    assert "(1 failed)" in result.stdout
    assert "first on line 2" in result.stderr and message in result.stderr


def test_an_unreachable_server_gives_one_line(bench):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = bench(f"127.0.0.1:{unused.getsockname()[1]}")
    (line,) = result.output.splitlines()
    assert result.exit_code == 2 and line.startswith("error: cannot reach http://127.0.0.1:")


def test_a_refused_key_is_not_repeated(bench, serve):
    result = bench(serve(key="right").url, key="secret")
    assert result.exit_code == 2 and "HTTP 401" in result.stderr and "secret" not in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--concurrency", "1,x"], "positive whole numbers"),
        (["--concurrency", "2,2"], "a level twice"),
        (["--concurrency", "1,2", "--rounds", "1,2,3"], "one number or 2"),
        (["--concurrency", "2", "--rate", "1"], "cannot be combined"),
        (["--rate", "nan"], "positive numbers"),
        (["--rate", "1e12"], "more than 1,000,000 requests"),
        (["--rate", "1e-9"], "no request arrives"),
        (["--duration", "5"], "goes with --rate"),
        (["--temperature", "inf"], "must be finite"),
        (["--pause", "inf"], "must be finite"),
        (["--speculation", "of"], "not 'of'"),
        (["--speculation", "{tree:[2]}"], "not valid JSON"),
        (["--speculation", "4,4"], "two arms are named '4'"),
        (["--arm", "key=secret"], "starts with a name"),
        (["--arm", "a,kee=secret"], "after the name come"),
        (["--arm", 'a,body={"stream": false}'], "may not set 'stream'"),
        (["--arm", "a,url=http://me:secret@127.0.0.1"], "may not hold a password"),
        (["--baseline", "auto"], "not one of the arms"),
        (["--skip", "100"], "leaves none of the 100 rows"),
        (["--workload", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--json", "missing/report.json"], "there is no folder missing"),
        (["--json", "rows.jsonl"], "already the workload"),
        (["--plot", "plot.txt"], "must end in .png or .svg"),
    ],
)
def test_a_bad_option_gives_one_line_before_any_request(bench, serve, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    server = serve()
    result = bench(server.url, *options)
    (line,) = result.output.splitlines()
    assert result.exit_code == 2 and message in line and "secret" not in line
    assert not server.authorizations


@pytest.mark.parametrize("load", [["--limit", 2], ["--concurrency", "1,2"], ["--rate", "200,1", "--duration", 0.03]])
def test_names_stay_text_in_tables_and_plots(bench, serve, tmp_path, load):
    names = ["[/bold]:smile:", r"_$\nope$"]
    plot = tmp_path / "plot.svg"
    result = bench(serve().url, "--arm", names[0], "--arm", names[1], "--rounds", 2, "--plot", plot, *load)
    drawn = "".join(ElementTree.parse(plot).getroot().itertext())
    assert all(name in result.stdout and name in drawn for name in names)
    assert "…" not in result.stdout


def test_ctrl_c_keeps_the_finished_rounds(serve, workload, tmp_path):
    reached, release = threading.Event(), threading.Event()

    def respond(body):
        if (prompt_of(body), body["speculation"]) == ("row 2", 4):
            reached.set()
            release.wait(60)
        return reply(body)

    output = tmp_path / "report.json"
    program = (
        "import signal, typer; from outrider_cluster.cli.bench import bench;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); typer.run(bench)"
    )
    options = ["--url", serve(respond=respond).url, "--workload", workload, "--speculation", "off,4", "--json", output]
    with subprocess.Popen([sys.executable, "-c", program, *options], stderr=subprocess.PIPE, text=True) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    release.set()
    report = json.loads(output.read_text())
    assert process.returncode == 130 and "Interrupted after 2 of 12 rounds" in stderr and "Traceback" not in stderr
    assert report["interrupted"] and [sample["round"] for sample in report["samples"]] == [0, 0, 1, 1]


def test_the_command_imports_nothing_heavy():
    program = "import sys, outrider_cluster.cli.bench; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "numpy", "torch", "ray", "httpx"} & set(modules)
