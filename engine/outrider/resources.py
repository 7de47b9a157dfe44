"""How much memory and how many cores this process may use, container limits included."""

import math
import os
import platform
from collections.abc import Iterator
from itertools import pairwise, takewhile
from pathlib import Path


def available_memory(root: Path = Path("/")) -> int:
    meminfo = _read_table(root / "proc/meminfo")
    limits = [meminfo.get("MemAvailable:", 0) * 1024 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read_words(folder / "memory.max") or _read_words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The group's usage counts cached files too, which give way when memory is needed.
            stat = _read_table(folder / "memory.stat")
            limits.append(int(limit[0]) - stat.get("anon", stat.get("total_rss", 0)) - stat.get("shmem", 0))
    return max(0, min(limits))


def available_cores(root: Path = Path("/")) -> int:
    limits = [_count_physical_cores(root)]
    for folder in _cgroup_folders(root, "cpu"):
        quota = _read_words(folder / "cpu.max") or [
            *_read_words(folder / "cpu.cfs_quota_us"),
            *_read_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def core_names() -> frozenset[str]:
    machine = "".join(_read_words(Path("/proc/sys/kernel/random/boot_id"))) or platform.node()
    return frozenset(f"{machine}:{cpu}" for cpu in _usable_cpus())


def processor_name(root: Path = Path("/")) -> str:
    """Cloud machines often share one name across generations, so the family and model numbers go with it."""
    words = _read_words(root / "proc/cpuinfo")
    if "implementer" in words:  # on Arm, which has numbers and no name
        words = words[words.index("implementer") :]
    return " ".join(takewhile(lambda word: word not in ("stepping", "revision"), words)) or platform.processor()


def _usable_cpus() -> list[int]:
    return list(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _count_physical_cores(root: Path) -> int:
    """Two hardware threads of one core share its arithmetic units, so they count once."""
    cpus = _usable_cpus()
    siblings = (_read_words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus)
    return len({words[0] if words else cpu for cpu, words in zip(cpus, siblings, strict=True)})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, whose limits bind too, in either version of cgroups."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _read_table(path: Path) -> dict[str, int]:
    words = _read_words(path)
    return {name: int(value) for name, value in pairwise(words) if value.isdigit()}
