"""Rewrites for CUDA, whose dispatches are Triton kernels."""
