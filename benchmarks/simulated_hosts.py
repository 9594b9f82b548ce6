"""One rank's share of an exchange among many hosts, with no network and no other process."""

from types import SimpleNamespace

from torch import Tensor

from syncnorm.transports.base import CollectiveKey, Combine
from syncnorm.transports.between_hosts import GlooLinks
from syncnorm.transports.checked import CheckedTransport
from syncnorm.transports.headers import Signature
from syncnorm.transports.waiting import DEFAULT_TIMEOUT_SECONDS, Wait


class EchoBackend:
    """An all-gather in which every peer sends what this rank sends."""

    def __init__(self) -> None:
        self.bytes_received = 0

    def _allgather_base(self, output: Tensor, input: Tensor, options: object) -> SimpleNamespace:
        self.bytes_received += output.nbytes - input.nbytes
        return SimpleNamespace(wait=lambda: output.view(-1, len(input)).copy_(input))


class SimulatedHosts(CheckedTransport):
    """Pass it as `process_group`. Each of the `size` ranks is a host of its own."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, range(size))
        self.backend = EchoBackend()
        self._links = GlooLinks(self.backend, rank, [[member] for member in range(size)])

    def describe(self) -> str:
        return f"{self.size} simulated hosts"

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        wait = Wait(key, self.rank, self.ranks, DEFAULT_TIMEOUT_SECONDS)
        return self._links.gather(None, message[None], signature, combine, wait)[0]
