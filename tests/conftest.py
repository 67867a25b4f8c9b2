from contextlib import ExitStack

import pytest

from pyromix.numerics.budget import override_budget


@pytest.fixture
def set_budget():
    """A function that overrides fields of the compute budget until the test ends."""
    with ExitStack() as stack:
        yield lambda **limits: stack.enter_context(override_budget(**limits))
