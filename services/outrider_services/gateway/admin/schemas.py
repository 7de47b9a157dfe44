"""The bodies of the admin routes."""

from typing import Annotated

from pydantic import Field

from outrider_learning.config import Loss
from outrider_services.gateway.http.strict_body import StrictObject

_Name = Annotated[str, Field(min_length=1, max_length=100)]


class LineageBody(StrictObject):
    drafter: _Name | None = None  # by default, the main one
    domain: _Name | None = None


class JobBody(LineageBody):
    loss: Loss | None = None


class PinBody(LineageBody):
    version: _Name


class RollbackBody(LineageBody):
    version: _Name | None = None  # refuse unless this one is active, so that a retry cannot go back twice


class GainBody(StrictObject):
    pass


class PurgeBody(StrictObject):
    tenant: _Name


class ForgetBody(StrictObject):
    store: Annotated[str, Field(min_length=1, max_length=4096)]


class LearningBody(StrictObject):
    paused: bool


class SpeculationBody(StrictObject):
    enabled: bool
