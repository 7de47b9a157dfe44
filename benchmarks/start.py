"""How long a second start takes: `python benchmarks/start.py [CHECKOUT ...] [--rounds N] [-- SERVE OPTIONS]`.

Each checkout gets a state folder of its own and one start that is not counted, which fills the page cache, the
bytecode cache and the stored cost profile. Then the checkouts start in turn. Bytecode is cached even where the
environment forbids it, because an install with pip has it.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from outrider_services.tools.terminal import print_table

PACKAGES = ("engine", "online_learning", "services", "cluster")
CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 8, "temperature": 0}


@dataclass(frozen=True)
class Start:
    ready: float  # seconds from the command to its ready line
    answered: float  # and to the end of a first reply
    processes: list[tuple[str, float, float]]  # by then: each one's name, when it began, and its CPU seconds

    @property
    def cpu(self) -> float:
        return sum(seconds for _, _, seconds in self.processes)


def start_once(checkout: Path, state_dir: Path, options: list[str]) -> Start:
    environment = {
        "PYTHONPATH": os.pathsep.join(str(checkout / package) for package in PACKAGES),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [sys.executable, "-m", "outrider_cluster", "serve", "--port", "0", "--state-dir", state_dir, *options]
    began = time.monotonic()
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r"is ready at (\S+)", line) for line in server.stdout)), None)
            if not found:
                sys.exit(f"the server of {checkout} did not start")
            ready = time.monotonic() - began
            httpx.post(f"{found[1]}/chat/completions", json=CHAT, timeout=300, trust_env=False).raise_for_status()
            return Start(ready, time.monotonic() - began, list_processes(psutil.Process(server.pid)))
        finally:
            server.terminate()
            server.communicate()


def list_processes(launcher: psutil.Process) -> list[tuple[str, float, float]]:
    """A process's CPU time includes that of its children that have ended."""
    return [
        (name_process(process), process.create_time() - launcher.create_time(), sum(process.cpu_times()[:4]))
        for process in (launcher, *launcher.children(recursive=True))
        if process.status() != psutil.STATUS_ZOMBIE
    ]


def name_process(process: psutil.Process) -> str:
    words = [word for word in process.cmdline() if not word.startswith("-")]
    return Path(words[1] if "python" in Path(words[0]).name else words[0]).name


def main() -> None:
    own, options = sys.argv[1:], []
    if "--" in own:
        own, options = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parent.parent])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(own)

    starts: dict[Path, list[Start]] = {checkout.resolve(): [] for checkout in arguments.checkouts}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(1 + arguments.rounds):
            for index, (checkout, own_starts) in enumerate(starts.items()):
                start = start_once(checkout, Path(folder) / str(index), options)
                print(f"{checkout}, start {turn + 1}: answered after {start.answered:.1f} s", flush=True)
                if turn:
                    own_starts.append(start)

    for checkout, own_starts in starts.items():
        print(f"\nThe last start of {checkout}")
        processes = sorted(own_starts[-1].processes, key=lambda process: process[1])
        rows = [[name, f"{began:.1f}", f"{cpu:.1f}"] for name, began, cpu in processes]
        print_table(["Process", "Began at, s", "CPU, s"], rows)
    print("\nMedians")
    figures = ("ready", "answered", "cpu")
    rows = [
        [str(checkout), *(f"{statistics.median(getattr(start, name) for start in own):.1f}" for name in figures)]
        for checkout, own in starts.items()
    ]
    print_table(["Checkout", "Ready, s", "First reply, s", "CPU, s"], rows)


if __name__ == "__main__":
    main()
