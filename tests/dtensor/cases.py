"""One layer on a DTensor, against its definition in float64 on the whole tensor."""

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, debug
from torch.nn import functional as F

import syncnorm
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf

R, BATCH, CHANNEL, ROW, COLUMN = Replicate(), *map(Shard, range(4))
# There, DTensor has no second derivatives, and a leaf of uneven shards gets a replicated gradient.
OLD_DTENSOR = torch.__version__ < "2.12"
LAYERS = {
    "batch": lambda c, **o: syncnorm.SyncBatchNorm(c, **o),
    "ghost": lambda c, **o: syncnorm.SyncBatchNorm(c, ghost_batch=2, **o),
    "renorm": lambda c, **o: syncnorm.SyncBatchRenorm(c, momentum=0.1, max_scale=1.1, **o),
    "group": lambda c, **o: syncnorm.SyncGroupNorm(3 if c % 3 == 0 else 1, c, **o),
    "instance": lambda c, **o: syncnorm.SyncInstanceNorm(c, affine=True, **o),
    "tracked": lambda c, **o: syncnorm.SyncInstanceNorm(c, 1e-5, 0.1, True, True, **o),
}


def create_mesh(*shape, device_type="cpu"):
    debug._clear_sharding_prop_cache()  # it holds the meshes of earlier tests' groups
    return init_device_mesh(device_type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def shard_tensor(tensor, mesh, placements):
    """`distribute_tensor` for values that all ranks have, keeping the layout."""
    local = tensor.detach()
    for index, placement in enumerate(placements):
        if placement.is_shard():
            size, dim = mesh.size(index), placement.dim
            chunk = -(-local.shape[dim] // size)
            start = min(mesh.get_coordinate()[index] * chunk, local.shape[dim])
            local = local.narrow(dim, start, min(chunk, local.shape[dim] - start))
    local = local.clone().to(mesh.device_type)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def gather_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def distribute_state(layer, mesh, placements):
    for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
        own = [R if tensor.dim() == 0 else each for each in placements]
        new = shard_tensor(tensor.cpu(), mesh, own)
        setattr(layer, name, nn.Parameter(new) if isinstance(tensor, nn.Parameter) else new)


def compile_fresh(layer, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(layer, backend=backend, fullgraph=True)


def compute_definition(kind, x, mask, mean, var, training=True):
    """The normalized input, and the mean and variance that the running statistics move to."""
    if not training and kind not in ("group", "instance"):
        return F.batch_norm(x, mean, var), mean, var
    samples, channels = x.shape[:2]
    run = {"batch": samples, "renorm": samples, "ghost": 2}.get(kind, 1)
    groups = (3 if channels % 3 == 0 else 1) if kind == "group" else channels
    shape = samples // run, run, groups, -1
    values, real = x.reshape(shape), mask[:, None].expand(x.shape).reshape(shape)
    total = functools.partial(torch.sum, dim=(1, 3), keepdim=True)
    count = total(real)
    center = total(values * real) / count
    spread = total((values - center).square() * real) / count
    z = (values - center) / (spread + 1e-5).sqrt()
    if kind == "renorm":
        deviation = (var + 1e-5).sqrt()[:, None]
        r = ((spread + 1e-5).sqrt() / deviation).clamp(1 / 1.1, 1.1)
        z = z * r.detach() + ((center - mean[:, None]) / deviation).clamp(-5, 5).detach()
    unbiased = spread * count / (count - 1)
    return z.reshape(x.shape), center.mean(0).flatten(), unbiased.mean(0).flatten()


@dataclass
class Case:
    kind: str
    placements: tuple
    shape: tuple = (6, 6, 5, 2)
    state: tuple | None = None  # the placements of parameters and buffers; None for plain tensors
    extras: str | None = None  # a mask, a residual and an activation: "plain" or "sharded"
    dtype: torch.dtype = torch.float64
    layout: object = torch.clone
    training: bool = True
    wrap: object = None
    second_order: bool = False

    def check(self, mesh):
        try:
            self._check(mesh)
        except Exception as error:
            raise AssertionError(f"{self}: {error!r}") from error

    def _check(self, mesh):
        kind, shape, dtype, placements = self.kind, self.shape, self.dtype, self.placements
        x, grad, residual = (
            create_random_tensor(*shape, seed=seed, dtype=dtype) for seed in range(3)
        )
        mask = torch.ones(shape[0], *shape[2:], dtype=torch.bool)
        layer = LAYERS[kind](shape[1], activation="silu" if self.extras else None)
        layer.to(dtype).train(self.training)
        with torch.no_grad():
            for seed, tensor in enumerate([*layer.parameters(), *list(layer.buffers())[:2]]):
                tensor.copy_(create_random_tensor(shape[1], seed=seed).abs() + 0.5)
        before = [buffer.double().clone() for buffer in layer.buffers()][:2] or [None, None]
        exact = [to_float64_leaf(each) for each in (x, layer.weight, layer.bias, residual)]
        layer.to(mesh.device_type)
        if self.state is not None:
            distribute_state(layer, mesh, self.state)

        given, others = shard_tensor(self.layout(x), mesh, placements).requires_grad_(), ()
        if self.extras:
            mask.view(len(mask), -1)[::2, 2::3] = False
            others = mask.to(mesh.device_type), residual.to(mesh.device_type).requires_grad_()
        if self.extras == "sharded":
            mask_placements = [R if each == CHANNEL else each for each in placements]
            others = (
                shard_tensor(mask[:, None], mesh, mask_placements),
                shard_tensor(residual, mesh, placements).requires_grad_(),
            )
        y = (self.wrap(layer) if self.wrap else layer)(given, *others)
        self._backward(y, given, shard_tensor(grad, mesh, placements))

        z, *new = compute_definition(kind, exact[0], mask, *before, self.training)
        per_channel = (-1, *[1] * (len(shape) - 2))
        z = z * exact[1].view(per_channel) + exact[2].view(per_channel)
        z = F.silu(z + exact[3]) * mask[:, None] if self.extras else z
        self._backward(z, exact[0], grad.double())

        assert y.placements == tuple(placements)
        assert OLD_DTENSOR or given.grad.placements == y.placements
        assert (y.shape, y.dtype, y.stride()) == (x.shape, dtype, given.stride())
        assert_close(gather_tensor(y), z)
        assert_close(gather_tensor(given.grad), exact[0].grad)
        if self.extras:
            assert_close(gather_tensor(others[1].grad), exact[3].grad)
        for parameter, expected in zip(layer.parameters(), exact[1:3], strict=True):
            if expected.grad is None:  # a bias has no second derivative
                continue
            assert type(parameter.grad) is type(parameter.data)
            assert self.state is None or parameter.grad.placements == parameter.placements
            assert_close(
                gather_tensor(parameter.grad), expected.grad, scale=10
            )  # each rank's is rounded
        for buffer, old, target in zip(layer.buffers(), before, new, strict=False):
            assert_close(gather_tensor(buffer), 0.9 * old + 0.1 * target)
        if kind in ("batch", "ghost", "renorm"):
            assert gather_tensor(layer.num_batches_tracked) == self.training
        self.buffers = [gather_tensor(buffer).tolist() for buffer in layer.buffers()]

    def _backward(self, y, x, grad):
        if not self.second_order:
            return y.backward(grad)
        (first,) = torch.autograd.grad(y, x, grad, create_graph=True)
        return first.backward(first.detach())


def check_all(cases, mesh):
    """Returns the buffers, which must be the same on all ranks."""
    for case in cases:
        case.check(mesh)
    return [case.buffers for case in cases]
