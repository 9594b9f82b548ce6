"""Feed damaged and hostile files to `load_json`, under a cap on memory and on time.

Usage: python -m tests.stress.fuzz_stored_moments DIRECTORY SEED CASES LARGE_BYTES
Each file must load and be usable, or raise a SyncNormError of one short printable line.
"""

import json
import math
import random
import resource
import signal
import sys
from pathlib import Path

from syncnorm import RunningMoments, SyncNormError
from tests.running.checks import STORED

EXTRA_MEMORY = 768 * 2**20
SECONDS = 20  # of processor time for one file; passing them kills the process

VALUES = [None, True, "", "1", "\x1b\n", -1, 0, 1, 0.5, 255, 2**63, 10**400, 1e140, 1e281, 5e-324]
VALUES += [math.nan, -math.inf, [], [[]], [1], [1, 2], [[1], [2]], [1, [2]], [0] * 8, {}]
KEYS = [
    "mean",
    "var",
    "std",
    "count",
    "skipped",
    "shape",
    "half_life",
    "feature_dim",
    "syncnorm_format",
    "_mean",
    "_var",
]
KEYS += [
    "running_mean",
    "running_var",
    "running_variance",
    "current_count",
    "count_digits",
    "a.mean",
    "/",
    ".",
]
TOKENS = [
    *(bytes([byte]) for byte in b'[]{}",:\\-e.\0\xff'),
    b"\xef\xbb\xbf",
    b"\\ud800",
    b"9" * 5000,
]
CHOICES = [{}] * 6 + [{"feature": "observation.state"}, {"count": 3}, {"library": "trl"}]
CHOICES += [{"library": "rsl_rl"}, {"feature": ""}]
# Repeated to fill a file: the items that take the most memory or time for their size.
FILLERS = [b"[]", b"[0]", b"{}", b"0", b"1e9", b"0.25", b'"ab"', b"[[[[0.5]]]]", b"9" * 4000]
FILLERS += [b"[0.5,0.5,0.5]", b'{"a":{"a":1}}', '"\N{GRINNING FACE}"'.encode()]


def mutate_value(value, rng):
    """`value` with one change somewhere inside."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([rng.choice(VALUES), [value], {rng.choice(KEYS): value}])
    value = value.copy()
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    kind = rng.random()
    if kind < 0.15:
        del value[place]
    elif kind < 0.4 and isinstance(value, dict):
        value[rng.choice(KEYS)] = rng.choice([value[place], rng.choice(VALUES)])
    else:
        value[place] = mutate_value(value[place], rng)
    return value


def create_small_file(samples, rng):
    state = rng.choice(samples)
    for _ in range(rng.randrange(4)):
        state = mutate_value(state, rng)
    content = bytearray(json.dumps(state).encode(rng.choice(["utf-8"] * 5 + ["utf-16", "utf-32"])))
    for _ in range(rng.choice([0, 0, 1, 3])):
        start = rng.randrange(len(content) + 1)
        content[start : start + rng.choice([0, 1, 1, 9])] = rng.choice([b"", *TOKENS])
    return content


def create_large_files(size):
    for filler in FILLERS:
        for share in (2, 5, 9):  # the smaller ones pass the limits on brackets and values
            items = (filler + b",") * max(size // share // (len(filler) + 1) - 20, 0) + filler
            yield b'{"count": 2, "mean": [%b], "var": [%b]}' % (items, items)
    features = (b'"%x": {"mean": 1}' % number for number in range(min(size // 24, 99_000)))
    yield b'{"%b": {%b}}' % (b"n" * 200, b",".join(features))


def loads(path, content, choices):
    path.write_bytes(content)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        moments = RunningMoments.load_json(path, **choices)
    except SyncNormError as error:
        assert path.name in str(error) and str(error).isprintable() and len(str(error)) < 8000
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    assert moments.mean.isfinite().all() and moments.std.isfinite().all()
    if len(content) < 2**16:
        state = moments.to_dict()
        assert RunningMoments.from_dict(json.loads(json.dumps(state))).to_dict() == state
        moments.sync()
        assert moments.to_dict() == state
    return True


def main(directory, seed, cases, large_bytes):
    samples = [json.loads(path.read_text()) for path in sorted(STORED.glob("*.json"))]
    buffers = RunningMoments.from_dict(samples[0]).state_dict()
    samples.append({key: value.tolist() for key, value in buffers.items()})
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + EXTRA_MEMORY,) * 2)
    rng, path = random.Random(seed), directory / "last.json"  # after a failure, it holds the input
    loaded = sum(
        loads(path, create_small_file(samples, rng), rng.choice(CHOICES)) for _ in range(cases)
    )
    assert cases / 50 < loaded < cases / 2, "the changes no longer reach both outcomes"
    for content in create_large_files(large_bytes):
        loads(path, content, {})
    path.write_bytes(b"[" + b"[]," * (2**25 // 3 - 2) + b"[]]")
    assert not loads(path, path.read_bytes(), {})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
