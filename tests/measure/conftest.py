import pytest


@pytest.fixture(scope="module")
def cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITONIZE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
