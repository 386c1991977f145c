import pytest

from support.kubernetes import control_plane


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane
