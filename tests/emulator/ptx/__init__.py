"""Translates the PTX of one kernel to C, which `native/threads.cpp` runs for each GPU thread.

Each PTX register becomes a C union, and each instruction becomes a C statement. Only the
instructions that Triton, Inductor and PyTorch's batch-norm kernels use are known. Any other
instruction makes the translation fail.
"""
