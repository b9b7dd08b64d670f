import pytest

from tests.equivalence.ranks import close_ranks


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "equivalence":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks():
    """The tests of one file share their processes."""
    yield
    close_ranks()
