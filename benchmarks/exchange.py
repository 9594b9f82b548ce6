"""One exchange of 256 channels between two ranks of one host, Python included."""

import torch
import torch.distributed as dist

from benchmarks.timing import time_contenders
from syncnorm import messages
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.lookup import get_transport


def measure_cases() -> list[dict]:
    message = torch.zeros(messages.HEADER_SIZE + 2 * 256, dtype=torch.float64)
    gathered = [torch.empty_like(message) for _ in range(2)]
    transport, collective_key = (
        get_transport(None, message.device),
        CollectiveKey("benchmark", "forward", "256"),
    )
    contenders = {
        "syncnorm": lambda: transport.all_gather(collective_key, message, messages.merge_messages),
        "all_gather": lambda: dist.all_gather(gathered, message),
    }
    return [{"case": "256 channels"} | time_contenders(contenders, 3)]
