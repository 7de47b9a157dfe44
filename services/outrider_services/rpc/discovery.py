"""Service discovery: how replicas find and query each other, whatever runs them."""

from typing import Any, Literal, Protocol

Role = Literal["gateway", "target", "draft", "trainer"]
Question = Literal["address", "consent", "error", "facts", "status", "metrics", "replies"]


class Discovery(Protocol):
    async def ask(self, role: Role, question: Question, timeout: float, *arguments: object) -> list[Any]:
        """Returns the answers of the role's running replicas, without any that fail or are late. It never raises."""
