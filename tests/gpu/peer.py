"""Checks of the peer-memory transport that run on real and on emulated GPUs."""

import os
from unittest import SkipTest, mock

import torch
import torch.distributed as dist

from syncnorm.transports import lookup
from syncnorm.transports.base import CollectiveKey

CAPACITY = 1 << 15
# Around the bounds of a block, of one block per program, and of the mailbox.
LENGTHS = (0, 1, 255, 256, 257, 2049, CAPACITY, 2)

_transports = {}  # by process group


def create_random_bits(rank, length):
    generator = torch.Generator().manual_seed(rank + length)
    words = torch.randint(-(2**63), 2**63 - 1, (length,), generator=generator)
    words[:2] = torch.tensor([-(2**63), 0x7FF0000000000001])[:length]  # -0, a signalling NaN
    return words


def create_addends(size, length):
    """A row for each rank, with magnitudes that make the sum depend on the order."""
    generator = torch.Generator().manual_seed(length)
    return torch.randn(size, length, dtype=torch.float64, generator=generator).mul(8).sinh()


def set_sequence_number(mailbox, sequence_number):
    from syncnorm.transports import peer_kernel as kernel

    for counter in (kernel.STARTED, kernel.FINISHED):
        mailbox.words[counter.value] = sequence_number * kernel.PROGRAM_COUNT.value


def check_collectives(device):
    """All results are read after the last collective, so none may be overwritten."""
    transport, key = lookup.get_transport(None, device), CollectiveKey("layer", "forward", "any")
    assert transport.describe().startswith("peer memory")
    rank, size, results = transport.rank, transport.size, []
    for length in LENGTHS:
        bits = create_random_bits(rank, length).to(device)
        rows = transport.all_gather(key, bits.view(torch.float64))
        total = create_addends(size, length)[rank].to(device)
        transport.all_reduce_in_place(key, total)
        results.append((bits, rows, total))
    for length, (bits, rows, total) in zip(LENGTHS, results, strict=True):
        expected = torch.stack([create_random_bits(peer, length) for peer in range(size)])
        assert torch.equal(rows.cpu().view(torch.int64), expected)
        assert torch.equal(bits.cpu(), expected[rank])
        assert torch.equal(total.cpu(), sum(create_addends(size, length)))


def run_with_peer_transport(function, device):
    """Calls `function(device)` with the default group's transport replaced by peer memory."""
    if not dist.is_initialized() or dist.get_backend() != "nccl":
        return SkipTest("the peer-memory transport needs an NCCL group")
    group = dist.group.WORLD
    if group not in _transports:
        _transports.clear()
        with mock.patch.dict(os.environ, SYNCNORM_TIMEOUT=os.environ.get("SYNCNORM_TIMEOUT", "60")):
            _transports[group] = lookup.create_peer_transport(group, device)
        _transports[group].connect()
    transport = _transports[group]
    with mock.patch.dict(lookup._transports[id(group)].by_device, {device: transport}):
        result = function(device)
    torch.cuda.synchronize()
    transport.check_status()
    return result


def check_streams(device, size, timeout_ns=10**9):
    """Streams of one process run concurrently, which processes that share a GPU do not."""
    from syncnorm.transports import peer_kernel as kernel
    from syncnorm.transports.peer import Mailbox

    mailboxes = [Mailbox(rank, size) for rank in range(size)]
    streams = [torch.cuda.Stream() for _ in mailboxes]
    for mailbox in mailboxes:
        mailbox.set_peers([each.words.untyped_storage() for each in mailboxes])

    def run_collectives(messages, tags):
        """A gather and a sum of each of `messages`. Returns the outputs by message, kind, rank."""
        sent = [rows.to(device) for rows in messages]
        outputs = [(rows.new_empty(size, *rows.shape), rows.new_empty(rows.shape)) for rows in sent]
        torch.cuda.synchronize()  # No allocation may make the host wait for a polling kernel.
        for rows, pair in zip(sent, outputs, strict=True):
            for operation, output in enumerate(pair):
                for rank, tag in enumerate(tags):
                    with torch.cuda.stream(streams[rank]):
                        arguments = tag, operation, 0, 0, timeout_ns
                        mailboxes[rank].launch(rows[rank], output[rank], *arguments)
        torch.cuda.synchronize()
        return [(gathered.cpu(), totals.cpu()) for gathered, totals in outputs]

    def get_outcomes():
        return [mailbox.status[kernel.STATUS_OUTCOME.value] for mailbox in mailboxes]

    messages = [create_addends(size, length) + step for step in range(20) for length in LENGTHS]
    for mailbox in mailboxes:  # The sequence number wraps in the middle.
        set_sequence_number(mailbox, 2**32 - len(messages))
    for rows, (gathered, totals) in zip(
        messages, run_collectives(messages, [1] * size), strict=True
    ):
        assert torch.equal(gathered, rows.expand(size, -1, -1))
        assert torch.equal(totals, sum(rows).expand(size, -1))
    assert get_outcomes() == [kernel.COMPLETE.value] * size

    ((gathered, totals),) = run_collectives([create_addends(size, 4099)], range(size))
    assert gathered.isnan().all() and totals.isnan().all()
    assert get_outcomes() == [kernel.MISMATCH.value] * size

    for mailbox in mailboxes:
        mailbox.words[: kernel.ADDRESSES.value] = mailbox.words[kernel.SLOTS.value :] = 0
    ((gathered, totals),) = run_collectives([create_addends(size, 4099)], [1] * (size - 1))
    assert gathered[:-1].isnan().all() and totals[:-1].isnan().all()
    assert kernel.TIMED_OUT.value in get_outcomes()
