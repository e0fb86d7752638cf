"""The interpreter's limit in seconds, beside the one in steps."""

import pytest

from tritonize.compat.triton_schedule import OverBudget, scheduled, spend


def test_a_step_after_the_deadline_is_over_budget():
    with scheduled("ends", 4000, seconds=60):
        spend()
    with scheduled("ends", 4000, seconds=-1), pytest.raises(OverBudget):
        spend()
