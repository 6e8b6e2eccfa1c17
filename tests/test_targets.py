import os
import subprocess
import sys

import pytest

from compute.target import FEATURES

TARGETS = {
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "portable": {"NUMBA_CPU_NAME": "generic"},
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernels_pass_on_narrower_processors(name):
    if name == "avx2" and "avx2" not in FEATURES:
        pytest.skip("this processor cannot run AVX2")
    environment = os.environ | TARGETS[name]
    check = f"from compute.target import TARGET; assert TARGET.name == {name!r}"
    subprocess.run([sys.executable, "-c", check], env=environment, check=True)
    tests = ["tests/kernels", "tests/test_architectures.py::test_gated_delta_layers_are_compiled"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]
