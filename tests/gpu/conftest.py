import pytest

from support.emulator import EmulatedGpu, Toolchain


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory) -> Toolchain:
    return Toolchain(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def verdicts(tmp_path_factory):
    """Shared, so that each shape of model pays for one self-check."""
    return tmp_path_factory.mktemp("verdicts")


@pytest.fixture
def gpu(toolchain, verdicts, device):
    """While `gpu.is_used`, a worker on the CPU takes the GPU's path."""
    if device != "cpu":
        pytest.skip("the emulator works on the host's memory")
    with EmulatedGpu(toolchain, verdicts).installed() as gpu:
        yield gpu
