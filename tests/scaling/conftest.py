import pytest

from benchmarks import hosts as network


@pytest.fixture(scope="module")
def hosts():
    if reason := network.obstacle():
        pytest.skip(reason)
    with network.two_hosts() as both:
        yield both


@pytest.fixture
def isolated(hosts):
    """The test runs on a host that has no route out."""
    with hosts[0].inside():
        yield
