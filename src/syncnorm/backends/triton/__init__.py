"""The Triton backend. Each module imports only those above it in this list:

- `activations`, `tiling`, `workspace`, `vectors`: the device functions that kernels share, with
  the host code that sizes their arguments.
- `forward`, `backward`: the four kernels.
- `launches`: compiles a kernel for the metadata of its tensors, and binds its grid.
- `prepared`: `PreparedNorm` as four launches.
- `self_test`: one step against the reference, once on each device.
- `backend`: `Backend` on the same launches, and the fallback to `aten`.
"""
