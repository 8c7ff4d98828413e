"""What the recipes of the fused and the decomposed LSTM share."""

from __future__ import annotations

import numpy as np

from ...graph.layers import Lstm
from ..statistics import CellStatistics
from ..storage import HEADROOM, Content
from .recipe import Recipe, with_gates, within_one

DEFAULT_CELL_PEAK = 8.0  # the range of a cell about which the samples say nothing


class LstmRecipe(Recipe):
    layer: Lstm
    has_cell = True

    def state_contents(self, output: Content) -> tuple[Content, ...]:
        return output, Content.CELLS

    @property
    def has_bounded_output(self) -> bool:
        return self.has_squashed_cell and not self.layer.projection

    @property
    def absorbs_offsets(self) -> bool:
        """Layer norm comes before the bias, which then cannot undo an offset."""
        return self.layer.forget_gate.norm is None

    @property
    def has_squashed_cell(self) -> bool:
        return within_one(self.layer.output_activation or self.layer.activation)

    def before_projection(self) -> Lstm | None:
        layer = self.layer
        if not layer.projection:
            return None
        unused = np.zeros((layer.cells, layer.cells), np.float32)
        gates = {
            name: gate.replace(
                input=np.hstack([gate.input.real(), gate.recurrent.real()]), recurrent=unused
            )
            for name, gate in layer.gates.items()
        }
        return with_gates(layer, gates).replace(projection=None, projection_clip=0.0)

    def cell_peak(self, seen: CellStatistics, limit: float) -> float:
        peak = max(seen.cell_peak * HEADROOM, DEFAULT_CELL_PEAK if seen.resting else 0.0)
        return min(peak, self.layer.cell_clip or peak, limit if self.has_squashed_cell else peak)
