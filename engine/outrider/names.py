"""The names of drafters, domains and lineages.

A lineage is one drafter's weights over time: `eagle` for those that all traffic shares, `eagle/sql` for a domain's.
A LoRA adapter is a domain too, such as `sql@0123456789ab`. No request can name one of those.
"""

import re
from collections.abc import Container

MODEL = "model"  # the drafter that runs a whole draft model, and the only one that can run in a replica of its own
MTP = "mtp"  # the target's own MTP layer, or else a head that is grown on its last hidden state
SHARED = ""  # the domain of requests that have none
DOMAIN_PATTERN = r"[A-Za-z0-9_-]{1,40}"
DOMAIN_RULE = "must be 1 to 40 letters, digits, hyphens or underscores"
ADAPTER_MARK = "@"  # only in the domains of adapters
ADAPTER_RULE = "must be 1 to 200 printable characters, with no space at either end"


def is_domain(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(DOMAIN_PATTERN, name) is not None


def is_adapter_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable() and name == name.strip()


def name_adapter_domain(name: str, digest: bytes) -> str:
    """Other weights under the same name are another domain."""
    return re.sub(r"[^A-Za-z0-9_-]", "-", name)[-40:] + ADAPTER_MARK + digest.hex()[:12]


def is_adapter_domain(name: object) -> bool:
    return (
        isinstance(name, str) and re.fullmatch(rf"[A-Za-z0-9_-]{{1,40}}{ADAPTER_MARK}[0-9a-f]{{12}}", name) is not None
    )


def is_retired(domain: str, served: Container[str]) -> bool:
    """Whether it is the domain of an adapter that has been removed or replaced. `served` has the others' domains."""
    return is_adapter_domain(domain) and domain not in served


def join_lineage(drafter: str, domain: str | None) -> str:
    return f"{drafter}/{domain}" if domain else drafter


def split_lineage(lineage: str) -> tuple[str, str]:
    drafter, _, domain = lineage.partition("/")
    return drafter, domain
