import io

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import syncnorm
from tests.integrations.exportable import KINDS, create_images, create_model, create_plain_model
from tests.support.onnx import import_onnxruntime

pytestmark = pytest.mark.filterwarnings(
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:The feature will be removed:DeprecationWarning:torch.onnx",
)
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
ANY_BATCH = ({0: torch.export.Dim("batch")},)


def assert_same_function(function):
    for count in (4, 7, 1):
        torch.testing.assert_close(
            function(create_images(count)), create_plain_model()(create_images(count))
        )


def load_onnx_function(data):
    session = import_onnxruntime().InferenceSession(data, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def list_operators(data):
    return [node.op_type for node in onnx.load_from_string(data).graph.node]


@EVERY_KIND
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_holds_only_aten_operators(kind, strict):
    program = torch.export.export(
        create_model(kind), (create_images(),), dynamic_shapes=ANY_BATCH, strict=strict
    )
    called = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert "aten.batch_norm.default" in called
    assert all(name.startswith("aten.") for name in called)
    stored = io.BytesIO()
    torch.export.save(program, stored)
    assert_same_function(torch.export.load(io.BytesIO(stored.getvalue())).module())


@EVERY_KIND
def test_onnx_folds_the_norm_and_takes_any_batch_size(kind):
    program = torch.onnx.export(
        create_model(kind), (create_images(),), dynamic_shapes=ANY_BATCH, verbose=False
    )
    data = program.model_proto.SerializeToString()
    assert list_operators(data) == ["Conv", "Relu", "Conv"]
    assert_same_function(load_onnx_function(data))


@EVERY_KIND
def test_onnx_through_torchscript(kind):
    stored = io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(create_model(kind), (create_images(),), stored, **options)
    assert [op for op in list_operators(stored.getvalue()) if op != "Cast"] == [
        "Conv",
        "Relu",
        "Conv",
    ]
    assert_same_function(load_onnx_function(stored.getvalue()))


@EVERY_KIND
@pytest.mark.torchscript
def test_jit_trace(kind):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(create_model(kind), create_images()), stored)
    assert_same_function(torch.jit.load(io.BytesIO(stored.getvalue())))


@EVERY_KIND
def test_safetensors_load_into_the_plain_model_and_back(kind, tmp_path):
    path = str(tmp_path / "model.safetensors")
    for source, target in (
        (create_model(kind), create_plain_model()),
        (create_plain_model(), create_model(kind)),
    ):
        safetensors.torch.save_model(source, path)
        target[1].reset_parameters()
        safetensors.torch.load_model(target, path)
        assert_same_function(target)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = syncnorm.SyncBatchNorm(3, activation="silu")

    def forward(self, x):
        return self.norm(x, mask=x[:, 0] > 1, residual=2 * x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # about the checks of their shapes
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_with_a_mask_and_a_residual(dynamo, tmp_path):
    model, path = Masked(), tmp_path / "model.onnx"
    model(create_images())
    shapes = {"dynamic_shapes": ANY_BATCH} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        model.eval(), (create_images(),), path, input_names=["x"], dynamo=dynamo, **shapes
    )
    torch.testing.assert_close(
        load_onnx_function(str(path))(create_images(7)), model(create_images(7))
    )


def test_training_mode_is_rejected():
    with pytest.raises(syncnorm.SyncNormError, match=r"training mode.*model.eval"):
        torch.export.export(create_model("fused").train(), (create_images(),))


def test_one_rank_exports_while_the_other_goes_on(ranks):
    def run_rank(rank):
        model = create_model("fused").train()
        model(create_images().chunk(2)[rank])
        exported = (
            torch.export.export(model.eval(), (create_images(),)).module() if rank == 0 else None
        )
        output = exported and exported(create_images()).detach()
        return output, model.train()(create_images().chunk(2)[rank]).detach()

    (output, first), (_, second) = ranks.run(2, run_rank)
    plain = create_plain_model().train()
    torch.testing.assert_close(torch.cat([first, second]), plain(create_images()))
    torch.testing.assert_close(output, plain.eval()(create_images()))
