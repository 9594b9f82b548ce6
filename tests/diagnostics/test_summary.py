import json

import torchvision
from torch import nn

import syncnorm
from syncnorm import convert, summary
from syncnorm.transports.lookup import StoredGroup
from tests.diagnostics.modules import LocalMeanSubtraction
from tests.support.networks import create_network, wrap_in_ddp


def test_every_kind_of_module_has_its_answer():
    model = nn.Sequential(
        convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), fuse=True),
        convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), statistics="neighbor"),
        syncnorm.SyncBatchNorm(2, ghost_batch=4, activation="silu"),
        syncnorm.SyncBatchRenorm(2),
        syncnorm.SyncGroupNorm(1, 2).eval(),
        syncnorm.RunningNorm(2),
        nn.Linear(2, 2),
    )
    assert [(each.path, each.synchronized, each.rule, each.fused) for each in summary(model)] == [
        ("0.0", True, "pooled", "relu"),
        ("1.0", True, "neighbor", None),
        ("2", True, "pooled, ghost_batch=4", "silu"),
        ("3", True, "pooled", None),
        ("4", True, "within each sample", None),
        ("5.moments", True, "pooled", None),
    ]
    assert "fuse=True" in summary(model)[1].fusion_reason
    assert json.loads(json.dumps(summary(model).to_dict()))["2"]["fused"] == "silu"
    model[0][1].register_forward_hook(lambda *arguments: None)
    assert "hook" in summary(model)[0].fusion_reason


def test_unsynchronized_module_has_a_reason():
    reasons = {
        nn.BatchNorm1d(2): "not converted",
        nn.SyncBatchNorm(2): "PyTorch's",
        syncnorm.freeze(nn.BatchNorm1d(2)): "frozen",
        torchvision.ops.FrozenBatchNorm2d(2): "fixed",
        syncnorm.SyncBatchNorm(2).eval(): "eval mode",
        nn.GroupNorm(1, 2): "sample_group=",
        nn.LayerNorm(2): "each sample by itself",
        LocalMeanSubtraction(2): "var_mean",
    }
    layers = summary(nn.Sequential(*reasons))
    assert len(layers) == len(reasons)
    for layer, text in zip(layers, reasons.values(), strict=True):
        assert (layer.synchronized, layer.ranks) == (False, ())
        assert text in layer.reason
        assert layer.reason in " ".join(str(layers).split())
    assert [layer.path for layer in layers if layer.frozen] == ["2", "3"]


def test_repeated_blocks_fold_and_an_exception_stands_out():
    def blocks():
        return nn.Sequential(*(nn.ModuleDict({"bn1": nn.BatchNorm1d(2)}) for _ in range(20)))

    model = convert(nn.ModuleDict({"stage1": blocks(), "stage2": blocks()}))
    syncnorm.revert(model.stage2[7])
    rows = [line.split()[:4] for line in str(summary(model)).splitlines() if "stage" in line]
    assert rows == [
        ["stage*.*.bn1", "39", "SyncBatchNorm1d", "yes"],
        ["stage2.7.bn1", "1", "BatchNorm1d", "NO"],
    ]
    assert str(summary(model)).startswith("Synchronized: 39 of 40 normalizing modules.")


def test_one_rank_of_a_job_sees_its_groups(ranks):
    def run_rank(rank):
        model = convert(create_network())
        wrapper = wrap_in_ddp(nn.Sequential(model, syncnorm.SyncBatchNorm(2)))
        wrapper.module[1].process_group = StoredGroup((0, 5))
        if rank == 1:
            with syncnorm.local(model[5]):
                return [(each.path, each.ranks, each.reason[:18]) for each in summary(wrapper)]

    assert ranks.run(2, run_rank)[1] == [
        ("0.1", (0, 1), ""),
        ("0.5", (), "It is inside `sync"),
        ("1", (), "It cannot exchange"),
    ]


def test_names_are_escaped_and_an_empty_summary_says_so():
    layers = summary(nn.ModuleDict({"<b>\n": nn.LayerNorm(2)}))
    assert "&lt;b&gt;\\n" in layers._repr_html_()
    assert "<b>\\n" in str(layers)
    assert str(summary(nn.ReLU())).startswith("No normalizing module")


def test_nothing_is_synchronized_between_the_replicas_of_pytorchs_data_parallel():
    wrapper = nn.DataParallel(syncnorm.SyncBatchNorm(2))
    wrapper.device_ids = [0]
    assert summary(wrapper)[0].synchronized
    wrapper.device_ids = [0, 1]
    (layer,) = summary(wrapper)
    assert (layer.synchronized, "syncnorm.DataParallel" in layer.reason) == (False, True)


def test_norms_that_need_nothing_are_no_failure():
    model = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(2), nn.LayerNorm(2), nn.LayerNorm(2))
    assert str(summary(model)).startswith(
        "Nothing needs synchronizing in 3 normalizing modules (1 frozen, 2 per sample)."
    )
    model.extend([syncnorm.SyncBatchNorm(2), syncnorm.freeze(nn.BatchNorm1d(2)), nn.BatchNorm1d(2)])
    assert summary(model).headline() == (
        "Synchronized: 1 of 2 normalizing modules. Not needed for 4 more (2 frozen, 2 per sample)."
    )


def test_block_that_is_named_after_a_norm_is_none():
    class NoLayerNormConvLayer(nn.Sequential):
        pass

    class LlamaRMSNorm(nn.Module):
        pass

    model = nn.Sequential(NoLayerNormConvLayer(nn.Conv1d(1, 1, 1)), LlamaRMSNorm())
    assert [layer.path for layer in summary(model)] == ["1"]


def test_fusion_is_mentioned_only_if_it_was_asked_for():
    model = convert(create_network())
    assert "fus" not in str(summary(model)).lower()
    assert "no process group" in str(summary(model))
    text = str(summary(convert(model, fuse=True)))
    assert "relu" in text and "Fusion needs" in text
    assert "Fusion needs" in str(summary(convert(nn.BatchNorm1d(2), fuse=True)))
