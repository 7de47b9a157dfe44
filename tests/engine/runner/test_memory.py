from unittest import mock

import pytest
import torch

from outrider import Engine, StartupError
from outrider.config import EngineConfig
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.checkpoint import Checkpoint
from outrider.models.weight_format import MatrixHeader, WeightFormat
from outrider.resources import available_cores, available_memory, processor_name
from outrider.runner.loader import TARGET, Reservation, load_models
from outrider.runner.memory import GIB, size_cache


def size(free_gib=22, **options):
    model = {"weight_bytes": 4 * GIB, "bytes_per_token": 2**18, "max_positions": 8192, "on_gpu": False}
    return size_cache(free_bytes=free_gib * GIB, **{"kv_cache_gb": None, "max_model_len": None} | model | options)


def test_default_is_modest():
    assert (size(500).num_blocks, size(500).max_model_len) == (1024, 8192)


def test_default_shrinks_the_context_to_leave_memory_free():
    assert size(8.5).max_model_len == 4096


def test_default_grows_for_a_context_that_was_asked_for():
    assert size(8.5, max_model_len=8000).num_blocks == 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free_gib": 4}, "too little memory: 4.0 GiB is free, but the weights take 4.0"),
        ({"kv_cache_gb": 30}, "too little memory.*KV cache 30.0"),
        ({"kv_cache_gb": 1, "max_model_len": 8192}, "holds 4096 tokens, too few for one request of 8192"),
        ({"max_model_len": 9000}, "the model's 8192"),
        ({"kv_cache_gb": float("nan")}, "positive"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(StartupError, match=message):
        size(**options)


def test_a_gpus_cache_leaves_room_for_the_graphs_of_drafters(target):
    cpu = TorchBackend(torch.device("cpu"), torch.float32, 1)
    figures = {"free_memory": lambda: 4 * GIB, "measure_memory": lambda work: GIB, "capture": lambda forward: GIB}
    gpu = mock.Mock(wraps=cpu, device=torch.device("cuda"), dtype=cpu.dtype, **figures)
    arguments = {TARGET: Checkpoint(target)}, gpu, EngineConfig(kv_cache_gb=0.01)
    load_models(*arguments, Reservation(num_graphed=2))
    with pytest.raises(StartupError, match=r"working space 4\.0"):
        load_models(*arguments, Reservation(num_graphed=3))


@pytest.mark.parametrize("learns", [True, False])
def test_a_gpus_cache_leaves_room_for_a_quantized_drafts_learned_versions(target, learns):
    cpu, draft = TorchBackend(torch.device("cpu"), torch.float32, 1), Checkpoint(target)
    figures = {"free_memory": lambda: 4 * GIB, "measure_memory": lambda work: 0, "supports": lambda *_: True}
    gpu = mock.Mock(wraps=cpu, device=torch.device("cuda"), dtype=cpu.dtype, **figures)
    gpu.bytes_per_weight = lambda weight_format, group_size: 2 if weight_format is WeightFormat.DENSE else 1
    matrices = {"lm_head": MatrixHeader(1000, 64, WeightFormat.INT8, 64, "int8")}
    with (
        mock.patch.object(Checkpoint, "matrices", matrices),
        mock.patch("outrider.runner.loader.size_cache", side_effect=size_cache) as fit,
    ):
        load_models({"draft": draft}, gpu, EngineConfig(kv_cache_gb=0.01, learn=learns), Reservation())
    # Two versions of 2 bytes a weight serve and load beside the base, which has 1 byte a weight.
    assert fit.call_args.kwargs["working_bytes"] == 64_000 * (4 if learns else 2)


@pytest.mark.parametrize("option", ["device", "dtype", "draft_precision"])
def test_unknown_setting_is_named(target, option):
    with pytest.raises(StartupError, match=f"{option} must be"):
        Engine(target, **{option: "best"})


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/memory.max": str(6 * GIB),
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nfile {4 * GIB}",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(6 * GIB),
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(("files", "gib", "cores"), [({}, 64, 8), (CGROUP_V2, 5, 1), (CGROUP_V1, 5, 1)])
def test_container_limits_bind(tmp_path, monkeypatch, files, gib, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, content in (files | {"proc/meminfo": f"MemTotal: 99 kB\nMemAvailable: {64 << 20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (available_memory(tmp_path), available_cores(tmp_path)) == (gib * GIB, cores)


def test_an_arm_cpu_is_named_by_its_part_number(tmp_path):
    (tmp_path / "proc").mkdir()
    core = "BogoMIPS\t: 50.00\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c\nCPU revision\t: 1\n"
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\n{core}\nprocessor\t: 1\n{core}")
    assert "0x41 CPU part : 0xd0c" in processor_name(tmp_path)
    assert "50.00" not in processor_name(tmp_path)


@pytest.mark.parametrize(("free", "utilization", "cache"), [(64, 0.5, 27), (40, 0.5, 27), (25, 0.9, 19.5)])
def test_a_gpu_is_filled_up_to_the_share_that_was_asked_for(target, free, utilization, cache):
    """Of its 64 GiB, a neighbour has what is not free. The weights take 4, and the largest pass 1."""
    cpu = TorchBackend(torch.device("cpu"), torch.float32, 1)
    readings = iter([free * GIB, (free - 4) * GIB])
    figures = {"free_memory": lambda: next(readings), "measure_memory": lambda work: GIB}
    gpu = mock.Mock(
        wraps=cpu, device=torch.device("cuda"), dtype=cpu.dtype, cache_bytes_per_token=lambda specs: 1 << 20, **figures
    )
    with (
        mock.patch("torch.cuda.mem_get_info", return_value=(free * GIB, 64 * GIB)),
        mock.patch("outrider.runner.loader.LocalModelRunner.resize_cache"),
    ):
        config = EngineConfig(gpu_memory_utilization=utilization)
        models = load_models({TARGET: Checkpoint(target)}, gpu, config, Reservation())
    assert models.size.num_blocks * 16 << 20 == models.size.num_bytes == cache * GIB


def test_an_error_names_the_share_that_was_asked_for():
    with pytest.raises(StartupError, match=r"2\.0 GiB is free within gpu_memory_utilization"):
        size(on_gpu=True, withheld_bytes=20 * GIB)
