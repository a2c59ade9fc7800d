import pytest


@pytest.fixture(autouse=True, scope="module")
def _many_cpus():
    """Let tests divide work between more threads than this machine has cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("slm_cli.decode.cpu.backend.usable_cpus", lambda: 9)
        yield
