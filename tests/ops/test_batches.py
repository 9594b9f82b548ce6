"""The definition of a batch: which entries hold samples, and how they are sliced and joined."""

import numpy as np
import pytest
import torch
from torch import nn

from syncnorm.ops.batches import (
    Batch,
    concatenate_batches,
    count_samples,
    pack_arguments,
    without_samples,
)


def create_images(count, channels=3):
    return [torch.randn(channels, 4, 4) for _ in range(count)]


def create_boxes(*box_counts):
    return [torch.randn(count, 4) for count in box_counts]


def create_targets(*box_counts):
    return [{"boxes": boxes, "labels": boxes[:, 0].long()} for boxes in create_boxes(*box_counts)]


X = torch.randn(5, 2)
CASES = {  # the batch, its number of samples, and the paths of its fields
    "tensor": (X, 5, [""]),
    "collated pair": ([X, X], 5, ["[0]", "[1]"]),
    "collated single tensor": ([X], 5, ["[0]"]),
    "bare images": (create_images(4), 4, [""]),
    "three bare images": ([torch.randn(1, 4, 4)] * 3, 3, [""]),
    "bare dicts": (create_targets(1, 2), 2, [""]),
    "detector": ((create_images(2), create_targets(2, 2)), 2, ["[0]", "[1]"]),
    "detector with 3 images": ([create_images(3), create_targets(3, 3, 3)], 3, ["[0]", "[1]"]),
    "zipped": ((tuple(create_images(2)), tuple(create_targets(0, 1))), 2, ["[0]", "[1]"]),
    "zipped labels": ((tuple(create_images(2)), (7, 8)), 2, ["[0]", "[1]"]),
    "boxes": ((X, create_boxes(1, 0, 2, 5, 5)), 5, ["[0]", "[1]"]),
    "no detections": ((X, create_targets(0, 0, 0, 0, 0)), 5, ["[0]", "[1]"]),
    "capped detections": ((X, create_targets(10, 10, 10, 10, 10)), 5, ["[0]", "[1]"]),
    "boxes first": ((create_boxes(1, 1, 1, 1, 1), X), 5, ["[0]", "[1]"]),
    "only boxes": ((create_boxes(2, 2), create_boxes(1, 3)), 2, ["[0]", "[1]"]),
    "pair of lists": ({"a": (create_boxes(1, 2, 3), create_boxes(3, 1, 1))}, 3, None),
    "lengths": ({"x": X, "lengths": [1, 2, 1, 2, 2], "size": [8, 8]}, 5, ["['x']", "['lengths']"]),
    "views": (([X, X], X[:, 0]), 5, ["[0][0]", "[0][1]", "[1]"]),
    "views alone": ({"views": [X, X, X]}, 5, [f"['views'][{index}]" for index in range(3)]),
    "dicts of views": ({"a": [{"x": X}, {"x": X}]}, 5, ["['a'][0]['x']", "['a'][1]['x']"]),
    "table": ((X, torch.ones(3), np.ones(5)), 5, ["[0]", "[2]"]),
    "parameter": ((nn.Parameter(torch.ones(2)), X, nn.Parameter(X)), 5, ["[1]"]),
    "functions": ((X, [torch.sin] * 5), 5, ["[0]"]),
    "arguments": (pack_arguments([X], {"names": tuple("abcde")}), 5, ["[0]", "['names']"]),
}


@pytest.mark.parametrize("name", CASES)
def test_fields_are_counted_sliced_and_emptied(name):
    value, sample_count, paths = CASES[name]
    batch = Batch(value)
    assert (batch.sample_count, batch.ambiguous_paths) == (sample_count, [])
    assert count_samples(value) == sample_count
    assert list(batch.fields) == (paths or ["['a'][0]", "['a'][1]"])
    if name not in ("table", "parameter", "functions", "lengths"):  # their constants are tensors
        parts = [batch.slice_samples(0, 1), batch.slice_samples(1, sample_count)]
        if name != "zipped labels":
            joined, _ = concatenate_batches(parts, [1, sample_count - 1])
            assert repr(joined) == repr(value)
        assert repr(without_samples(value)).count("tensor([]") == repr(
            batch.slice_samples(0, 0)
        ).count("tensor([]")


@pytest.mark.parametrize("has_samples", [False, True])
def test_an_ambiguous_list_keeps_the_interpretation_of_an_earlier_call(has_samples):
    ambiguous, history = (torch.ones(2), create_boxes(2, 2)), {}
    assert Batch(ambiguous, history=history).ambiguous_paths == ["[1]"]
    Batch((torch.ones(3), create_boxes(1, 2, 3) if has_samples else create_boxes(3, 3)), 0, history)
    batch = Batch(ambiguous, history=history)
    assert not batch.ambiguous_paths and ("[1]" in batch.fields) == has_samples


def test_two_bare_images_are_not_counted_by_a_guess():
    with pytest.raises(TypeError, match="either 2 or 3 samples"):
        count_samples(create_images(2))
    history = {}
    assert [count_samples(create_images(count), history) for count in (4, 2, 1)] == [4, 2, 1]


def test_parts_with_different_values_are_not_concatenated():
    with pytest.raises(ValueError, match=r"\['count'\] differs"):
        concatenate_batches([{"count": 1}, {"count": 2}], [3, 3])
