"""Writing a model for other programs: transformers, llama.cpp and the original scripts."""
