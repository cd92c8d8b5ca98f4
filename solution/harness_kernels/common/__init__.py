"""What the families share: the table of GPUs, the NVRTC launcher, argument checks and indexing."""
