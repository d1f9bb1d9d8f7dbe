import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from blocks.inference.sampler import network
from blocks.inference.sampler.openmp import dismiss_workers
from tests.support.sampling import logprob_error, model_of, request, sample, save_adapter, tokens

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="packing needs oneDNN")


def with_uneven_gains_and_biases(family):
    """A new model's are all 1 and 0, which would hide any mix-up of their order."""
    model = copy.deepcopy(model_of(family))
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("fused", [pytest.param(True, marks=needs_onednn), False], ids=["fused", "as on a GPU"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_layers_are_exact_under_a_lora_of_some_projections(
    start, arithmetic, fast_paths, tmp_path, monkeypatch, family, fused
):
    monkeypatch.setattr(network, "can_pack", lambda *_: fused)
    model = with_uneven_gains_and_biases(family)
    adapter, adapted = save_adapter(model, tmp_path, target_modules=["k_proj", "v_proj", "up_proj"])
    sampler, requests = start(model), [request(tokens(9)), request(tokens(9), adapter=adapter)]
    for one, asked, sampled in zip([model, adapted], requests, sample(sampler, *requests), strict=True):
        assert logprob_error(one, asked, sampled) < 1e-4
    layer = fast_paths[0]._network.model.model.layers[0]
    assert isinstance(layer, type(model.model.layers[0])) != fused


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dismissed_workers_end_and_the_thread_can_compute_again():
    def work():
        torch.ones(10**5).sum()
        before = set(Path("/proc/self/task").iterdir())
        dismiss_workers()
        torch.ones(10**5).sum()
        return set(Path("/proc/self/task").iterdir()) - before

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work).result(), "the second sum reused the first one's worker"
    finally:
        torch.set_num_threads(threads)
