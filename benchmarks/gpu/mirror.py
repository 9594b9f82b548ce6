"""A process group for timing on one GPU, in which every peer holds this rank's data.

Two ranks on one GPU only alternate, so their times mean nothing. Here each collective is one small
kernel: a step has the launches of a multi-GPU run and can be captured in a CUDA graph. NCCL's
latency and the wait for peers are omitted, for every contender.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup, _create_work_from_future

WORLD_SIZE = 8


class MirrorGroup(dist.ProcessGroup):
    """The method names are those that c10d calls, in PyTorch 2.11 and later."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: object) -> None:
        super().__init__(rank, world_size)
        self._store, self._world_size, self._name = store, world_size, ""
        future = torch.futures.Future()
        future.set_result(None)
        self._completed_work = _create_work_from_future(future)
        # This backend receives no collective. It declares that the group supports CUDA tensors.
        backend = FakeProcessGroup._create_internal(rank, world_size)
        self._register_backend(torch.device("cuda"), self.BackendType.CUSTOM, backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    def allreduce(self, tensors: list[Tensor], options: object = None) -> dist.Work:
        for tensor in tensors:
            tensor.data.mul_(self._world_size)
        return self._completed_work

    def all_gather_single(self, output: Tensor, input: Tensor, options: object = None) -> dist.Work:
        output.data.view(self._world_size, -1).copy_(input.data.view(1, -1))
        return self._completed_work

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: object = None
    ) -> dist.Work:
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input)
        return self._completed_work

    def barrier(self, options: object = None) -> dist.Work:
        return self._completed_work

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "mirror"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    _allgather_base = all_gather_single
    _get_backend_name = getBackendName
    _set_group_name = setGroupName
    group_name = property(getGroupName)


def init_mirror_group() -> None:
    """Make a MirrorGroup of `WORLD_SIZE` ranks the default process group."""
    os.environ["SYNCNORM_COMPARE"] = "off"  # No peer process exists to compare keys with.
    dist.Backend.register_backend("mirror", MirrorGroup, devices=["cuda"])
    dist.init_process_group("mirror", store=dist.HashStore(), rank=0, world_size=WORLD_SIZE)
