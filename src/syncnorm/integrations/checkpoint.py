"""Load a `torch.distributed.checkpoint` whose running moments are in an earlier format."""

from typing import Any, override

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem

from syncnorm.migrations import LEGACY_MOMENTS_KEYS
from syncnorm.running.host_moments import encode_count


class UpgradingPlanner(DefaultLoadPlanner):
    """PyTorch's `DefaultLoadPlanner`, which also reads the running moments of every release."""

    @override
    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        stored_keys = self.metadata.state_dict_metadata
        requested: dict[str, Any] = dict(self.state_dict)  # It may be the caller's dict.
        self._digit_buffers: dict[str, Tensor] = {}  # by the key of the stored count
        for key in map(str, self.state_dict):
            prefix = key.removesuffix("count_digits")
            if prefix == key or key in stored_keys or f"{prefix}count" not in stored_keys:
                continue
            del requested[f"{prefix}group_tag"]
            for old_name, name in LEGACY_MOMENTS_KEYS.items():
                tensor = requested.pop(prefix + name)
                if name.endswith("_digits"):
                    self._digit_buffers[prefix + old_name] = tensor
                    tensor = torch.zeros((), dtype=torch.int64, device="cpu")
                requested[prefix + old_name] = tensor
        if self._digit_buffers:
            self.state_dict = requested
        return super().create_local_plan()

    @override
    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        super().commit_tensor(read_item, tensor)
        if (buffer := self._digit_buffers.get(read_item.dest_index.fqn)) is not None:
            buffer.copy_(torch.tensor(encode_count(int(tensor))))
