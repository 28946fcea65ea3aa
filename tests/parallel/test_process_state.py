"""The process-wide limit on BLAS threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController

from milmd_dask.parallel.process_state import limit_blas_threads


def test_blas_limit_is_lifted_by_another_thread_than_the_one_that_set_it():
    with limit_blas_threads():  # loads SciPy's BLAS
        libraries = ThreadpoolController().select(user_api="blas")
    if {library.threading_layer for library in libraries.lib_controllers} != {"pthreads"}:
        pytest.skip("the limit of this BLAS is not process-wide")

    def get_thread_counts():
        return {library.num_threads for library in libraries.lib_controllers}

    with libraries.limit(limits=2), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        OpenBLASController.clear_controlling_thread()
        limit = limit_blas_threads()
        first.submit(limit.__enter__).result()
        assert get_thread_counts() == {1}
        second.submit(limit.__exit__, None, None, None).result()
        assert get_thread_counts() == {2}
