import pytest
import torch


@pytest.fixture
def dtype(gpu_dtype):
    torch.manual_seed(0)
    return getattr(torch, gpu_dtype)


@pytest.fixture
def open_cuda(gpu, dtype):
    from headway_kernels.cuda.backend import CudaBackend

    return lambda **options: CudaBackend(gpu, dtype, **options)
