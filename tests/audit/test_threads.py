"""Attackers share the cores as whole tasks."""

import threading
import warnings

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from jaxpriv.audit._threads import in_parallel


def threads_of_libraries():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_tasks_get_one_thread_each_and_the_process_its_settings_back():
    with threadpool_limits(2, "blas"):
        filters = list(warnings.filters)
        nested = [threads_of_libraries, lambda: in_parallel([threads_of_libraries])[0]]
        assert in_parallel(3 * nested) == 6 * [{1}]
        assert threads_of_libraries() == {2}
        assert warnings.filters == filters


def test_tasks_on_large_features_run_in_turn_with_all_threads():
    with threadpool_limits(2, "blas"):
        found = in_parallel([threading.current_thread, threads_of_libraries], input_bytes=2**30)
    assert found == [threading.current_thread(), {2}]


def test_the_first_tasks_error_is_the_one_raised():
    with pytest.raises(ZeroDivisionError):
        in_parallel([lambda: 1 / 0, lambda: [][0]])
