"""Tiny torchvision models for segmentation and detection, before and after the documented recipe.

Each job is in float64 and not converted. Its losses take `(model, batch)`, as `verify` does.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from syncnorm import functional
from tests.support.oracle import create_random_tensor

BOX_COUNTS = (1, 3, 0, 2, 4, 1)  # one entry for each image
IMAGE_SIZE = 32
VOID_LABEL = 255


class Job(NamedTuple):
    build_model: Callable  # with torchvision's own loss
    create_batch: Callable  # (images, targets)
    compute_local_loss: Callable  # before the recipe
    build_recipe_model: Callable
    compute_global_loss: Callable  # after the recipe, for the model of `build_recipe_model`


def build_backbone():
    from torchvision.ops import Conv2dNormActivation

    torch.manual_seed(0)
    backbone = Conv2dNormActivation(3, 4, stride=8)
    backbone.out_channels = 4
    return backbone


def build_deeplab():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation.deeplabv3 import ASPP, DeepLabV3

    backbone = IntermediateLayerGetter(
        nn.Sequential(OrderedDict(stem=build_backbone())), {"stem": "out"}
    )
    # The layers of `DeepLabHead`, with 4 channels instead of 256.
    head = nn.Sequential(
        ASPP(4, [1, 2], out_channels=4),
        nn.Conv2d(4, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 3, 1),
    )
    head[0].project[3].p = 0.0  # each rank would draw its own dropout mask
    return DeepLabV3(backbone, head).double()


def build_ssdlite():
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
    from torchvision.models.detection.ssd import SSD
    from torchvision.models.detection.ssdlite import SSDLiteHead

    backbone, anchors = build_backbone(), DefaultBoxGenerator([[2]], scales=[0.3, 0.6])
    head = SSDLiteHead([4], anchors.num_anchors_per_location(), 3, nn.BatchNorm2d)
    backbone.out_channels = [4]
    return SSD(backbone, anchors, (IMAGE_SIZE, IMAGE_SIZE), 3, head=head).double()


def build_retinanet():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.retinanet import RetinaNetHead

    backbone, anchors = build_backbone(), AnchorGenerator(((8, 16),), ((1.0,),))
    head = RetinaNetHead(4, 2, 3, norm_layer=nn.BatchNorm2d)
    sizes = IMAGE_SIZE, IMAGE_SIZE
    return RetinaNet(backbone, 3, *sizes, anchor_generator=anchors, head=head).double()


def create_images():
    offsets = torch.arange(len(BOX_COUNTS)).view(-1, 1, 1, 1) / 4
    return create_random_tensor(len(BOX_COUNTS), 3, IMAGE_SIZE, IMAGE_SIZE) + offsets


def create_segmentation_batch():
    """Image `i` has `6 * i` void rows, so halves of the batch differ in their pixel counts too."""
    labels = create_random_tensor(len(BOX_COUNTS), 3, IMAGE_SIZE, IMAGE_SIZE, seed=1).argmax(1)
    for index, image_labels in enumerate(labels):
        image_labels[: 6 * index] = VOID_LABEL
    return create_images(), labels


def create_detection_batch():
    targets = []
    for index, box_count in enumerate(BOX_COUNTS):
        corners = 8 * torch.arange(box_count, dtype=torch.float64)[:, None] % 20
        boxes = corners + torch.tensor([0.0, 1, 9, 10]) + index / 4
        targets.append({"boxes": boxes, "labels": 1 + torch.arange(box_count) % 2})
    return list(create_images()), targets


def compute_segmentation_loss(model, batch, cross_entropy=F.cross_entropy):
    return cross_entropy(model(batch[0])["out"], batch[1], ignore_index=VOID_LABEL)


def compute_detection_loss(model, batch):
    return sum(model(*batch).values())


def renormalize_loss(local_loss, local_count):
    """From a loss divided by this rank's count to the loss divided by the count of all ranks."""
    count = torch.as_tensor(local_count, device=local_loss.device)
    total_loss = functional.sum(local_loss * count.clamp(min=1))
    return total_loss / functional.sum(count).clamp(min=1)


def compute_ssd_losses(model, targets, head_outputs, anchors, matched_idxs):
    losses = type(model).compute_loss(model, targets, head_outputs, anchors, matched_idxs)
    box_count = sum((indices >= 0).sum() for indices in matched_idxs)
    return {name: renormalize_loss(loss, box_count) for name, loss in losses.items()}


def build_recipe_ssdlite():
    model = build_ssdlite()
    model.compute_loss = functools.partial(compute_ssd_losses, model)
    return model


def compute_global_retinanet_loss(model, batch):
    return renormalize_loss(compute_detection_loss(model, batch), len(batch[0]))


JOBS = {
    "deeplabv3": Job(
        build_deeplab,
        create_segmentation_batch,
        compute_segmentation_loss,
        build_deeplab,
        functools.partial(compute_segmentation_loss, cross_entropy=functional.cross_entropy),
    ),
    # It divides by this rank's matched boxes, so it is wrong on equal numbers of images too.
    "ssdlite": Job(
        build_ssdlite,
        create_detection_batch,
        compute_detection_loss,
        build_recipe_ssdlite,
        compute_detection_loss,
    ),
    # It averages over this rank's images, so it is wrong only if the ranks' image counts differ.
    "retinanet": Job(
        build_retinanet,
        create_detection_batch,
        compute_detection_loss,
        build_retinanet,
        compute_global_retinanet_loss,
    ),
}
