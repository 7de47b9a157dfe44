"""A real Kafka and a real Redis of the tests' own, started by the script that people use."""

import os
import subprocess

import trustme
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from outrider_cluster.launch.local.processes import kill_session
from tests.ports import reserve_port
from tests.tools import ROOT, installed
from tests.watchdog import watch

SCRIPT = ROOT / "scripts" / "services.sh"
USERNAME, PASSWORD = "outrider", "kafka-secret-1234"


class Services:
    """Kafka has a second listener, which asks for TLS with a client certificate and for a password.

    That listener's user may do anything with a topic until it has ACLs. The plain listener's always may.
    """

    def __init__(self, folder):
        for part in ("java", "kafka", "redis"):
            installed(part)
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
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "super.users": "User:ANONYMOUS",
            "log.initial.task.delay.ms": 0,
            "log.retention.check.interval.ms": 500,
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
        for file in self.folder.glob("*.pid"):
            watch(int(file.read_text()))

    def kill(self, name):
        """Returns when its ports are free."""
        file = self.folder / f"{name}.pid"
        kill_session(int(file.read_text()))
        file.unlink()

    def _make_certificate(self):
        authority, files = trustme.CA(), (self.folder / "ca.pem", self.folder / "client.pem")
        certificate = authority.issue_cert("127.0.0.1")
        # Kafka reads only keys in PKCS #8.
        key = load_pem_private_key(certificate.private_key_pem.bytes(), None)
        key_text = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        authority.cert_pem.write_to_path(files[0])
        files[1].write_bytes(key_text + certificate.cert_chain_pems[0].bytes())
        return files
