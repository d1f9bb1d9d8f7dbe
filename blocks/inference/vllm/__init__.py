"""vLLM as the sampler. It runs in an environment of its own, and is reached over HTTP."""
