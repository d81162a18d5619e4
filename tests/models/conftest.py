import pytest

from tests.models.helpers import unsplit_compiles


@pytest.fixture(scope="package", autouse=True)
def unsplit():
    with unsplit_compiles():
        yield
