"""Data and tensor parallelism around a pipeline's stages."""
