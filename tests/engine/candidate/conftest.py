import pytest


@pytest.fixture(autouse=True)
def builds_leave_no_trace(as_in_a_fresh_process):
    """These tests build solutions in their own process."""
