"""A node's metrics port. It is a variable of each node, like Ray's own ports, and no option of the application."""

import os
import re

from outrider.errors import StartupError, shorten
from outrider_cluster.config.variables import METRICS_PORT, is_service_link


def read_metrics_port() -> int | None:
    value = os.environ.get(METRICS_PORT)
    if value is None or is_service_link(METRICS_PORT, value):
        return None
    if not re.fullmatch(r"[0-9]{1,5}", value) or not 0 < int(value) < 65536:
        raise StartupError(f"{METRICS_PORT} must be a port from 1 to 65535, not {shorten(value)!r}")
    return int(value)
