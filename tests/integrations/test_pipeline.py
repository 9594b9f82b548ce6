import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.integrations.training import IMAGES, TARGETS, assert_states_equal, create_optimizer
from tests.support.nets import create_small_cnn


def test_two_stages_with_two_replicas_train_as_one_process(ranks):
    def run_rank(rank):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
        index, data = mesh["stage"].get_local_rank(), mesh["data"].get_group()
        part = create_small_cnn()[3:] if index else create_small_cnn()[:3]
        wrapped = DistributedDataParallel(syncnorm.convert(part, data), process_group=data)
        shapes = [(2, 3, 6, 6), (2, 4, 6, 6), (2, 2)]
        examples = [
            torch.empty(shapes[i], dtype=torch.float64, requires_grad=i > 0)
            for i in (index, index + 1)
        ]
        group = mesh["stage"].get_group()
        stage = PipelineStage(wrapped, index, 2, torch.device("cpu"), *examples, group=group)
        schedule, optimizer = (
            ScheduleGPipe(stage, 2, nn.functional.mse_loss),
            create_optimizer(part),
        )
        local_slice = slice(data.rank(), None, 2)
        for images, targets in zip(IMAGES, TARGETS, strict=True):
            optimizer.zero_grad()
            if index:
                schedule.step(target=targets[local_slice])
            else:
                schedule.step(images[local_slice])
            optimizer.step()
        return part.state_dict()

    whole = create_small_cnn()
    optimizer = create_optimizer(whole)
    for images, targets in zip(IMAGES, TARGETS, strict=True):
        optimizer.zero_grad()
        for x, y in zip(images.chunk(2), targets.chunk(2), strict=True):
            (nn.functional.mse_loss(whole(x), y) / 2).backward()
        optimizer.step()
    states = ranks.run(4, run_rank)
    assert_states_equal(states[:2], whole[:3].state_dict())
    assert_states_equal(states[2:], whole[3:].state_dict())
