"""The limit on BLAS's threads, which belongs to the whole process."""

from threadpoolctl import threadpool_info, threadpool_limits

from mixedstate import threads


def blas_threads():
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    return max(pool["num_threads"] for pool in pools)


def test_a_stream_is_computed_on_one_thread_and_used_on_all():
    with threadpool_limits(2, "blas"):
        inside = threads.with_one_blas_thread(blas_threads() for _ in range(3))
        counts = [(count, blas_threads()) for count in inside]
    assert counts == [(1, 2)] * 3


def test_holders_may_leave_in_any_order():
    first = threads.one_blas_thread()
    second = threads.one_blas_thread()
    with threadpool_limits(2, "blas"):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == 1
        second.__exit__(None, None, None)
        assert blas_threads() == 2
