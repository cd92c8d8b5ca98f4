"""Solutions in C++ and CUDA."""
