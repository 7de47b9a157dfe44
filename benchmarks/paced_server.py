"""`outrider serve` with the engine of paced_engine.py. Unlike the real command, it passes RAY_SERVE_* variables on."""

import os
from pathlib import Path
from typing import Any
from unittest import mock

from outrider_cluster.cli import main
from outrider_cluster.launch.local import launcher
from outrider_cluster.launch.local.environment import ray_environment


def paced_environment(*arguments: Any) -> dict[str, str]:
    environment = ray_environment(*arguments)
    search_path = filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).absolute().parent)])
    serve_options = {name: value for name, value in os.environ.items() if name.startswith("RAY_SERVE_")}
    ours = {"PYTHONPATH": os.pathsep.join(search_path), "RAY_preload_python_modules": "paced_engine"}
    return environment | serve_options | ours


if __name__ == "__main__":
    with mock.patch.object(launcher, "ray_environment", paced_environment):
        main()
