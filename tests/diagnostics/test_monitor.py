import copy
import json
import math
import pickle
import runpy
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm.diagnostics.monitor.recording import Recorder
from tests.support.networks import assert_identical, clone_state, create_images, create_network
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads

EPS = 1e-5


def create_layer(group, **options):
    return nn.Sequential(syncnorm.SyncBatchNorm(3, process_group=group, **options)).double()


def monitor_ranks(size, create_data, steps=1, **options):
    """Each rank's monitor, after it has fed `data(rank, step)` to one layer."""

    def run_rank(rank, group):
        model = create_layer(group, **options)
        with syncnorm.monitor(model, every=1) as monitor:
            for step in range(steps):
                model(create_data(rank, step))
        return monitor

    return run_on_threads(size, run_rank)


def normalize(x):
    return (x - x.mean(0)) / (x.var(0, correction=0) + EPS).sqrt()


def compute_rms(x):
    return x.square().mean().sqrt().item()


def test_gaps_and_lag_are_the_differences_of_the_outputs():
    parts = [create_random_tensor(n, 3, seed=n) * (1 + n) + n for n in (5, 0, 3, 8)]
    (layer,) = monitor_ranks(4, lambda rank, step: parts[rank])[1].layers()
    whole = torch.cat(parts)
    alone = torch.cat([normalize(part) for part in parts if len(part)])
    pairs = torch.cat([normalize(torch.cat(pair)) for pair in (parts[:2], parts[2:])])
    expected = {1: compute_rms(alone - normalize(whole)), 2: compute_rms(pairs - normalize(whole))}
    assert layer.gaps == pytest.approx(expected, rel=1e-4)
    assert layer.lag == pytest.approx(
        compute_rms(whole / math.sqrt(1 + EPS) - normalize(whole)), rel=1e-4
    )
    assert (layer.ranks, layer.samples, layer.all_ranks_seen) == (4, 1, True)


@pytest.mark.parametrize(
    ("offsets", "samples", "subgroup"),
    [
        ((0, 0, 0, 0), 64, 1),
        ((0, 0, 0, 0), 8, 2),
        ((0, 0.4, 0, 0.4), 400, 2),
        ((0, 0, 1, 1), 64, 4),
    ],
)
def test_advice_follows_from_noise_and_from_bias(offsets, samples, subgroup):
    def create_data(rank, step):
        return create_random_tensor(samples, 3, seed=4 * step + rank) + offsets[rank]

    monitor = monitor_ranks(4, create_data, 12)[0]
    assert (monitor.advice().matters, monitor.advice().subgroup) == (subgroup > 1, subgroup)
    assert " ".join(str(monitor).partition("\n\n")[0].split()).endswith(
        {1: "as well.", 2: "syncnorm.subgroups(2))`.", 4: "keep all 4 ranks."}[subgroup]
    )
    assert monitor.layers()[0].biases[1] == pytest.approx(max(offsets) / 2, abs=0.08)


def test_short_run_gets_no_verdict_on_the_bias():
    def create_data(rank, step):
        return create_random_tensor(64, 3, seed=4 * step + rank) + 0.3 * rank

    short, long = (monitor_ranks(2, create_data, steps)[0] for steps in (3, 16))
    assert (short.advice().matters, long.advice().matters) == (None, True)
    assert "The bias is not yet measured" in short.advice().verdict
    assert " bias " not in next(line for line in str(short).splitlines() if line.startswith("#"))


def test_advice_on_shuffled_and_class_sorted_digits(monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    digits = runpy.run_path(str(examples / "digits.py"))
    (x, labels), _ = digits["load_data"]()
    model = syncnorm.convert(digits["build_model"]())

    # Statistics depend on the class only once the features do.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(2):
        for batch in digits["get_batch_indices"](labels, None, epoch, 0, 4):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
            optimizer.step()

    def advice(shards):
        def run_rank(rank, group):
            own = syncnorm.convert(copy.deepcopy(model), group)
            with syncnorm.monitor(own, every=1) as monitor, torch.no_grad():
                for batch in digits["get_batch_indices"](labels, shards, 0, rank, 4)[:16]:
                    own(x[batch])
            return monitor.advice()

        return run_on_threads(4, run_rank)[0]

    shuffled, by_class = advice("shuffled"), advice("class-sorted")
    assert (shuffled.matters, shuffled.subgroup) == (False, 1)
    assert (by_class.matters, by_class.subgroup > 1) == (True, True)
    assert "different kinds of data" in by_class.sentences[-1]


def test_constant_channels_skipped_updates_and_every_form_of_the_report(tmp_path):
    def create_data(rank, step):
        x = create_random_tensor(4, 3, seed=step + 10 * rank) * torch.tensor([1, 0, 1]) + 5
        return x * torch.nan if (rank, step) == (0, 1) else x

    monitor = monitor_ranks(2, create_data, 4)[0]
    metrics = monitor.metrics()
    assert metrics["syncnorm/constant_channels/0"] == metrics["syncnorm/skipped_updates/0"] == 1
    assert metrics["syncnorm/max_gap"] == metrics["syncnorm/gap/0"] > 0
    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    for text in ("no variance in 1 channel of '0'", "skipped at '0'", "statistics lag by"):
        assert text in str(monitor)
        assert text.replace("'", "&#x27;") in monitor._repr_html_()
    assert json.loads(json.dumps(monitor.to_dict()))["layers"][0]["samples"] == 4
    titles = [axes.get_title("left") for axes in monitor.plot(tmp_path / "monitor.png").axes]
    assert {"Channels without variance", "Skipped updates"} < set(titles)
    assert (tmp_path / "monitor.png").read_bytes().startswith(b"\x89PNG")


def test_one_rank_alone_monitors_and_no_bit_changes(ranks, route):
    def run_rank(rank):
        results = []
        for monitored in (False, rank == 0):
            model = syncnorm.convert(create_network(), fuse=True)
            monitor = syncnorm.monitor(model, every=4)
            if monitored:
                monitor.start()
            for x in create_images(rank, [3] * 12):
                model(x).square().sum().backward()
                if rank == 0:
                    monitor.metrics()
            monitor.stop()
            results.append((clone_state(model), [p.grad for p in model.parameters()]))
        assert_identical(*results)
        assert model[1]._sync_context.modes.observers == ()
        return [(layer.samples, layer.all_ranks_seen) for layer in monitor.layers()]

    # Calls 0, 1, 3, 7 and 11 are sampled.
    assert ranks.run(2, run_rank, env=route) == [[(5, True)] * 2, [(0, True)] * 2]


def test_calls_between_samples_take_the_fast_path(monkeypatch):
    calls = []
    monkeypatch.setattr(Recorder, "__call__", lambda *args: calls.append(Recorder.sample(*args)))
    model = create_layer(None)
    with syncnorm.monitor(model) as monitor:
        for _ in range(60):
            model(create_random_tensor(4, 3))
    assert len(calls) == monitor.layers()[0].samples == 7
    assert monitor.advice().matters is None


def test_rank_that_comes_last_is_named():
    def run_rank(rank, group):
        model = create_layer(group)
        with syncnorm.monitor(model, every=1) as monitor:
            for _ in range(3):
                while rank == 1 and len(group._group._items) < 2:  # until the others wait
                    threading.Event().wait(0.01)
                model(create_random_tensor(4, 3, seed=rank))
        return monitor

    (layer,) = run_on_threads(3, run_rank)[0].layers()
    assert (layer.last_rank, layer.waited > 0) == (1, True)


def test_rank_that_sees_only_merged_statistics_says_so():
    monitor = monitor_ranks(
        2, lambda rank, step: create_random_tensor(9, 3) + rank, statistics="neighbor"
    )[0]
    assert not monitor.layers()[0].all_ranks_seen
    assert (monitor.advice().matters, monitor.advice().subgroup) == (True, None)
    assert "Subgroups cannot be judged" in " ".join(monitor.advice().sentences)


def test_renorm_ghost_group_and_instance_norms_are_supported():
    def run_rank(rank, group):
        options = {"process_group": group, "dtype": torch.float64}
        model = nn.Sequential(
            syncnorm.SyncGroupNorm(1, 2, **options),
            syncnorm.SyncInstanceNorm(2, **options),
            syncnorm.SyncBatchRenorm(2, **options),
            syncnorm.SyncBatchNorm(2, ghost_batch=2, **options),
        )
        with syncnorm.monitor(model) as monitor:
            model(create_images(rank, [4])[0])
        return monitor.layers()

    layers = run_on_threads(2, run_rank)[0]
    assert [layer.lag is None for layer in layers] == [True, True, False, True]
    assert all(layer.gaps[1] > 0.1 for layer in layers[:3])
    assert layers[3].gaps[1] < 1e-6  # each ghost batch lies on one rank


def test_other_tools_work_while_it_is_on():
    loader = create_images(0, [4, 5, 6])
    expected = syncnorm.convert(create_network())
    syncnorm.recalibrate(expected, loader)
    model = syncnorm.convert(create_network())
    with syncnorm.monitor(model) as monitor, syncnorm.monitor(model, every=1) as second:
        for x in loader * 2:
            model(x)
        syncnorm.recalibrate(model, loader)
        assert syncnorm.verify(model, loader[2])
        assert pickle.loads(pickle.dumps(model))[1]._sync_context.modes.observers == ()
        assert_identical(model[5].running_var, expected[5].running_var)
        syncnorm.revert(model)
    assert [each.layers()[0].samples for each in (monitor, second)] == [3, 6]


def test_compiled_model_is_monitored_without_compiling_again():
    graphs = []
    model, x = create_layer(None), create_random_tensor(4, 3)
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    compiled(x)
    with syncnorm.monitor(compiled, every=2) as monitor:
        for _ in range(6):
            compiled(x)
    compiled(x)
    assert (len(graphs), monitor.layers()[0].samples) == (1, 4)


def test_accelerator_waits_only_when_it_is_read(device_ranks):
    def run_rank(rank, device):
        from tests import emulator

        model = nn.Sequential(syncnorm.SyncBatchNorm(3)).to(device)
        x = (create_random_tensor(50, 3).float() + 2 * rank).to(device)
        model(x)
        with emulator.count_calls() as counts, syncnorm.monitor(model, every=2) as monitor:
            for _ in range(6):
                model(x).sum().backward()
        return counts.host_waits.total(), monitor.metrics()["syncnorm/gap/0"]

    x = create_random_tensor(50, 3)
    gap = compute_rms(torch.cat([normalize(x)] * 2) - normalize(torch.cat([x, x + 2])))
    outcomes = device_ranks.run(2, run_rank, env={"SYNCNORM_KERNELS": "aten"})
    assert outcomes == [(0, pytest.approx(gap, rel=1e-3))] * 2


def test_bad_input_and_an_empty_report(tmp_path):
    with pytest.raises(ValueError, match="convert"):
        syncnorm.monitor(create_network())
    with pytest.raises(ValueError, match="every must be"):
        syncnorm.monitor(create_layer(None), every=0)
    monitor = syncnorm.monitor(create_layer(None))
    assert str(monitor).startswith("The monitor was never started")
    assert str(monitor.start()).startswith("No layer has run in training mode")
    with pytest.raises(ValueError, match="nothing to measure"):
        syncnorm.monitor(nn.LayerNorm(2))
    assert monitor.plot().axes


def test_replicas_are_sampled_once_a_step_and_read_as_ranks_do():
    batches = create_random_tensor(6, 8, 3)
    model = syncnorm.DataParallel(create_layer(None), ["cpu"] * 2)
    with syncnorm.monitor(model, every=1) as monitor:
        for x in batches:
            model(x)
    (layer,) = monitor.layers()
    (expected,) = monitor_ranks(2, lambda rank, step: batches[step].chunk(2)[rank], steps=6)[
        0
    ].layers()
    assert layer.samples == 6
    assert (layer.gaps, layer.biases) == (pytest.approx(expected.gaps), expected.biases)


def test_batch_that_is_empty_on_all_ranks_adds_nothing():
    def create_data(rank, step):
        return create_random_tensor(2, 4, 3)[rank, : 0 if step else 4]

    before, after = (monitor_ranks(2, create_data, steps)[0].layers()[0] for steps in (1, 2))
    assert (after.gaps, after.constant_channels, after.lag) == (before.gaps, 0, None)


def test_deep_model_fits_a_screen_with_the_verdict_first_and_the_worst_marked():
    def run_rank(rank, group):
        layers = {f"{'block_' * 9}{i}": syncnorm.SyncBatchNorm(3) for i in range(50)}
        unused = {"unused": syncnorm.SyncBatchNorm(3)}
        model = syncnorm.convert(nn.ModuleDict(unused | layers).double(), group)
        with syncnorm.monitor(model, every=1) as monitor:
            for number, layer in enumerate(layers.values(), 1):
                layer(create_random_tensor(8, 3) + rank * (2 if number == 37 else 0.01))
        return monitor

    monitor = run_on_threads(2, run_rank)[0]
    lines = str(monitor).splitlines()
    assert lines[0].startswith("Synchronizing matters here")
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    assert [line.split()[0] for line in lines if line.endswith("<- worst")] == ["37"]
    assert "skips" not in str(monitor)

    gap, lag = monitor.plot().axes
    assert gap.get_title("right").startswith("worst: #37")
    assert len(gap.lines[0].get_xdata()) == 50
    assert lag.get_title("left").startswith("Lag")

    totals, everything = monitor.metrics(per_layer=False), monitor.metrics()
    assert totals == {key: value for key, value in everything.items() if key.count("/") == 1}
    assert (len(totals), len(everything)) == (5, 5 + 5 * 50 + 2)
