"""The unsupported parts of a model, collected so that one error can name them all."""

from __future__ import annotations

from collections import defaultdict

from ..errors import Error, UnsupportedError


class UnsupportedFeatures(dict[str, str]):
    """Maps the name of each function or layer to the reason, which may be empty."""

    def note(self, name: str, error: Error) -> None:
        """Record a failed translation.

        A reader goes on with placeholder tensors after the first failure. Those can cause shape
        errors that the model does not have, so from then on only an `UnsupportedError` counts.
        """
        if isinstance(error, UnsupportedError) or not self:
            self.setdefault(name, str(error))

    def report(self, subject: str) -> str:
        """The error message, with one line for each reason."""
        names = defaultdict(list)
        for name, why in self.items():
            names[why].append(name)
        lines = (f"  {', '.join(some)}{': ' * bool(why)}{why}" for why, some in names.items())
        return "\n".join((f"{subject} uses what cellgate does not have:", *lines))
