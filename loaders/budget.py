"""How much memory and how many cores this process may use, as of now."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_LIBRARY_PAGES = 96 << 20  # code that must stay mapped, and slack for what we do not count


@dataclass(frozen=True)
class Budget:
    total: int  # bytes for everything of ours, mapped weights included
    private: int  # bytes that we hold now and the system cannot reclaim
    source: str

    @property
    def usable(self) -> int:
        """The total less a margin; page tables grow with what is mapped."""
        return self.total - _LIBRARY_PAGES - self.total // 64


class Limits:
    """Reads the limits afresh at each call. `root` is where /proc and /sys are found."""

    def __init__(self, memory: int | None = None, root: Path = Path("/")) -> None:
        self._memory, self._root = memory, root
        self._groups = {controller: self._cgroups(controller) for controller in ("memory", "cpu")}

    def budget(self) -> Budget:
        """The tightest limit. Page cache counts as free, so mapped weights must come out of the total."""
        own = _fields(self._root / "proc/self/status")
        private = (own.get("RssAnon", 0) + own.get("RssShmem", 0)) << 10
        totals = [(private + (_fields(self._root / "proc/meminfo")["MemAvailable"] << 10), "available memory")]
        for group in self._groups["memory"]:
            if (free := _free_in(group)) is not None:
                totals.append((private + free, "cgroup limit"))
        if self._memory is not None:
            totals.append((int(self._memory), "--memory"))
        total, source = min(totals)
        return Budget(total, private, source)

    def threads(self) -> int:
        """One for each physical core that affinity and quota allow."""
        allowed = len(os.sched_getaffinity(0))
        quota = min(map(_cpu_quota, self._groups["cpu"]), default=math.inf)
        return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, quota)))

    def _cgroups(self, controller: str) -> list[Path]:
        """Our group and its ancestors, v1 and v2. In a container only the top of that path may be visible."""
        folders = []
        with suppress(FileNotFoundError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if not controllers or controller in controllers.split(","):
                    mount = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                    group = PurePosixPath(path.lstrip("/"))
                    folders += [mount / part for part in (group, *group.parents)]
        return [folder for folder in folders if folder.is_dir()]


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _free_in(group: Path) -> int | None:
    for limit_files, usage_file, prefix in (
        (("memory.max", "memory.high"), "memory.current", ""),
        (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    ):
        texts = [(group / name).read_text().strip() for name in limit_files if (group / name).exists()]
        if limits := [int(text) for text in texts if text != "max" and int(text) < 1 << 60]:
            stat = _fields(group / "memory.stat") if (group / "memory.stat").exists() else {}
            cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            return min(limits) - int((group / usage_file).read_text()) + cache
    return None


def _cpu_quota(group: Path) -> float:
    """In cores."""
    for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if (group / names[0]).exists():
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf
