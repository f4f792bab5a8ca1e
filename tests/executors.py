"""Executors for the tests of distributed work."""

import pytest
from distributed import Client, LocalCluster


class CountingExecutor:
    """Counts the shards, and calls a function after some of them."""

    def __init__(self, executor, after=0, call=None):
        self.executor, self.after, self.call, self.count = executor, after, call, 0

    def submit(self, *arguments):
        future = self.executor.submit(*arguments)
        self.count += 1
        if self.count == self.after:
            self.call()
        return future


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as connected:
        yield connected
