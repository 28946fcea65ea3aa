"""The compilation and caching of kernels."""

import os
import subprocess
import sys

SCRIPT = """
import sys
import numpy as np
from milmd_dask.numerics.rows import find_valid_rows

print(*find_valid_rows(np.array([[1.0], [np.nan]]), np.arange(1)), "numba.cpython.cmathimpl" in sys.modules)
"""


def test_cached_kernel_runs_without_importing_the_compiler_registries(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True) for _ in range(2)
    ]
    assert [output.split() for output in outputs] == [["True", "False", "True"], ["True", "False", "False"]]
