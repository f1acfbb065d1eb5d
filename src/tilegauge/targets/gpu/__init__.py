"""Vulkan, CUDA and ROCm, which share one space of tiles."""
