"""What a stored object does, as named tensors and plain values.

A release runs these functions when it writes its fixtures, and the tests run them again on today's
code. So they use the public interface only. They may gain results, but must not change any.
"""

import torch
from torch import nn

import syncnorm


def describe_model(model, x):
    """As loaded, in each mode, after `unfreeze` and after `revert`."""
    results = {"as loaded": _get_settings(model), "state": _clone_state(model)}
    results["eval"] = model.eval()(x).detach()
    results["train"] = _run_training_step(model, x)
    results["unfrozen"] = _run_training_step(syncnorm.unfreeze(model), x)
    model = syncnorm.revert(model)
    results["reverted eval"] = model.eval()(x).detach()
    results["reverted train"] = _run_training_step(model, x)
    results["reverted classes"] = {
        path: type(module).__name__
        for path, module in model.named_modules()
        if not type(module).__module__.startswith("syncnorm")
    }
    return results


def describe_lazy_model(model, x):
    """PyTorch does not pickle the dtype of an uninitialized parameter."""
    return describe_model(model.double(), x)


def describe_model_with_options(model, x):
    """Also the options that 0.2.0 added, which a layer has or lacks according to its kind."""
    names = "ghost_batch", "sync_in_eval", "max_scale", "max_shift", "warmup_steps", "num_groups"
    options = {
        path: _get_attributes(module, *(name for name in names if hasattr(module, name)))
        for path, module in model.named_modules()
    }
    synchronized = {row.path: row.synchronized for row in syncnorm.summary(model)}
    return {"options": options, "synchronized": synchronized} | describe_model(model, x)


def describe_portable_model(model, x):
    """It holds no class of ours, and trains as a converted model again."""
    classes = [type(module).__name__ for module in model.modules()]
    return {"classes": classes} | describe_model(syncnorm.convert(model, warn=False), x)


def describe_portable_running_norm(norm, x):
    results = {"eval": norm.eval()(x), "masked": norm(x, x[:, 0] > 0), "inverse": norm.inverse(x)}
    return results | {"moments": describe_portable_running_moments(norm.moments, x)}


def describe_portable_running_moments(moments, x):
    saved = syncnorm.RunningMoments.from_dict(moments.state_dict())
    names = "count", "mean", "var", "std"
    return {"as loaded": _get_attributes(moments, *names), "state": _get_attributes(saved, *names)}


def _get_running_state(model):
    """The state dict's values under the keys of 0.1.0. Later releases name the buffers anew."""
    state = {}
    for path, module in model.named_modules():
        if isinstance(module, syncnorm.RunningMoments):
            saved = syncnorm.RunningMoments.from_dict(module.state_dict())
            for key in ("count", "skipped", "mean", "var"):
                state[f"{path}.{key}".lstrip(".")] = torch.as_tensor(getattr(saved, key))
    return state


def describe_running_norm(model, x):
    results = {"state": _get_running_state(model), "eval": model.eval()(x)}
    model.train()(x)
    syncnorm.sync_moments(model)
    results["train"] = model(x)
    syncnorm.sync_moments(model)
    results["state after"] = _get_running_state(model)
    results["reverted eval"] = syncnorm.revert(model).eval()(x)
    return results


def describe_running_moments(moments, x):
    names = "count", "skipped", "unsent", "mean", "var", "std", "shape", "half_life"
    results = {"state": _get_running_state(moments), "as loaded": _get_attributes(moments, *names)}
    results["batch"] = _get_attributes(moments.update(x), "count", "mean", "var", "std")
    results["updated"] = _get_attributes(moments, *names)
    return results


def describe_batch_moments(batch, x):
    return _get_attributes(batch, "count", "mean", "var", "std")


def describe_sb3_moments(moments, x):
    results = {"as loaded": _get_attributes(moments, "count", "mean", "var")}
    moments.update(x.numpy())
    return results | {"updated": _get_attributes(moments, "count", "mean", "var")}


def describe_vec_normalize(env, x):
    return {
        "observations": torch.tensor(env.normalize_obs(x.numpy())),
        "rewards": torch.tensor(env.normalize_reward(x[:, 0].numpy())),
        "obs_rms": describe_sb3_moments(env.obs_rms, x),
        "ret_rms": describe_sb3_moments(env.ret_rms, x[:, 0]),
    }


def describe_gymnasium_moments(moments, x):
    return describe_sb3_moments(moments, x) | {"unsent": moments.moments.unsent}


def describe_gymnasium_env(env, x):
    observation, _ = env.reset(seed=0)
    results = {"reset": torch.tensor(observation)}
    observation, reward, *_ = env.step(env.action_space.low)
    return results | {"observation": torch.tensor(observation), "reward": torch.tensor(reward)}


def describe_trl_moments(moments, x):
    names = "count", "mean", "var", "std"
    results = {"as loaded": _get_attributes(moments, *names), "batch": list(moments.update(x))}
    return results | {"updated": _get_attributes(moments, *names)}


def describe_findings(findings, x):
    names = "code", "layer", "problem", "cure", "ranks"
    return {
        "findings": [_get_attributes(finding, *names) for finding in findings],
        "printed": [finding.problem in str(findings) for finding in findings],
    }


def describe_verification(verification, x):
    names = "module", "module_type", "difference", "problem", "cure", "splits", "float64", "notes"
    fields = "split", "kind", "module", "name", "difference", "tolerance", "ok"
    return _get_attributes(verification, *names) | {
        "true": bool(verification),
        "comparisons": [_get_attributes(each, *fields) for each in verification.comparisons],
        "as a dict": verification.to_dict(),
        "verdict": [word for word in ("PASSED", "FAILED") if word in str(verification)],
    }


def describe_verdict(verification, x):
    return describe_verification(verification, x) | _get_attributes(verification, "verdict")


def describe_function(function, x):
    return {"results": list(function(x, scale=x[0]))}


def describe_lightning_monitor(callback, x):
    return _get_attributes(callback, "every", "per_layer", "monitor")


def describe_summary(summary, x):
    names = "path", "type", "synchronized", "reason", "ranks", "rule", "fused", "frozen"
    return {
        "layers": [_get_attributes(layer, *names, "fusion_reason") for layer in summary],
        "as a dict": summary.to_dict(),
        "printed": summary[0].type in str(summary),
    }


def describe_monitor(monitor, x):
    results = {"metrics": monitor.metrics(), "layers": monitor.to_dict()["layers"]}
    return results | {"matters": monitor.advice().matters, "printed": bool(str(monitor))}


def describe_monitor_readings(readings, x):
    layers, advice = readings
    names = "path", "samples", "ranks", "gaps", "biases", "all_ranks_seen", "lag", "waited"
    names += "constant_channels", "skipped_updates", "last_rank"
    return {
        "layers": [_get_attributes(layer, *names) for layer in layers],
        "advice": _get_attributes(advice, "matters", "subgroup", "sentences"),
    }


def describe_even_batches(batches, x):
    results = {"as loaded": _get_attributes(batches, "count", "total", "weight", "repeated")}
    return results | {"epoch": [list(pair) for pair in batches.weighted()]}


def describe_lightning_plugin(plugin, x):
    model = plugin.apply(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).double())
    results = {"options": _get_attributes(plugin, "group_size", "fuse", "statistics")}
    results |= {"applied": _get_settings(model), "train": _run_training_step(model, x)}
    return results | {"reverted": [type(module).__name__ for module in plugin.revert(model)]}


def _run_training_step(model, x):
    model.train().zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    (y * torch.arange(y.numel(), dtype=y.dtype).sin().view(y.shape)).sum().backward()
    return {
        "output": y.detach(),
        "input gradient": x.grad,
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "state": _clone_state(model),
    }


def _get_settings(model):
    return {
        path: _get_attributes(module, "training", "activation", "statistics", "eps", "momentum")
        for path, module in model.named_modules()
        if isinstance(module, syncnorm.SyncBatchNorm)
    }


def _clone_state(model):
    state = model.state_dict().items()
    return {key: value.clone() for key, value in state if not nn.parameter.is_lazy(value)}


def _get_attributes(holder, *names):
    values = {name: getattr(holder, name) for name in names}
    return {
        name: torch.tensor(value.tolist(), dtype=torch.float64) if hasattr(value, "ndim") else value
        for name, value in values.items()
    }
