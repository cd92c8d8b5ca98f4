"""What the families share: argument checks, indexing, NVRTC and operator registration."""
