import pytest

from harness import vllm_engine


@pytest.fixture(scope="session", autouse=True)
def vllm_on_cpu(tmp_path_factory):
    vllm_engine.prepare(tmp_path_factory.mktemp("vllm"))
