"""Refuses an OUTRIDER_* variable that nothing reads: a misspelt key or opt-out must not start an open server."""

import difflib
import os
import re
from collections.abc import Collection

from outrider.errors import StartupError, shorten

PREFIX = "OUTRIDER_"
METRICS_PORT = "OUTRIDER_METRICS_PORT"
_READ_ELSEWHERE = ("OUTRIDER_KERNELS", METRICS_PORT, "OUTRIDER_URL")
# Kubernetes sets these in every pod, for each Service whose name starts with outrider.
_LINK_NAME = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_NEGATED = re.compile(r"(no|disable|without)_?(.+)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://.*")


def is_service_link(name: str, value: str) -> bool:
    return bool(_LINK_NAME.fullmatch(name) or (name.endswith("_PORT") and _LINK_VALUE.fullmatch(value)))


def refuse_unknown(options: Collection[str], switches: Collection[str]) -> None:
    """`switches` are the options that are true or false."""
    for given, value in sorted(os.environ.items()):
        name = given.upper()  # options are read in any case
        option = name.removeprefix(PREFIX).lower()
        if not name.startswith(PREFIX) or option in options or given in _READ_ELSEWHERE or is_service_link(name, value):
            continue
        others = (other.removeprefix(PREFIX).lower() for other in _READ_ELSEWHERE)
        meant, is_negated = suggest_option(option, [*options, *others], switches)
        hint = f"did you mean {PREFIX}{meant.upper()}{'=false' * is_negated}?" if meant else "unset it"
        raise StartupError(f"unknown variable {shorten(given)}; {hint}")


def suggest_option(name: str, options: Collection[str], switches: Collection[str]) -> tuple[str | None, bool]:
    """Returns the option that a wrong name probably means, and whether the name negates it.

    Following the suggestion must never open a server or turn logging on.
    """
    if (negated := _NEGATED.fullmatch(name)) and (found := [one for one in switches if negated[2].startswith(one)]):
        return found[0], True
    needs = {"keyless": "less", "metrics_port": "metr"}  # the second is close to any other NAME_PORT
    candidates = [option for option in options if needs.get(option, "") in name]
    return next(iter(difflib.get_close_matches(name, candidates, 1)), None), False
