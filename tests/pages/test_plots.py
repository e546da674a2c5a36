from hypothesis import example, given
from hypothesis import strategies as st

from kbench.pages.plots import axis_of


@given(st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=4), st.booleans())
@example([0.008912], False)
def test_every_axis_holds_its_values_and_has_a_tick(values, log):
    axis = axis_of(values, log)
    assert axis.ticks and axis.low <= min(values) <= max(values) <= axis.high
