import pytest

from tritonize.launches import interpreter


@pytest.fixture(autouse=True, scope="package")
def mended_interpreter():
    if interpreter.interpreting():
        interpreter.mend()
