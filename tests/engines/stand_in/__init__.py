"""Inkling with a Llama in place of its text layers, which vLLM has for GPUs only."""
