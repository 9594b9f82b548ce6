"""Select portable pickling for running moments, and restore them from what such a pickle holds."""

from typing import Any

from torch import fx, nn

from syncnorm.errors import SyncNormError
from syncnorm.nn.classes import hide_from_fx
from syncnorm.running.buffers import BUFFER_NAMES, is_rounded
from syncnorm.running.formats import decode_moments
from syncnorm.running.moments import RunningMoments
from syncnorm.running.norm import RunningNorm
from syncnorm.running.normalization import NORM_OPTIONS, VECTOR_ATTRIBUTES
from syncnorm.torch_internals.modules import get_child_table, get_tensor_tables
from syncnorm.transports.lookup import StoredGroup


def set_portable(model: nn.Module, portable: bool) -> None:
    """Choose whether the running moments in `model` pickle as PyTorch's own classes.

    The live modules go on updating either way, and so do copies, in other processes too.
    """
    for module in model.modules():
        if isinstance(module, RunningMoments | RunningNorm):
            module._portable = portable


def has_fixed_moments(module: nn.Module) -> bool:
    """Whether `module` is what running moments became in a portable pickle."""
    is_native = type(module) in (nn.Module, nn.Identity)
    return is_native and get_tensor_tables(module)[1].keys() >= set(BUFFER_NAMES)


def restore_running_moments(model: nn.Module) -> None:
    """Turn what a portable pickle holds back into `RunningMoments` and `RunningNorm`, in place."""
    for path, module in model.named_modules():
        if has_fixed_moments(module) and "half_life" not in vars(module):
            raise SyncNormError(
                f"The fixed running moments {path!r} cannot update again, since their portable "
                "pickle has no `half_life`, `feature_dim` or `process_group`. Replace their module "
                "by a new RunningNorm or RunningMoments, and load its `state_dict()` into that."
            )
    for module in list(model.modules()):
        # Only a GraphModule is queried, since the table of a TorchScript module has no `get`.
        moments = (
            get_child_table(module).get("moments") if isinstance(module, fx.GraphModule) else None
        )
        if moments is not None and has_fixed_moments(moments):
            _restore_norm(module, moments)
        elif has_fixed_moments(module):
            _restore_moments(module)


def _restore_norm(module: Any, moments: nn.Module) -> None:
    options = {**vars(moments).get("norm_options", {}), **vars(module)}
    if not options.keys() >= set(NORM_OPTIONS):
        return  # the user's traced module, whose child happens to be named "moments"
    _restore_moments(moments)
    empty = fx.GraphModule(nn.Module(), fx.Graph())
    for name in (vars(empty).keys() - vars(nn.Module()).keys()) | {"inverse"}:
        vars(module).pop(name, None)
    get_child_table(module).pop("inverse", None)
    module.__class__ = RunningNorm
    vars(module).update({name: options[name] for name in NORM_OPTIONS})
    hide_from_fx(module)


def _restore_moments(module: Any) -> None:
    attributes, state = vars(module), module.state_dict()
    for name, attribute in VECTOR_ATTRIBUTES.items():
        if is_rounded(state[name], attributes[attribute]):  # no cast reaches the attributes
            state[name] = attributes[attribute]
    stored = decode_moments(state, "a portable pickle")._replace(
        half_life=attributes["half_life"], feature_dim=attributes["feature_dim"]
    )
    group = None if (ranks := attributes["group_ranks"]) is None else StoredGroup(ranks)
    moments = RunningMoments._create_from_stored(stored, group)
    pickled_state = moments.to(module.running_mean.device).train(module.training).__getstate__()
    attributes.clear()
    module.__class__ = RunningMoments
    module.__setstate__(pickled_state)
