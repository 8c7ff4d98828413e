"""Rewrites from graph to graph. `prepare` runs them in order on every model that is read."""

from .pipeline import prepare

__all__ = ["prepare"]
