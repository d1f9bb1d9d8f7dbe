import sys

import pytest


@pytest.fixture
def start():
    """Starts samplers."""
    from blocks.inference.sampler.engine import Sampler

    started = []

    def start_one(model):
        started.append(Sampler(model))
        return started[-1]

    yield start_one
    for sampler in started:
        sampler.close()


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each step of the fast path has computed."""
    from blocks.inference.sampler.network import Network

    counts, logits = [], Network.logits

    def counting(network, step, memory, *others):
        if memory.shape[3] > 64:  # The self-check's is no larger.
            counts.append(len(step.index_of))
        return logits(network, step, memory, *others)

    monkeypatch.setattr(Network, "logits", counting)
    return counts


@pytest.fixture
def fast_paths(monkeypatch):
    """Of the samplers whose model passed the fast path's self-check."""
    from blocks.inference.sampler import engine

    made, make = [], engine.ContinuousBatch
    monkeypatch.setattr(engine, "ContinuousBatch", lambda *given: made.append(make(*given)) or made[-1])
    return made


@pytest.fixture(params=[8, 16], ids=["8 floats wide", "16 floats wide"])
def compiled(request, monkeypatch):
    """Both builds of the kernels. With AVX2's flags the wider one runs on pairs of registers."""
    return _use_kernels(request.param, monkeypatch)


@pytest.fixture(params=[None, 8, 16], ids=["torch", "8 floats wide", "16 floats wide"])
def arithmetic(request, monkeypatch):
    _use_kernels(request.param, monkeypatch)


def _use_kernels(width, monkeypatch):
    import torch

    from blocks.inference.sampler import kernels

    if width and (sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")):
        pytest.skip("the kernels are for Linux with AVX2")
    built = kernels.compile_kernels(width, ["-mavx2", "-mfma"]) if width else None
    monkeypatch.setattr(kernels, "_for_this_machine", lambda: built)
    return built
