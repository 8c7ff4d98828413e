"""What a model uses that cannot be translated, gathered so that one message names it all."""

from __future__ import annotations

from ...errors import Error, UnsupportedError


class Problems(dict[str, str]):
    """The reason, which may be empty, by the name of the function or layer."""

    def note(self, name: str, error: Error) -> None:
        """After the first problem, stand-ins may cause errors that are not real."""
        if isinstance(error, UnsupportedError) or not self:
            self.setdefault(name, str(error))

    def report(self, subject: str) -> str:
        lines = (f"  {name}: {why}" if why else f"  {name}" for name, why in self.items())
        return "\n".join((f"{subject} uses what cellgate does not have:", *lines))
