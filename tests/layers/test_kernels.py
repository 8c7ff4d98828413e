"""Every compiled backend against the reference."""

import pytest

from .cases import FAMILIES, cases
from .models import assert_agree, by_reference, one_layer


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_reference(engine, family):
    for number, (layer, operands) in enumerate(cases(family)):
        session = engine(one_layer(layer, *operands), raw=True)
        results = session.run(tuple(x.array for x in operands))
        assert_agree(results, by_reference(layer, *operands), f"case {number}: {layer}")
