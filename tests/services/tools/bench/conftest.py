import json

import pytest
import typer
from typer.testing import CliRunner

from outrider_cluster.cli.bench import bench as bench_command
from tests.services.tools.bench.mock_server import MockServer


@pytest.fixture
def serve():
    servers = []

    def start(**options):
        servers.append(MockServer(**options))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = [{"category": "test", "messages": [{"role": "user", "content": f"row {index}"}]} for index in range(100)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def bench(workload, tmp_path):
    """Runs the command against a server. The result's `report` is the JSON, if any was written."""
    app = typer.Typer()
    app.command()(bench_command)

    def run(url, *options, key=None):
        output = tmp_path / "report.json"
        output.unlink(missing_ok=True)
        arguments = ["--url", url, "--workload", workload, "--json", output, "--pause", 0, *options]
        environment = {"COLUMNS": "80", "OUTRIDER_API_KEY": key}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
        result.report = json.loads(output.read_text()) if output.exists() else None
        return result

    return run
