import pytest
import torch

from headway import EngineConfig, StartupError
from headway.engine.core.startup import devices
from headway_kernels.gpu import CudaGpu


@pytest.fixture
def machine(monkeypatch):
    def pretend(*, build="13.0", present=True, capability=(9, 0)):
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
        monkeypatch.setattr(CudaGpu, "__init__", lambda self: setattr(self, "name", "a GPU"))

    return pretend


def test_cuda_is_picked_unless_a_flag_says_otherwise(gpu, machine):
    machine()
    assert isinstance(devices.find_gpu(EngineConfig(), []), CudaGpu)
    assert devices.find_gpu(EngineConfig(device="cpu"), []) is None
    assert devices.find_gpu(EngineConfig(kernels="portable"), []) is None


@pytest.mark.parametrize(
    ("state", "reason", "warnings"),
    [
        ({"build": None, "present": False}, "torch has no CUDA", 0),
        ({"present": False}, "no NVIDIA GPU", 0),
        ({"capability": (7, 5)}, "Tesla T4 lacks", 1),
    ],
)
def test_without_usable_cuda_auto_takes_the_cpu_and_cuda_says_why_not(machine, state, reason, warnings):
    machine(**state)
    log = []
    assert devices.find_gpu(EngineConfig(), log) is None
    assert len(log) == warnings
    with pytest.raises(StartupError, match=reason):
        devices.find_gpu(EngineConfig(device="cuda"), [])


def test_gpu_takes_16_bit_weights_only(machine):
    machine()
    chosen = [devices.choose_dtype(EngineConfig(), stored, CudaGpu()) for stored in (torch.float32, torch.float16)]
    assert chosen == [torch.bfloat16, torch.float16]
    with pytest.raises(StartupError, match="must be bfloat16 or float16"):
        devices.choose_dtype(EngineConfig(dtype="float32"), torch.float32, CudaGpu())
