"""Store what a release pickles, what those objects compute, and its public interface.

Run it once for each release, from the root of this repository, with that release's source first on
the path. Add a case below for each new kind of pickle beforehand. Never rewrite an older directory.

    git worktree add ../release TAG
    PYTHONPATH=../release/src python -m tests.release.write_fixtures VERSION
    PYTHONPATH=../release/src python -m tests.release.files VERSION
"""

import functools
import io
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import torch
import torch.distributed as dist
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import syncnorm
from syncnorm import SyncBatchNorm, convert, freeze, revert
from syncnorm.integrations import lightning, sb3, trl
from syncnorm.integrations.gymnasium import synchronize
from tests.release import behavior, interface, user_classes

DOCS = interface.SOURCE.parents[1] / "docs"
OUTPUT_DIRECTORY = Path(__file__).parent / "stored" / sys.argv[1]


def create_images():
    return torch.randn(6, 3, 2, 2, dtype=torch.float64) * 2 + 1


def create_vectors():
    return torch.randn(6, 3, dtype=torch.float64) * 2 + 1


def create_trained_model(*layers):
    """A model whose parameters and statistics are not the initial ones."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), *layers).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model(create_images())
    return model


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def create_models():
    def create_plain_model():
        return create_trained_model(
            nn.BatchNorm2d(3), nn.LeakyReLU(0.2), nn.BatchNorm2d(3, momentum=None)
        )

    yield "converted", convert(create_plain_model())
    yield "converted-eval", convert(create_plain_model().eval(), statistics="detached")
    yield (
        "converted-untracked",
        convert(create_trained_model(nn.BatchNorm2d(3, 1e-3, 0.1, False, False))),
    )
    yield "converted-torch-sync", convert(create_trained_model(nn.SyncBatchNorm(3)))
    yield (
        "converted-torch-sync-subclass",
        convert(create_trained_model(user_classes.TorchSyncSubclass(3))),
    )
    yield "converted-own-forward", convert(create_trained_model(user_classes.NormThenTanh(3)))
    yield "converted-timm", convert(create_trained_model(BatchNormAct2d(3)))
    yield "fused-sequential", convert(create_plain_model(), fuse=True)
    yield (
        "fused-timm",
        convert(create_trained_model(BatchNormAct2d(3, act_layer=nn.SiLU)), fuse=True),
    )
    yield "frozen-converted", freeze(convert(create_plain_model(), fuse=True))
    partly_fixed = create_plain_model()
    partly_fixed[1].bias.requires_grad = False
    yield "frozen-plain", freeze(partly_fixed)
    yield "built", create_trained_model(SyncBatchNorm(3, bias=False))
    leaky = SyncBatchNorm(3, activation=nn.LeakyReLU(0.3), statistics="detached")
    neighbor = SyncBatchNorm(3, activation="hardswish", statistics="neighbor")
    yield "built-activation-rule", create_trained_model(leaky, neighbor)
    yield "built-subclass", create_trained_model(user_classes.SyncnormSubclass(3))
    masked = create_trained_model(user_classes.MaskedResidual(SyncBatchNorm(3)))
    yield "built-mask-residual", save_and_load(masked)
    yield "plain-batch-norm", revert(masked.append(SyncBatchNorm(3, activation="silu").double()))
    yield "data-parallel", syncnorm.DataParallel(create_plain_model(), ["cpu", "cpu"])


def create_models_with_group():
    """Saved by rank 0 of four, whose layers pool over ranks 0 and 1."""
    stock, native = (
        create_trained_model(nn.BatchNorm2d(3), nn.ReLU()),
        create_trained_model(nn.SyncBatchNorm(3)),
    )
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    native[1].process_group = group = dist.new_group([0, 1])
    stock, native = save_and_load(convert(stock, group)), save_and_load(convert(native))
    dist.destroy_process_group()
    yield "group", stock
    yield "group-torch-sync", save_and_load(native)
    yield "group-reverted", revert(native)


def create_running_statistics():
    moments = syncnorm.RunningMoments(3, half_life=10)
    yield "batch-moments", moments.update(create_vectors()), behavior.describe_batch_moments
    moments.update(create_vectors(), sync=False)
    yield "running-moments", moments, behavior.describe_running_moments
    options = {"eps": 1e-3, "clip": 1.5, "center": False, "sync": False, "half_life": 20}
    for name, keywords in (("running-norm", {}), ("running-norm-options", options)):
        model = nn.Sequential(syncnorm.RunningNorm(3, **keywords), nn.Tanh())
        model(create_vectors())
        syncnorm.sync_moments(model)
        yield name, model, behavior.describe_running_norm

    env = sb3.synchronize(VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")])))
    env.obs_rms.update(create_vectors().numpy())
    env.ret_rms.update(create_vectors()[:, 0].numpy())
    yield "sb3-moments", env.obs_rms, behavior.describe_sb3_moments
    yield "sb3-vec-normalize", env, behavior.describe_vec_normalize
    rewards = trl.RunningMoments(SimpleNamespace(use_distributed=False, num_processes=1))
    rewards.update(create_vectors())
    yield "trl-moments", rewards, behavior.describe_trl_moments


def create_models_with_options():
    """The layers and options that 0.2.0 added."""

    def create_plain_model():
        return create_trained_model(nn.BatchNorm2d(3), nn.ReLU())

    renorm = {"max_scale": 1.5, "max_shift": 0.5, "warmup_steps": 1, "activation": "relu"}
    yield "built-renorm", create_trained_model(syncnorm.SyncBatchRenorm(3, **renorm))
    yield "built-renorm-subclass", create_trained_model(user_classes.RenormSubclass(3))
    yield "built-group-norm", create_trained_model(syncnorm.SyncGroupNorm(1, 3, activation="silu"))
    tracking = syncnorm.SyncInstanceNorm(3, affine=True, track_running_stats=True)
    yield "built-instance-norm", create_trained_model(tracking, syncnorm.SyncInstanceNorm(3))
    yield "built-ghost", create_trained_model(SyncBatchNorm(3, ghost_batch=2))
    yield "converted-ghost", convert(create_plain_model(), ghost_batch=3)
    untracked = create_trained_model(nn.BatchNorm2d(3, track_running_stats=False))
    yield "converted-sync-in-eval", convert(untracked, sync_in_eval=True)
    listed = user_classes.FunctionalNorm
    yield "listed", convert(create_trained_model(listed(3)), also=[listed])
    yield "listed-options", convert(create_trained_model(listed(3)), also=[listed], ghost_batch=2)
    with_activations = syncnorm.SyncGroupNorm(1, 3, activation="relu"), tracking
    yield "reverted-sample-norms", revert(save_and_load(create_trained_model(*with_activations)))
    with syncnorm.patch():
        patched = create_trained_model(nn.SyncBatchNorm(3))
    yield "patched", patched
    model = convert(create_plain_model())
    with syncnorm.masked(model, torch.arange(6) < 4), syncnorm.accumulating(model):
        model(create_images())
        model = save_and_load(model)
    yield "saved-inside-blocks", model


def create_models_with_sample_group():
    """Saved by the only rank of a group, so that any process can load and run it."""
    model = create_trained_model(nn.GroupNorm(1, 3), nn.InstanceNorm2d(3, affine=True))
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    model = save_and_load(convert(model, sample_group=dist.group.WORLD))
    dist.destroy_process_group()
    for layer in model[1:]:
        layer.process_group = None
    yield "converted-sample-norms", model


def create_portable_models():
    own = SyncBatchNorm(3, activation="relu"), syncnorm.SyncGroupNorm(1, 3)
    for name, model in {
        "portable-fused": create_trained_model(nn.BatchNorm2d(3), nn.ReLU(), BatchNormAct2d(3)),
        "portable-built": create_trained_model(*own, syncnorm.SyncBatchRenorm(3)),
    }.items():
        yield (
            name,
            convert(model, fuse=True, portable=True),
            behavior.describe_portable_model,
            create_images(),
        )
    norm, moments = syncnorm.RunningNorm(3, clip=1.5), syncnorm.RunningMoments(3)
    norm(create_vectors())
    moments.update(create_vectors())
    yield (
        "portable-running-norm",
        revert(norm.eval()),
        behavior.describe_portable_running_norm,
        create_vectors(),
    )
    yield "portable-moments", revert(moments), behavior.describe_portable_running_moments, None


def create_running_statistics_with_options():
    with_nans = (
        create_vectors()
        .index_fill(0, torch.tensor([1]), torch.nan)
        .where(create_vectors() > 0, 2.0)
    )
    moments = syncnorm.RunningMoments(3, per_feature=True, half_life=7)
    yield (
        "batch-moments-per-feature",
        moments.update(with_nans),
        behavior.describe_batch_moments,
        None,
    )
    yield "running-moments-per-feature", moments, behavior.describe_running_moments, with_nans
    for name, norm, x in (
        ("running-norm-images", syncnorm.RunningNorm(3, feature_dim=1), create_images()),
        ("running-norm-subclass", user_classes.RunningNormSubclass(3), create_vectors()),
        ("running-norm-shared", syncnorm.RunningNorm(3).share_memory(), create_vectors()),
    ):
        norm(x + 1)
        yield name, nn.Sequential(norm), behavior.describe_running_norm, x

    pendulum = functools.partial(gymnasium.make, "Pendulum-v1", disable_env_checker=True)
    wrappers = gymnasium.wrappers
    single = wrappers.NormalizeReward(wrappers.NormalizeObservation(pendulum()))
    vector = wrappers.vector.NormalizeObservation(gymnasium.vector.SyncVectorEnv([pendulum] * 2))
    for name, env in (("single", single), ("vector", wrappers.vector.NormalizeReward(vector))):
        behavior.describe_gymnasium_env(synchronize(env), None)
        moments = env.env.obs_rms
        yield (
            f"gymnasium-{name}-moments",
            moments,
            behavior.describe_gymnasium_moments,
            create_vectors(),
        )
    yield "gymnasium-single", single, behavior.describe_gymnasium_env, None
    yield "gymnasium-vector", env, behavior.describe_gymnasium_env, None
    env = sb3.synchronize(VecNormalize(DummyVecEnv([pendulum])), portable=True)
    env.obs_rms.update(create_vectors().numpy())
    yield "sb3-portable", env, behavior.describe_vec_normalize, create_vectors()


def create_tool_results():
    plain = create_trained_model(nn.BatchNorm2d(3), nn.ReLU(), nn.GroupNorm(1, 3))
    yield (
        "verification-failed",
        syncnorm.verify(plain, create_images()),
        behavior.describe_verification,
    )
    model = convert(save_and_load(plain), fuse=True)
    yield (
        "verification-passed",
        syncnorm.verify(model, create_images()),
        behavior.describe_verification,
    )
    yield "summary", syncnorm.summary(nn.Sequential(model, plain)), behavior.describe_summary
    with syncnorm.monitor(model, every=1) as monitor:
        model(create_images())
    yield "monitor", monitor, behavior.describe_monitor
    yield (
        "monitor-readings",
        (monitor.layers(), monitor.advice()),
        behavior.describe_monitor_readings,
    )
    for name, repeat in (("even-batches", False), ("even-batches-repeat", True)):
        batches = syncnorm.even_batches([create_vectors(), create_vectors()[:2]], repeat=repeat)
        list(batches)
        yield name, batches, behavior.describe_even_batches


def create_whole_batch_cases():
    """The pickles that 0.3.0 added."""
    centering = user_classes.BatchCentering
    for name, classes in {
        "whole-batch-module": [centering],
        "whole-batch-options": {centering: {"dim": 0, "shared": ["scale"]}},
    }.items():
        model = convert(create_trained_model(centering()), whole_batch=classes, sync_in_eval=True)
        yield name, model, behavior.describe_model_with_options, create_images()
    model = convert(create_trained_model(centering()), whole_batch=[centering], portable=True)
    yield "whole-batch-portable", model, behavior.describe_portable_model, create_images()
    wrapped = syncnorm.whole_batch(create_trained_model(centering()), name="centering")
    yield "whole-batch-wrapper", wrapped, behavior.describe_model, create_images()
    wrapped = syncnorm.whole_batch(user_classes.center_batch, keep=[1], shared=["scale"])
    yield "whole-batch-function", wrapped, behavior.describe_function, create_images()
    norm = syncnorm.SyncGroupNorm(1, 3).double()
    result = syncnorm.verify(norm, create_images())
    yield "verification-inconclusive", result, behavior.describe_verdict, None
    callback = lightning.LightningMonitor(every=3, per_layer=True)
    yield "lightning-monitor", callback, behavior.describe_lightning_monitor, None


def create_cases():
    """Each case's name, its object, the function that describes it, and that function's input."""
    for name, model in (*create_models(), *create_models_with_group()):
        yield name, model, behavior.describe_model, create_images()
    lazy = convert(nn.Sequential(nn.LazyBatchNorm2d()))
    yield "converted-lazy", lazy, behavior.describe_lazy_model, create_images()
    for name, stored, describe in create_running_statistics():
        yield name, stored, describe, create_vectors()
    broken = create_trained_model(nn.SyncBatchNorm(3))
    broken[1].running_var.fill_(-1)
    yield "findings", syncnorm.check(broken), behavior.describe_findings, None
    plugin = lightning.SyncNorm("host", fuse=True, statistics="detached")
    yield "lightning-plugin", plugin, behavior.describe_lightning_plugin, create_images()
    for name, model in (*create_models_with_options(), *create_models_with_sample_group()):
        yield name, model, behavior.describe_model_with_options, create_images()
    yield from create_portable_models()
    yield from create_running_statistics_with_options()
    for name, stored, describe in create_tool_results():
        yield name, stored, describe, None
    yield from create_whole_batch_cases()


def describe_public_interface():
    manual = "\n".join(page.read_text() for page in DOCS.glob("*.md"))
    documented = re.findall(r"^::: (\S+)", manual, re.MULTILINE)
    names = {*(f"syncnorm.{name}" for name in syncnorm.__all__), *documented, *interface.EXAMPLES}
    if "syncnorm.functional" in names:
        names.remove("syncnorm.functional")
        names.update(f"syncnorm.functional.{name}" for name in syncnorm.functional.__all__)
    commands = re.findall(r"\{(\S+)\} \.\.\.", interface.run_command("--help")[1])[0].split(",")
    constants = interface.get_string_constants()
    in_tables = re.findall(r"^\| `([a-z-]+)` \|", (DOCS / "diagnosis.md").read_text(), re.MULTILINE)
    return {
        "all": syncnorm.__all__,
        "names": {name: interface.describe_name(name) for name in sorted(names)},
        "flags": {command: interface.get_flags(*command.split()) for command in ("", *commands)},
        "doctor keys": interface.get_doctor_keys(),
        "finding codes": sorted(
            code for code in constants.intersection(in_tables) if code[0] != "-"
        ),
        "variables": sorted(c for c in constants if re.fullmatch(r"SYNCNORM_[A-Z_]+", c)),
    }


def main():
    print(f"Writing {OUTPUT_DIRECTORY} with {syncnorm.__file__}")
    OUTPUT_DIRECTORY.mkdir(parents=True)
    torch.manual_seed(0)
    expected = {}
    for name, stored, describe, x in create_cases():
        torch.save(stored, OUTPUT_DIRECTORY / f"{name}.pt")
        results = describe(torch.load(OUTPUT_DIRECTORY / f"{name}.pt", weights_only=False), x)
        expected[name] = {"function": describe.__name__, "input": x, "results": results}
    torch.save(expected, OUTPUT_DIRECTORY / "expected.pt")
    (OUTPUT_DIRECTORY / "interface.json").write_text(
        json.dumps(describe_public_interface(), indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
