"""A real Kafka (one node, KRaft) and a real Redis on loopback, for the tests and for trying --kafka and --redis.

  scripts/services.sh install [kafka|redis]  into .services, with Java for Kafka
  scripts/services.sh start [kafka|redis]    installs, starts in the background, and waits until they answer
  scripts/services.sh stop [kafka|redis]     their data stays in SERVICES_DIR

SERVICES_DIR (.services/run), KAFKA_PORT (9092), KAFKA_CONTROLLER_PORT (9093) and REDIS_PORT (6379) say where.
KAFKA_SETTINGS names a properties file that overrides the broker's.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.programs import FOLDER, JAVA, InstallError, install

_START_SECONDS = 300
_NEEDS = {"redis": ["redis"], "kafka": ["java", "kafka"]}
_KAFKA_PROPERTIES = """\
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
controller.quorum.bootstrap.servers=127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
inter.broker.listener.name=PLAINTEXT
log.dirs={data}
auto.create.topics.enable=false
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
log.cleaner.dedupe.buffer.size=8388608
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=3000
"""


def _free_port(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or not 0 < int(text) < 65536:
        sys.exit(f"error: {variable} must be a port number, not {text!r}")
    try:
        socket.create_server(("127.0.0.1", int(text))).close()
    except OSError:
        sys.exit(f"error: port {text} is in use; set {variable}")
    return int(text)


def _running(folder: Path, name: str) -> psutil.Process | None:
    """After a reboot another process may have the recorded id, so its command is checked."""
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((folder / f"{name}.pid").read_text()))
        if name == "kafka" and str(folder / "kafka.properties") in process.cmdline():
            return process
        if name == "redis" and process.name() == "redis-server" and Path(process.cwd()) == folder:
            return process
    return None


def _launch(folder: Path, name: str, ready_line: bytes, command: list[str | Path]) -> None:
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=folder, start_new_session=True
        )
    (folder / f"{name}.pid").write_text(f"{process.pid}\n")
    deadline = time.monotonic() + _START_SECONDS
    while ready_line not in log.read_bytes():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
            sys.exit(f"error: {name} did not start; see {log}")
        time.sleep(0.05)


def _start_redis(folder: Path) -> None:
    port = _free_port("REDIS_PORT", 6379)
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--appendonly", "yes"]
    _launch(folder, "redis", b"Ready to accept", [FOLDER / "redis" / "bin" / "redis-server", *flags])
    print(f"Redis: --redis redis://127.0.0.1:{port}")


def _start_kafka(folder: Path) -> None:
    port, controller_port = _free_port("KAFKA_PORT", 9092), _free_port("KAFKA_CONTROLLER_PORT", 9093)
    # Java reads a properties file as Latin-1, with escapes for the rest.
    data = "".join(c if c.isascii() else f"\\u{ord(c):04x}" for c in str(folder / "kafka"))
    properties = _KAFKA_PROPERTIES.format(port=port, controller_port=controller_port, data=data).encode()
    if overrides := os.environ.get("KAFKA_SETTINGS"):
        properties += Path(overrides).read_bytes()
    (config := folder / "kafka.properties").write_bytes(properties)
    java: list[str | Path] = [JAVA, "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    java += ["-cp", FOLDER / "kafka" / "*"]
    if not (folder / "kafka" / "meta.properties").exists():
        tool = ["kafka.tools.StorageTool", "format", "--standalone", "--cluster-id", "outrider-local-kafka-A"]
        with (folder / "kafka.log").open("wb") as log:
            if subprocess.run([*java, *tool, "--config", config], stdout=log, stderr=log, check=False).returncode:
                sys.exit(f"error: cannot format Kafka's folder; see {log.name}")
    _launch(folder, "kafka", b"Kafka Server started", [*java, "kafka.Kafka", config])
    print(f"Kafka: --kafka 127.0.0.1:{port}")


def _stop(folder: Path, name: str) -> None:
    if process := _running(folder, name):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
            # A zombie whose other threads are still exiting holds on to its ports.
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.05)
    (folder / f"{name}.pid").unlink(missing_ok=True)


def main(arguments: list[str]) -> None:
    action, *names = arguments or [""]
    if action not in ("install", "start", "stop") or not set(names) <= set(_NEEDS):
        sys.exit(__doc__)
    folder = Path(os.environ.get("SERVICES_DIR") or FOLDER / "run").resolve()
    for name in names or _NEEDS:
        if action == "stop":
            _stop(folder, name)
            continue
        for part in _NEEDS[name]:
            install(part)
        if action == "start" and _running(folder, name):
            print(f"{name} is already running")
        elif action == "start":
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            (_start_kafka if name == "kafka" else _start_redis)(folder)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (InstallError, OSError) as error:
        sys.exit(f"error: {error}")
