"""The Triton kernel of the peer-memory transport: one launch is one all-gather or all-reduce.

Each rank owns a mailbox of 64-bit words, with two slots per sender for alternate collectives. A
slot holds one header per program, then the data. A word has 32 bits of payload and a flag derived
from the sequence number, so it is valid without a fence. See docs/internals/peer-memory.md.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

PROGRAM_COUNT, WARP_COUNT = tl.constexpr(8), 4
CAPACITY, BLOCK = 1 << 15, tl.constexpr(256)  # float64 values per message, and per loop iteration

# Word offsets in a mailbox. STARTED and FINISHED count the programs of all launches. FAILURE is a
# local failure's outcome. ABORT is 1 + a rank that has failed. ADDRESSES lists all mailboxes.
STARTED, FINISHED, FAILURE, ABORT, ADDRESSES, SLOTS = map(tl.constexpr, (0, 8, 16, 32, 48, 1024))
# The fields of a header, which must be equal on all ranks. In the last two, which are sequence
# numbers, 0 (unknown) and NEW_KEY match any value.
TAG_LOW, TAG_HIGH, BYTE_COUNT, OPERATION, KEY_NUMBER, FORWARD_NUMBER = map(tl.constexpr, range(6))
HEADER_WORDS, DATA, SLOT_WORDS = map(tl.constexpr, (6, 64, 64 + 2 * CAPACITY))
# Word offsets in the status, which is pinned host memory. A header that did not arrive reads -1.
STATUS_OUTCOME, STATUS_ABORT, STATUS_HEADERS = map(tl.constexpr, range(3))

SUM, HEADER_ONLY = map(tl.constexpr, (1, 2))  # bits of `operation`; without SUM it is a gather
TAG_IN_MESSAGE, NEW_KEY = map(tl.constexpr, (-1, 1))  # values of `tag` and of `key_number`
COMPLETE, PENDING, MISMATCH, TIMED_OUT, ABORTED, OVERLAP = map(tl.constexpr, range(6))  # max wins


@triton.jit
def poll_words(
    pointers: tl.tensor, mask: tl.tensor, flag: tl.tensor, mailbox: tl.tensor, deadline: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load until all words have `flag`. Returns their payloads, or -1, and the outcome.

    The tile must have an element for every thread, so that all threads get the same outcome.
    """
    words, outcome = tl.zeros(pointers.shape, tl.int64), tl.full((), PENDING, tl.int32)
    while outcome == PENDING:
        words = tl.load(pointers, mask, other=flag, volatile=True) ^ flag
        is_aborted = tl.load(mailbox + ABORT, volatile=True) != 0
        if_missing = tl.where(globaltimer() < deadline, PENDING, TIMED_OUT)
        outcomes = tl.where(words >> 32 == 0, COMPLETE, if_missing)
        outcome = tl.max(tl.where(is_aborted, ABORTED, outcomes))
    return tl.where(words >> 32 == 0, words, -1), outcome


@triton.jit
def exchange_messages(
    message_address: tl.tensor, output_address: tl.tensor, byte_count: tl.tensor, tag: tl.tensor,
    operation: tl.tensor, key_number: tl.tensor, forward_number: tl.tensor, timeout_ns: tl.tensor,
    rank: tl.tensor, mailbox_address: tl.tensor, status_address: tl.tensor,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """All arguments are int64. Unless `tag` is TAG_IN_MESSAGE, a sum may be in place."""
    program, mailbox = tl.program_id(0), mailbox_address.to(tl.pointer_type(tl.int64))
    output = output_address.to(tl.pointer_type(tl.float64))
    length = tl.where((operation & HEADER_ONLY) == 0, byte_count // 8, 0).to(tl.int32)
    ranks = tl.arange(0, PADDED_SIZE)[:, None]
    is_rank = ranks < SIZE
    sequence_number = tl.load(mailbox + FINISHED, volatile=True) // PROGRAM_COUNT
    is_next = tl.atomic_add(mailbox + STARTED, 1, sem="relaxed") // PROGRAM_COUNT == sequence_number
    sends = is_rank & is_next & (tl.load(mailbox + FAILURE, volatile=True) == 0)
    deadline = globaltimer() + tl.where(is_next, timeout_ns, 0)
    flag = (sequence_number << 32) | (-1 << 63)  # The top bit tells it from a cleared word.
    slots = SLOTS + (sequence_number & 1) * SIZE * SLOT_WORDS
    peers = tl.load(mailbox + ADDRESSES + ranks, is_rank).to(tl.pointer_type(tl.int64))
    outboxes, inboxes = peers + slots + rank * SLOT_WORDS, mailbox + slots + ranks * SLOT_WORDS

    if tag == TAG_IN_MESSAGE:
        tag = tl.load(message_address.to(output.dtype), byte_count > 0, other=0).to(tl.int64)
    fields = tl.arange(0, 128)[None, :]
    is_field, header_offsets = fields < HEADER_WORDS, program * HEADER_WORDS + fields
    header = tl.where(fields == TAG_LOW, tag, tl.where(fields == TAG_HIGH, tag >> 32, byte_count))
    header = tl.where(fields == OPERATION, operation, header)
    header = tl.where(fields == KEY_NUMBER, key_number, header)
    header = tl.where(fields == FORWARD_NUMBER, forward_number, header) & 0xFFFFFFFF
    tl.store(outboxes + header_offsets, flag | header, sends & is_field, cache_modifier=".wt")
    for start in range(program * BLOCK, length, PROGRAM_COUNT * BLOCK):
        index = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        halves = tl.load(message_address.to(tl.pointer_type(tl.uint32)) + index, index < 2 * length)
        words = flag | halves.to(tl.int64)
        tl.store(outboxes + DATA + index, words, sends & (index < 2 * length), cache_modifier=".wt")

    is_header = is_rank & is_field
    headers, outcome = poll_words(inboxes + header_offsets, is_header, flag, mailbox, deadline)
    is_compared = is_header & ((fields < KEY_NUMBER) | (headers > NEW_KEY))
    differs = is_compared & (headers != tl.max(headers, 0)[None, :])
    outcome = tl.max(tl.where(is_next, tl.maximum(outcome, differs * MISMATCH), OVERLAP))
    for start in range(program * BLOCK, length, PROGRAM_COUNT * BLOCK):
        if outcome == COMPLETE:
            index = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            mask = is_rank & (index < 2 * length)
            payloads, outcome = poll_words(inboxes + DATA + index, mask, flag, mailbox, deadline)
            if (operation & SUM) == 0:
                rows = output.to(tl.pointer_type(tl.uint32)) + ranks * 2 * length
                tl.store(rows + index, payloads.to(tl.uint32), mask)
            else:
                sum_in_rank_order(mailbox + slots + DATA, output, start, length, SIZE)
            # A word that is left in place would match again when the sequence number wraps.
            tl.debug_barrier()
            tl.store(inboxes + DATA + index, 0, mask)

    is_first_failure = False
    if outcome != COMPLETE:
        is_first_failure = tl.atomic_max(mailbox + FAILURE, outcome) == 0
    if is_first_failure:
        status = status_address.to(tl.pointer_type(tl.int64))
        tl.store(status + STATUS_HEADERS + ranks * HEADER_WORDS + fields, headers, is_header)
        tl.store(status + STATUS_ABORT, tl.load(mailbox + ABORT, volatile=True))
        tl.debug_barrier()
        tl.atomic_add(mailbox + FAILURE, 0, scope="sys")  # a fence before the host sees the outcome
        tl.store(status + STATUS_OUTCOME, outcome)
        # Every rank detects a mismatch by itself, and ABORT would hide the cause from it.
        is_notified = (ranks == rank) | (is_rank & ((outcome == TIMED_OUT) | (outcome == OVERLAP)))
        tl.store(peers + ABORT, rank + 1, is_notified, cache_modifier=".wt")

    # If any program has failed, the last one to finish invalidates the whole output.
    tl.debug_barrier()
    if tl.atomic_add(mailbox + FINISHED, 1) % PROGRAM_COUNT == PROGRAM_COUNT - 1:
        output_length = tl.where((operation & SUM) == 0, SIZE * length, length)
        has_failed = tl.load(mailbox + FAILURE, volatile=True) != 0
        for start in range(0, tl.where(has_failed, output_length, 0), BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(output + offsets, float("nan"), offsets < output_length)


@triton.jit
def sum_in_rank_order(
    data: tl.tensor, output: tl.tensor, start: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Add one block of all ranks' messages, which have arrived at `data`."""
    index = start + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float64)
    for sender in tl.static_range(SIZE):
        words = data + sender * SLOT_WORDS + 2 * index
        low = tl.load(words, index < length, volatile=True) & 0xFFFFFFFF
        high = tl.load(words + 1, index < length, volatile=True) << 32
        total += (high | low).to(tl.float64, bitcast=True)
    tl.store(output + index, total, index < length)
