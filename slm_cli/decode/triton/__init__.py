"""The Triton back end: five kernels a layer and the sampler, replayed from one CUDA graph for each token."""
