"""The checker, as an assertion for a test suite."""

from collections.abc import Callable
from typing import Any

from tritonize.api import CHECK_KEYWORDS, check
from tritonize.records.verdict import Verdict
from tritonize.verify.keywords import require_known

__all__ = ["assert_correct"]


def assert_correct(
    reference: Callable[..., Any], candidate: Any, example_inputs: Any, **options: Any
) -> Verdict:
    """Raise AssertionError unless `tritonize.check`, with the same arguments, says `correct`."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    require_known("tritonize.testing.assert_correct", options, CHECK_KEYWORDS)
    verdict = check(reference, candidate, example_inputs, **options)
    if not verdict.correct:
        raise AssertionError(str(verdict))
    return verdict
