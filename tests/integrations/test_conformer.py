import torch

import syncnorm
from tests.support.oracle import assert_close, create_random_tensor

LENGTHS = torch.tensor([9, 4, 6])


def create_encoder(checkpointing):
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = Wav2Vec2ConformerConfig(
        num_attention_heads=2,
        conv_dim=(4,) * 7,
        conv_depthwise_kernel_size=3,
        position_embeddings_type=None,
        layerdrop=0.0,
        **sizes,
    )
    for name in [name for name in vars(config) if name.endswith("dropout")]:
        setattr(config, name, 0.0)
    model = Wav2Vec2ConformerModel(config).double().train()
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()
    return syncnorm.convert(model.encoder)


def run_training_step(frames, use_mask=True, checkpointing=False):
    model, real = create_encoder(checkpointing), torch.arange(frames) < LENGTHS[:, None]
    x = create_random_tensor(3, 20, 16)[:, :frames].clone().requires_grad_()
    with syncnorm.masked(model, real.long()) if use_mask else torch.enable_grad():
        y = model(x * 1, attention_mask=real).last_hidden_state
    y[real].sin().sum().backward()
    first = model.layers[0].conv_module.batch_norm
    return first.running_mean, first.running_var, y[real], x.grad[real]


def test_padding_changes_no_statistic():
    expected = run_training_step(10)
    for results in (run_training_step(20), run_training_step(20, checkpointing=True)):
        for actual, expected_value in zip(results, expected, strict=True):
            assert_close(actual, expected_value)
    assert not torch.allclose(
        run_training_step(20, use_mask=False)[1], run_training_step(10, use_mask=False)[1]
    )
