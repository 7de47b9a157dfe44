"""The names of drafters, domains and lineages.

A lineage is one drafter's weights over time: `eagle` for those that all traffic shares, `eagle/sql` for a domain's.
"""

import re

MODEL = "model"  # the drafter that runs a whole draft model, and the only one that can run in a replica of its own
MTP = "mtp"  # the target's own MTP layer, or else a head that is grown on its last hidden state
SHARED = ""  # the domain of requests that have none
DOMAIN_RULE = "must be 1 to 40 letters, digits, hyphens or underscores"


def is_domain(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,40}", name) is not None


def join_lineage(drafter: str, domain: str | None) -> str:
    return f"{drafter}/{domain}" if domain else drafter


def split_lineage(lineage: str) -> tuple[str, str]:
    drafter, _, domain = lineage.partition("/")
    return drafter, domain
