import os
import warnings

import torch

import syncnorm
from tests.integrations.recipes import load_recipe
from tests.integrations.training import (
    IMAGES,
    RATE,
    TARGETS,
    assert_states_equal,
    create_optimizer,
    get_launcher_environment,
)

MICRO_BATCH = 4  # over both ranks; two of them make a step


def create_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = ResNetConfig(**sizes, num_labels=2, problem_type="regression")
    return ResNetForImageClassification(config).double()


def train_with_trainer(directory, checkpoint=None):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        directory,
        ddp_broadcast_buffers=False,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=MICRO_BATCH // 2,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        save_steps=1,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    pairs = zip(IMAGES.flatten(0, 1), TARGETS.flatten(0, 1), strict=True)
    data = [{"pixel_values": image, "labels": target} for image, target in pairs]
    model, callback = syncnorm.convert(create_resnet()), load_recipe("OneUpdatePerStep")()
    model.accepts_loss_kwargs = False
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
    trainer.train(resume_from_checkpoint=checkpoint)
    assert not trainer.model_wrapped.broadcast_buffers
    return model.state_dict()


def train_single_process():
    """PyTorch's layers, with each step's running update made from all of its layer inputs."""
    model, inputs = create_resnet().train(), {}
    optimizer = create_optimizer(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.track_running_stats = False
            layer.register_forward_pre_hook(lambda m, x: inputs.setdefault(m, []).extend(x))
    for images, targets in zip(IMAGES, TARGETS, strict=True):
        optimizer.zero_grad()
        for x, y in zip(images.split(MICRO_BATCH), targets.split(MICRO_BATCH), strict=True):
            (model(x, labels=y).loss / 2).backward()
        optimizer.step()
        while inputs:
            layer, seen = inputs.popitem()
            running = layer.running_mean, layer.running_var
            torch.nn.functional.batch_norm(torch.cat(seen).detach(), *running, training=True)
            layer.num_batches_tracked += 1
    return model.state_dict()


def test_trainer_with_accumulation_and_resume_trains_as_one_process(ranks, tmp_path):
    def run_rank(rank):
        os.environ.update(get_launcher_environment(rank), HF_HUB_OFFLINE="1")
        warnings.filterwarnings("ignore", ".*broadcast_buffers")  # PyTorch has renamed it
        from accelerate.state import AcceleratorState

        try:
            straight = train_with_trainer(tmp_path / "straight")
            resumed = train_with_trainer(tmp_path / "resumed", f"{tmp_path}/straight/checkpoint-1")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)  # the process is used again
        loaded = type(create_resnet()).from_pretrained(tmp_path / "straight/checkpoint-3")
        assert_states_equal([straight, resumed, loaded.state_dict()], train_single_process())
        return straight

    first, second = ranks.run(2, run_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
