"""What a model uses that cannot be translated, gathered so that one message names it all."""

from __future__ import annotations

from collections import defaultdict

from ..errors import Error, UnsupportedError


class Problems(dict[str, str]):
    """The reason, which may be empty, by the name of the function or layer."""

    def note(self, name: str, error: Error) -> None:
        """After the first problem, stand-ins may cause errors that are not real."""
        if isinstance(error, UnsupportedError) or not self:
            self.setdefault(name, str(error))

    def report(self, subject: str) -> str:
        """One line for each reason."""
        names = defaultdict(list)
        for name, why in self.items():
            names[why].append(name)
        lines = (f"  {', '.join(some)}{': ' * bool(why)}{why}" for why, some in names.items())
        return "\n".join((f"{subject} uses what cellgate does not have:", *lines))
