import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import check
from syncnorm.transports.lookup import StoredGroup
from tests.diagnostics import modules
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    wrap_in_ddp,
)
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads


def get_codes(findings):
    return sorted((finding.code, finding.layer) for finding in findings)


def get_both_norm_findings(code):
    return [(code, "1"), (code, "5")]


def check_on_two_ranks(create):
    first, second = run_on_threads(2, lambda rank, group: check(create(rank, group), group))
    assert first == second
    return first


def test_correct_model_has_no_findings():
    def create(rank, group):
        model = syncnorm.convert(nn.Sequential(create_network(), syncnorm.RunningNorm(4)), group)
        model(create_images(rank, [3 + rank])[0])
        return model

    assert check_on_two_ranks(create) == []
    assert str(check(create_network())).startswith(
        "No problems found. `check` does not run the model"
    )
    assert "<code>syncnorm.verify(model, batch)</code>" in check(create_network())._repr_html_()
    assert (
        check(nn.LazyBatchNorm1d()) == check(create_network().to("meta")) == check(nn.ReLU()) == []
    )


def test_plain_layers_count_only_while_they_train():
    assert get_codes(
        check_on_two_ranks(lambda rank, group: create_network())
    ) == get_both_norm_findings("plain-batch-norm")
    assert check_on_two_ranks(lambda rank, group: create_network().eval()) == []
    assert check_on_two_ranks(lambda rank, group: syncnorm.freeze(create_network()).train()) == []


def test_plain_layer_that_convert_would_refuse_gets_its_own_cure():
    layer = nn.BatchNorm1d(2)
    layer.forward = lambda x: x
    (finding,) = check_on_two_ranks(lambda rank, group: layer)
    assert "replaced on the instance" in finding.cure


def test_layers_that_the_converter_of_pytorch_replaced():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(syncnorm.convert(create_network(), fuse=True))
    findings = check(model)
    assert get_codes(findings) == get_both_norm_findings("torch-sync-batch-norm")
    assert (model.eval()[:3](create_images(0, [4])[0]) >= 0).all()  # the fused ReLU still runs
    assert "no longer runs" not in str(findings)
    assert check(syncnorm.convert(nn.SyncBatchNorm(2))) == []


def test_device_mismatch_is_reported():
    model = create_network()
    model[1].to("meta")
    model[5].running_var = model[5].running_var.to("meta")
    stray, spread = check(model)
    assert get_codes([stray, spread]) == get_both_norm_findings("device-mismatch")
    assert "on meta, and its neighbors are on cpu" in stray.problem
    assert "spread over cpu and meta" in spread.problem

    spanning = create_network()
    spanning[1:].to("meta")
    assert check(spanning) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("running_mean", torch.nan), ("running_var", torch.inf), ("running_var", -1)],
)
def test_corrupted_statistics_on_one_rank_are_reported_to_all(name, value):
    def create(rank, group):
        model = syncnorm.convert(create_network(), group)
        if rank == 1:
            getattr(model[5], name)[2] = value
        return model

    assert [(f.code, f.layer, f.ranks) for f in check_on_two_ranks(create)] == [
        ("non-finite-statistics", "5", (1,)),
        ("statistics-differ", "5", (0, 1)),
    ]


def test_running_moments_that_differ():
    def create(rank, group):
        moments = syncnorm.RunningMoments()
        moments.update([rank, 5.0])
        return syncnorm.convert(moments, group)

    assert get_codes(check_on_two_ranks(create)) == [("statistics-differ", "")]


def test_neighbor_rule_and_other_models_on_other_ranks_are_not_reported():
    def create_neighbor_model(rank, group):
        model = syncnorm.convert(create_network(), group, statistics="neighbor")
        model(create_images(rank, [3])[0])
        return model

    def create_stage(rank, group):
        return nn.ModuleDict({f"stage{rank}": syncnorm.SyncBatchNorm(2 + rank)})

    assert check_on_two_ranks(create_neighbor_model) == check_on_two_ranks(create_stage) == []


def test_group_that_does_not_exist(ranks):
    def run_rank(rank):
        return check(syncnorm.SyncBatchNorm(2, process_group=StoredGroup((0, 5))))

    (finding,), _ = ranks.run(2, run_rank)
    assert finding.code == "unusable-group"
    assert "ranks 0, 5" in finding.problem
    assert "process_group=" in finding.cure


def test_data_parallel_of_pytorch():
    wrapper = nn.DataParallel(syncnorm.convert(create_network()), device_ids=None)
    wrapper.device_ids = [0, 1]
    assert get_codes(check(wrapper)) == get_both_norm_findings("torch-data-parallel")


def test_all_at_once_under_ddp_and_every_cure_works(ranks, route):
    def run_rank(rank):
        model = create_network()
        wrapper = wrap_in_ddp(model)
        model(create_images(rank, [4])[0])
        before = clone_state(model)
        found = [check(wrapper)]
        assert_identical(clone_state(model), before)
        syncnorm.convert(syncnorm.merge_running_stats(model))
        return [*found, check(wrapper)]

    first, second = ranks.run(2, run_rank, env=route)
    assert first == second
    hangs = [("buffer-broadcast-hangs", "")]
    per_layer = ("buffer-broadcast-overwrites", "plain-batch-norm", "statistics-differ")
    assert list(map(get_codes, first)) == [
        hangs + [f for c in per_layer for f in get_both_norm_findings(c)],
        [],
    ]
    assert (
        "[plain-batch-norm] '1', '5' on ranks 0, 1\n"
        "  It is not converted, so it trains on each rank's own batch.\n"
        "  Cure: Call `syncnorm.convert(model)`.\n"
    ) in str(first[0])


def test_converting_and_then_plain_ddp_gets_no_finding(ranks):
    def run_rank(rank):
        wrapper = wrap_in_ddp(syncnorm.convert(create_network()))
        optimizer, before = torch.optim.SGD(wrapper.parameters(), lr=0.1), check(wrapper)
        (
            wrapper(create_images(rank, [3 + rank])[0]) * create_random_tensor(3 + rank, 4)
        ).sum().backward()
        optimizer.step()
        return before + check(wrapper)

    assert ranks.run(2, run_rank) == [[], []]


def test_buffer_broadcast_by_rule_and_ignore_list(ranks):
    def run_rank(rank):
        model = syncnorm.convert(create_network(), statistics="neighbor")
        found = [check(wrap_in_ddp(model))]
        model._ddp_params_and_buffers_to_ignore = [name for name, _ in model.named_buffers()]
        return [*found, check(wrap_in_ddp(model))]

    (overwritten, ignored), _ = ranks.run(2, run_rank)
    assert get_codes(overwritten)[1:] == get_both_norm_findings("buffer-broadcast-overwrites")
    assert ignored == []


def test_single_rank_checks_without_collectives():
    def run_rank(rank, group):
        model = nn.Sequential(syncnorm.SyncBatchNorm(2), nn.BatchNorm1d(2))
        if rank == 0:
            with syncnorm.local(model):
                inside = check(model, group)
            assert check(model, group, across_ranks=False) == inside
            assert (get_codes(inside), group.sequence_number) == ([("plain-batch-norm", "1")], 0)

    run_on_threads(2, run_rank)


def test_long_report_stays_short():
    findings = check(nn.Sequential(*(nn.SyncBatchNorm(2) for _ in range(50))))
    assert len(findings) == 50
    assert str(findings).startswith("[torch-sync-batch-norm] '0', '1', '2', '3' and 46 more\n")
    assert str(findings).count("\n") == str(findings[7]).count("\n") == 2


@pytest.mark.parametrize("at_a_prompt", [False, True])
@pytest.mark.parametrize(
    ("name", "cure"),
    [("CallsTheFunction", "also=[CallsTheFunction]"), ("LocalMeanSubtraction", "var_mean")],
)
def test_modules_that_compute_batch_statistics_themselves(name, cure, at_a_prompt):
    classes = vars(modules)
    if at_a_prompt:  # where the source cannot be read
        exec(inspect.getsource(modules), classes := {"__name__": "prompt"})
    model = syncnorm.convert(modules.wrap_between_norms(classes[name](4)))
    (finding,) = check(model)
    assert (finding.code, finding.layer) == ("own-statistics", "3.0")
    assert cure in finding.cure
    assert check(model.eval()) == []


def test_modules_that_only_look_like_that():
    from timm import layers
    from torchvision.ops import FrozenBatchNorm2d

    harmless = [layers.StdConv2d(2, 2, 1), layers.EvoNorm2dS0(32), layers.LayerNorm2d(2)]
    harmless += [FrozenBatchNorm2d(2), modules.ChannelsFirstLayerNorm(), nn.InstanceNorm1d(2)]
    assert check(nn.Sequential(*harmless)) == []
    assert get_codes(check(layers.EvoNorm2dB0(2))) == [("own-statistics", "")]


def test_parent_that_updates_the_statistics_of_its_child_is_blamed():
    def create(rank, group):
        model = syncnorm.convert(nn.Sequential(modules.UsesItsChildsTensors(3)), group)
        model(create_random_tensor(4, 3, seed=rank).float())
        return model

    own, differ = check_on_two_ranks(create)
    assert get_codes([own, differ]) == [("own-statistics", "0"), ("statistics-differ", "0.norm")]
    assert "calls `F.batch_norm` itself" in own.problem
    assert "other code updates them" in differ.cure


def test_layer_that_keeps_skipping_warns_once_and_is_reported(kernels):
    model = nn.Sequential(syncnorm.SyncBatchNorm(2))
    good = create_random_tensor(4, 2).float()
    bad = good * torch.tensor([1, torch.nan])
    for x in [good, good, bad] * 15:
        model(x)
    assert check(model) == []
    with pytest.warns(syncnorm.SyncNormWarning, match="'0': most of its recent batches") as seen:
        for _ in range(9):
            model(bad)
    assert len(seen) == 1
    for _ in range(5):
        model(bad)
    assert get_codes(check(model)) == [("updates-skipped", "0")]
    for _ in range(15):
        model(good)
    assert check(model) == []


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_warning_makes_no_accelerator_wait(device_ranks, compiled):
    def run_rank(rank, device):
        from tests import emulator

        model = nn.Sequential(syncnorm.SyncBatchNorm(2)).to(device)
        if compiled:
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        good, bad = (
            create_random_tensor(4, 2).float().to(device),
            torch.full((4, 2), torch.nan).to(device),
        )
        for x in [good, good, bad] * 10:
            model(x)
        before = check(model)
        with emulator.count_calls() as counts, pytest.warns(syncnorm.SyncNormWarning) as seen:
            for _ in range(24):
                model(bad)
        return before, len(seen), counts.host_waits.total(), get_codes(check(model))

    assert (
        device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": "aten"})
        == [([], 1, 0, [("updates-skipped", "0")])] * 2
    )


def test_other_norms_have_no_findings():
    def create(rank, group):
        options = {"process_group": group, "dtype": torch.float64}
        model = nn.Sequential(
            syncnorm.SyncGroupNorm(1, 2, **options),
            syncnorm.SyncInstanceNorm(2, track_running_stats=True, **options),
            syncnorm.SyncBatchRenorm(2, **options),
            syncnorm.SyncBatchNorm(2, ghost_batch=2, **options),
        )
        model(create_images(rank, [3])[0])
        return model

    assert check_on_two_ranks(create) == []


@pytest.mark.parametrize(
    ("name", "is_renorm"),
    [("BatchRenorm1d", True), ("BatchReNorm", True), ("FeatureNorm", False), ("PreNorm", False)],
)
def test_only_a_renorm_is_told_to_become_one(name, is_renorm):
    (finding,) = check(type(name, (modules.LocalMeanSubtraction,), {})(2))
    assert ("SyncBatchRenorm" in finding.cure) == is_renorm


class ActNorm(nn.Module):
    """It takes its parameter from the first batch."""

    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(2).double()), False

    def forward(self, x):
        if not self.ready:
            self.shift.data, self.ready = -x.detach().sum(0) / len(x), True
        return x + self.shift


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.zeros(2).double())

    def forward(self, x):
        self.codes.lerp_(x.detach().amax(0), 0.1)
        return x


def test_state_that_each_rank_takes_from_its_own_data(ranks):
    def run_rank(rank):
        wrapper = wrap_in_ddp(nn.Sequential(nn.Linear(2, 2).double(), ActNorm(), Codebook()))
        before = check(wrapper)
        wrapper(create_random_tensor(3, 2, seed=rank)).sum().backward()
        return before, check(wrapper)

    before, (actnorm, codebook) = ranks.run(2, run_rank)[0]
    assert before == []
    assert get_codes([actnorm, codebook]) == [("buffers-differ", "2"), ("parameters-differ", "1")]
    assert "whole_batch=[ActNorm]" in actnorm.cure and "whole_batch=[Codebook]" in codebook.cure


def test_cure_for_such_state_works_and_summary_shows_it(ranks):
    def run_rank(rank):
        inner = nn.Sequential(Codebook(), modules.LocalMeanSubtraction(2).double())
        model = nn.Sequential(ActNorm(), modules.Lambda(inner))
        wrapper = wrap_in_ddp(syncnorm.convert(model, whole_batch=[ActNorm, modules.Lambda]))
        wrapper(create_random_tensor(3 + rank, 2, seed=rank)).sum().backward()
        return check(wrapper), [(x.path, x.synchronized, x.rule) for x in syncnorm.summary(wrapper)]

    listed = [("0", True, "whole batch"), ("1", True, "whole batch")]
    assert ranks.run(2, run_rank) == [([], listed)] * 2


def test_running_moments_from_a_portable_pickle_must_be_converted_to_train():
    stored = pickle.dumps(syncnorm.revert(nn.Sequential(syncnorm.RunningNorm(2)).eval()))
    model = pickle.loads(stored)
    assert check(model) == []
    model.train()
    assert get_codes(check(model)) == [("fixed-moments", "0.moments")]
    assert check(syncnorm.convert(model)) == []


def test_training_without_ddp():
    def create(rank, group):
        model = syncnorm.convert(create_network(), group)
        (
            model(create_images(rank, [3])[0]) * create_random_tensor(3, 4, seed=rank)
        ).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
        return model

    findings = check_on_two_ranks(create)
    assert get_codes(findings) == [("parameters-differ", path) for path in "0145"]
    assert str(findings).count("Wrap the model in DistributedDataParallel") == 1


@pytest.mark.parametrize(
    "create",
    [
        lambda value: torch.tensor(value, dtype=torch.bfloat16),
        lambda value: torch.tensor([value > 1, True]),
        lambda value: torch.tensor([[value, 0], [0, 1]]).to_sparse(),
        lambda value: torch.tensor([value * 1j]).conj(),
        lambda value: torch.tensor([value]).expand(3, 2).T,
        lambda value: torch.tensor([value, torch.nan]),
    ],
)
def test_buffers_of_every_kind_are_compared(create):
    def create_module_with(value):
        module = nn.Module()
        module.register_buffer("state", create(value), persistent=False)
        module.register_buffer("empty", torch.empty(0, 2))
        return module

    assert str(check_on_two_ranks(lambda rank, group: create_module_with(1.0))).startswith(
        "No problems found"
    )
    differing = check_on_two_ranks(lambda rank, group: create_module_with(1.0 + rank))
    assert get_codes(differing.notes) == [("buffers-differ", "")]


def test_pipeline_stages_whose_layers_share_names_are_not_reported(ranks):
    def run_rank(rank):
        torch.manual_seed(rank)
        other_shapes = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank))
        own_group = dist.new_subgroups(1)[0]
        alike = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), process_group=own_group)
        alike(torch.ones(2)).sum().backward()
        results = check(other_shapes), check(alike), check(alike.module, own_group)
        return [(found, get_codes(found.notes)) for found in (*results, check(alike.module))]

    assert ranks.run(2, run_rank) == [[([], [])] * 3 + [([], [("parameters-differ", "")])]] * 2


def test_ranks_that_ddp_has_yet_to_make_equal_get_only_a_note(ranks):
    def run_rank(rank):
        torch.manual_seed(rank)
        model = syncnorm.convert(nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2)))
        model(torch.randn(3, 2))
        before = check(model)
        for _ in range(2):
            model(torch.randn(3, 2))
        return before, check(model), check(wrap_in_ddp(model))

    before, without_ddp, wrapped = ranks.run(2, run_rank)[0]
    assert before == wrapped == [] and wrapped.notes == without_ddp.notes == ()
    assert get_codes(before.notes) == get_codes(without_ddp) == [("parameters-differ", "0")]
    for text in (str(before), before._repr_html_()):
        assert "parameters-differ" in text and "No problems found" not in text


def test_only_the_ranks_that_hold_the_same_shard_are_compared(ranks):
    def run_rank(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = fully_shard(syncnorm.convert(create_network()), mesh=mesh)
        options = {"device_id": torch.device("cpu"), "use_orig_params": True}
        older = FullyShardedDataParallel(syncnorm.convert(create_network()), **options)
        sound = check(model) + check(older)
        if rank == 3:
            model[4].weight.detach().to_local().add_(1)
        return sound, [(finding.code, finding.layer, finding.ranks) for finding in check(model)]

    assert ranks.run(4, run_rank) == [([], [("parameters-differ", "4", (1, 3))])] * 4


def test_launcher_without_a_process_group(monkeypatch):
    model = syncnorm.convert(create_network())
    monkeypatch.setenv("WORLD_SIZE", "2")
    (note,) = (before := check(model)).notes
    assert before == [] and note.problem in str(before)
    model(create_images(0, [3])[0]).sum().backward()
    (finding,) = check(model)
    assert (finding.code, "init_process_group" in finding.cure) == ("no-process-group", True)
    assert str(syncnorm.summary(model)).startswith("Synchronized: 0 of 2")
    assert check_on_two_ranks(lambda rank, group: syncnorm.convert(create_network(), group)) == []
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert check(model) == []


def test_call_on_one_rank_alone_names_its_own_cure(ranks):
    def run_rank(rank):
        model = syncnorm.convert(create_network())
        with pytest.raises(syncnorm.SyncNormError, match="across_ranks=False") as raised:
            check(model) if rank == 0 else model(create_images(rank, [3])[0])
        return str(raised.value)

    assert "eval mode" not in ranks.run(2, run_rank)[0]


class OnChunks(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other = nn.BatchNorm1d(2), nn.BatchNorm1d(1)

    def forward(self, x):
        chunks = x.chunk(len(x) // 4, 0)
        x = torch.cat([self.norm(chunk) for chunk in chunks])
        return torch.cat([self.other(channel) for channel in x.split(1, dim=1)], 1)


def test_norm_that_is_called_on_each_chunk_of_the_batch():
    model = syncnorm.convert(OnChunks())
    assert not check(model)  # it is right if the chunks are views of the same samples
    (finding,) = check(model).notes
    assert (finding.code, finding.layer) == ("called-on-chunks", "norm")
    assert "ghost_batch=" in finding.cure
    assert [layer.synchronized for layer in syncnorm.summary(model)] == [False, True]
    assert not check(syncnorm.freeze(model)).notes


def test_unconverted_norm_on_chunks_is_a_problem_and_no_mere_note():
    findings = check_on_two_ranks(lambda rank, group: OnChunks())
    assert get_codes(findings) == [("plain-batch-norm", "norm"), ("plain-batch-norm", "other")]
    assert ["ghost_batch=" in finding.cure for finding in findings] == [True, False]
