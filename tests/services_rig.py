"""A real Kafka and a real Redis of the tests' own, started by the script that people use."""

import os
import signal
import subprocess
from pathlib import Path

from tests.ports import reserve_port

SCRIPT = Path(__file__).parents[1] / "scripts" / "services.sh"
USERNAME, PASSWORD = "outrider", "kafka-secret-1234"


class Services:
    """Kafka has a second listener, which asks for TLS with a client certificate and for a password."""

    def __init__(self, folder):
        self.folder = folder
        kafka, secure, controller, redis = (reserve_port() for _ in range(4))
        self.kafka, self.secure_kafka = f"127.0.0.1:{kafka}", f"127.0.0.1:{secure}"
        self.redis = f"redis://127.0.0.1:{redis}"
        self.ca_file, self.cert_file = self._make_certificate()
        settings = {
            "listeners": f"PLAINTEXT://{self.kafka},SASL_SSL://{self.secure_kafka},CONTROLLER://127.0.0.1:{controller}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.cert_file,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "listener.name.sasl_ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";'
            ),
        }
        (folder / "extra.properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self._variables = {
            "SERVICES_DIR": str(folder),
            "KAFKA_PORT": str(kafka),
            "KAFKA_CONTROLLER_PORT": str(controller),
            "REDIS_PORT": str(redis),
            "KAFKA_SETTINGS": str(folder / "extra.properties"),
        }

    def run(self, *arguments):
        subprocess.run([SCRIPT, *arguments], env=os.environ | self._variables, check=True)

    def kill(self, name):
        os.kill(int((self.folder / f"{name}.pid").read_text()), signal.SIGKILL)
        self.run("stop", name)

    def _make_certificate(self):
        key, certificate, both = (self.folder / name for name in ("key.pem", "ca.pem", "client.pem"))
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
        subprocess.run([*command, *subject], check=True, capture_output=True)
        both.write_text(key.read_text() + certificate.read_text())
        return certificate, both
