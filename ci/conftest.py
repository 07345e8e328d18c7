import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def machine(request):
    with request.param.running():
        yield request.param
    torch.cuda.empty_cache()  # other workers share the GPU, and some tests take tens of GB
