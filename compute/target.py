"""The vector unit that kernels are compiled for, as Numba sees it."""

from dataclasses import dataclass

from numba.core import codegen, config


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # floats in one vector register
    registers: int

    @property
    def accumulators(self) -> int:
        """Registers that a tile may fill with sums; the rest hold its operands."""
        return self.registers * 3 // 4


def _features() -> set[str]:
    # NUMBA_CPU_FEATURES, which is empty under NUMBA_CPU_NAME=generic, narrows the target.
    listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


def _choose(features: set[str]) -> Target:
    if {"avx512f", "avx512bw"} <= features:
        return Target("avx512", lanes=16, registers=32)
    if {"avx2", "fma"} <= features:
        return Target("avx2", lanes=8, registers=16)
    return Target("portable", lanes=4, registers=16)


FEATURES = _features()
TARGET = _choose(FEATURES)
LANES = TARGET.lanes
