"""`syncnorm run --report`. Most cases install its reporter in ranks that are running already."""

import contextlib
import copy
import dataclasses
import io
import pickle
import re
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm.cli import main, reporter
from syncnorm.cli.options import apply_whole_batch
from syncnorm.cli.reporter import STEPS, Reporter
from syncnorm.transports.base import Transport
from tests.diagnostics.modules import Lambda
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    wrap_in_ddp,
)
from tests.support.oracle import create_random_tensor
from tests.support.vision_jobs import JOBS


@contextlib.contextmanager
def install_reporter(rank=0, page=""):
    """Yields a list that gets the text of each report."""
    printed = []
    print_report = printed.append if rank == 0 else lambda text: None
    with contextlib.closing(Reporter(str(page), lambda: rank == 0, print_report)) as instance:
        instance.install()
        yield printed


def parse_report(printed):
    """The one report's verdict, and its paragraphs by their labels."""
    (text,) = printed
    verdict, body = text.strip().split("\n\n")
    verdict = " ".join(verdict.split())
    entries = (entry.split("  ", 1) for entry in re.split(r"\n(?! )", body))
    return {"verdict": verdict} | {label: " ".join(text.split()) for label, text in entries}


def train(model, rank=0, steps=3, call=lambda model, x: model(x)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step, x in enumerate(create_images(rank, [6] * steps)):
        optimizer.zero_grad()
        y = call(model, x + torch.randn_like(x))
        (y * create_random_tensor(*y.shape, seed=step + rank)).mean().backward()
        optimizer.step()
    return clone_state(model), torch.get_rng_state()


def create_healthy_model():
    torch.manual_seed(0)
    model = nn.Sequential(*create_network(), nn.SiLU(), nn.Dropout()).float()
    return syncnorm.convert(model, fuse=True)


def call_in_float32(model, x):
    return model(x.float())


@pytest.mark.parametrize("steps", [1, STEPS[-1] + 2])
def test_healthy_run_gets_one_report_and_is_bitwise_unchanged(ranks, tmp_path, steps):
    def run_rank(rank):
        expected, call = (
            train(wrap_in_ddp(create_healthy_model()), rank, steps, call_in_float32),
            nn.Module.__call__,
        )
        with install_reporter(rank, tmp_path / "report.html") as printed:
            assert_identical(
                train(wrap_in_ddp(model := create_healthy_model()), rank, steps, call_in_float32),
                expected,
            )
            assert len(printed) == (rank == 0 and steps > STEPS[-1])
            assert nn.Module.__call__ is call
        assert model[1]._sync_context.modes.observers == ()
        return printed

    report = parse_report(ranks.run(2, run_rank)[0])
    step = min(steps, STEPS[-1])
    assert report["verdict"] == (
        f"syncnorm report: NO PROBLEM FOUND (2 ranks, step {step}); "
        "not judged: whether the loss mixes samples"
    )
    assert report["Layers"] == "Synchronized: 2 of 2 normalizing modules."
    assert report["First batch"].startswith("PASSED")
    assert report["Does it matter"].startswith("Synchronizing matters here") == (steps > 1)
    page = (tmp_path / "report.html").read_text()
    assert "NO PROBLEM FOUND" in page and ("data:image/png" in page) == (steps > 1)


@pytest.mark.slow
def test_run_on_gpus_is_bitwise_unchanged(device_ranks):
    def run_rank(rank, device):
        def run():
            call = lambda model, x: model(x.float().to(device)).cpu()  # noqa: E731
            state, _ = train(wrap_in_ddp(create_healthy_model()[:-1].to(device)), rank, 3, call)
            return {name: tensor.cpu() for name, tensor in state.items()}

        expected = run()
        with install_reporter(rank) as printed:
            assert_identical(run(), expected)
        return printed

    report = parse_report(device_ranks.run(2, run_rank, timeout=600)[0])
    assert "NO PROBLEM FOUND" in report["verdict"], report
    assert report["Does it matter"].startswith("Synchronizing matters")


def test_one_cause_is_one_problem(ranks, tmp_path):
    def run_rank(rank):
        with install_reporter(rank, tmp_path / "report.html") as printed:
            train(wrap_in_ddp(create_network()), rank)
        return printed

    report = parse_report(ranks.run(2, run_rank)[0])
    assert "1 PROBLEM FOUND" in report["verdict"]
    assert report["Problem 1"].startswith("[plain-batch-norm] '1', '5' on ranks 0, 1")
    assert "--ddp" in report["Problem 1"]
    assert report["First batch"].endswith("On a copy, `--ddp` removed the difference.")
    assert (tmp_path / "report.html").read_text().count("It is not converted") == 1


def test_script_without_ddp_and_with_a_slow_rank(ranks):
    def run_rank(rank):
        def call(model, x):
            with mock.patch.object(Transport, "waited", 0.05 * (rank == 0)):
                return model(x)

        with install_reporter(rank) as printed:
            train(syncnorm.convert(create_network()), rank, 5, call)
        return printed

    report = parse_report(ranks.run(2, run_rank)[0])
    assert "[parameters-differ]" in report["Problem 1"]
    assert report["Who is slow"].startswith("Rank 1. The others wait up to 100 ms")


@pytest.mark.parametrize("broken", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("part", ["find_monitored_layers", "describe_rank", "json", "JobReport"])
def test_failure_of_the_report_neither_ends_nor_hangs_the_run(ranks, part, broken):
    def run_rank(rank):
        expected = train(wrap_in_ddp(create_healthy_model()), rank, 2, call_in_float32)
        failing = mock.Mock(side_effect=KeyError("bug"), **{"dumps.side_effect": KeyError("bug")})
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(reporter, "REPORT_TIMEOUT_SECONDS", 0.2))
            if rank in broken:
                stack.enter_context(mock.patch.object(reporter, part, failing))
            errors = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            printed = stack.enter_context(install_reporter(rank))
            assert_identical(
                train(wrap_in_ddp(create_healthy_model()), rank, 2, call_in_float32), expected
            )
        return printed, errors.getvalue()

    ((report,), first), (_, second) = ranks.run(2, run_rank)
    if part != "JobReport" or 0 in broken:  # Only rank 0 assembles the report.
        assert "NO PROBLEM" not in report and "JUDGED" in report.strip().partition("\n")[0]
        assert "KeyError: 'bug'" in first + second


def report_steps(rank, model, compute_loss, step_count=1):
    """The report for a DDP script, and the gradients of its last step."""
    with install_reporter(rank) as printed:
        wrapper = wrap_in_ddp(syncnorm.convert(model, warn=False))
        optimizer = torch.optim.SGD(wrapper.parameters(), lr=0)
        for _ in range(step_count):
            optimizer.zero_grad()
            compute_loss(wrapper).backward()
            optimizer.step()
    return parse_report(printed) if printed else None, [
        parameter.grad for parameter in model.parameters()
    ]


LOSSES = {
    "cross_entropy": lambda y: F.cross_entropy(y, y.argmin(1), label_smoothing=0.1),
    "mse_loss": lambda y: F.mse_loss(y, torch.ones_like(y)),
    "mean": lambda y: 0.5 * F.l1_loss(y, torch.ones_like(y)),
    "sum": lambda y: F.kl_div(y, torch.ones_like(y), reduction="batchmean"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_local_mean_loss_on_uneven_batches_is_a_problem(ranks, name):
    def run_script(rank):
        x = create_random_tensor((6, 2)[rank], 3, seed=rank)
        return report_steps(rank, nn.Linear(3, 4).double(), lambda model: LOSSES[name](model(x)))

    report, _ = ranks.run(2, run_script)[0]
    assert "1 PROBLEM FOUND" in report["verdict"]
    counts = (6, 2) if name in ("cross_entropy", "sum") else (24, 8)
    expected = f"`{name}` averages over {counts[0]} values on rank 0 and {counts[1]} on rank 1"
    assert expected in report["Problem 1"]


@pytest.mark.parametrize(
    ("reduce", "unjudged"),
    [
        (lambda y: y.square().mean() * len(y) / 4, "whether the loss mixes samples"),
        (lambda y: syncnorm.functional.mean(y.square()), "whether the loss mixes samples"),
        (lambda y: y.flatten().norm(), "the loss"),
    ],
)
def test_other_losses_are_no_problem_and_the_headline_has_their_limit(ranks, reduce, unjudged):
    def run_script(rank):
        x = create_random_tensor((6, 2)[rank], 3, seed=rank)
        return report_steps(rank, nn.Linear(3, 8).double(), lambda model: reduce(model(x)))

    report, _ = ranks.run(2, run_script)[0]
    assert report["verdict"].endswith(f"NO PROBLEM FOUND (2 ranks, step 1); not judged: {unjudged}")


def test_short_run_has_its_own_step_count_and_no_figure_for_the_bias(ranks):
    def run_script(rank):
        x = create_random_tensor(400, 3, seed=rank) + 0.3 * rank
        return report_steps(rank, nn.BatchNorm1d(3).double(), lambda m: m(x).exp().mean(), 4)

    report, _ = ranks.run(2, run_script)[0]
    assert "(2 ranks, step 4)" in report["verdict"]
    assert report["Between ranks"].startswith("At step 2")
    assert not re.search(r"bias of|matters little", report["Does it matter"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deeplabv3", "`cross_entropy` averages over"),
        ("ssdlite", "count of boxes"),
        pytest.param("retinanet", "number of samples", marks=pytest.mark.slow),
    ],
)
def test_vision_job_is_fixed_by_its_recipe_and_by_the_advised_option(ranks, name, cause):
    job = JOBS[name]

    def run_script(rank, build_model, compute_loss, names=()):
        batch = [field[4:] if rank else field[:4] for field in job.create_batch()]
        if name == "deeplabv3" and names:  # The default argument was bound before the option.
            compute_loss = lambda *args: job.compute_local_loss(*args, F.cross_entropy)  # noqa: E731
        with apply_whole_batch(names):
            return report_steps(rank, build_model(), lambda model: compute_loss(model, batch))

    def run_job(*arguments):
        return ranks.run(2, lambda rank: run_script(rank, *arguments), timeout=300)[0]

    report, _ = run_job(job.build_model, job.compute_local_loss)
    assert "1 PROBLEM FOUND" in report["verdict"], report
    assert cause in report["Problem 1"], report
    option = re.search(r"`--whole-batch (\S+)`", report["Problem 1"])[1]
    job.compute_local_loss(model := job.build_model(), job.create_batch()).backward()
    for arguments in [
        (job.build_recipe_model, job.compute_global_loss),
        (job.build_model, job.compute_local_loss, [option]),
    ]:
        report, gradients = run_job(*arguments)
        assert "NO PROBLEM FOUND" in report["verdict"], report
        torch.testing.assert_close(gradients, [parameter.grad for parameter in model.parameters()])


def test_module_that_only_verify_finds():
    with install_reporter() as printed:
        train(nn.Sequential(syncnorm.convert(create_network()), Lambda(lambda x: x.softmax(0))))
    report = parse_report(printed)
    assert report["First batch"].startswith("FAILED")
    assert report["Problem 1"].startswith("[verify]")
    assert "Use `--whole-batch tests.diagnostics.modules.Lambda`" in report["Problem 1"]


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x):
        views = torch.cat([x, x.square()])
        return sum(self.norm(view) for view in views.chunk(2))


def test_norm_on_two_views_is_no_problem_as_for_check():
    with install_reporter() as printed:
        train(
            syncnorm.convert(TwoViews()), call=lambda model, x: model(x.flatten(1)[:, :2].float())
        )
    report = parse_report(printed)
    assert "NOT FULLY JUDGED" in report["verdict"]
    assert report["First batch"].startswith("PASSED")
    assert "[called-on-chunks] 'norm'" in report["Notes"]


def test_keyword_arguments_several_models_and_copies_made_meanwhile():
    def call(models, x):
        y = models[1](input=models[0](input=x))
        pickle.dumps(copy.deepcopy(models))
        return y

    with install_reporter() as printed:
        models = nn.ModuleList(
            [syncnorm.convert(create_network()), syncnorm.SyncBatchNorm(4).double()]
        )
        train(models, call=call)
    report = parse_report(printed)
    assert report["Layers"].startswith("Synchronized: 3 of 3")
    assert report["First batch"].startswith("PASSED")
    assert "only 'model1' was verified" in report["Notes"]


def add_hook(model, seen):
    model[0].register_forward_hook(lambda module, x, y: seen.append(1))
    return model


def add_closure(model, seen):
    outer = Lambda(lambda x: (model(x), seen.append(1))[0])
    outer.model = model
    return outer


def add_lock(model, seen):
    model.lock = threading.Lock()
    seen.extend([1] * 3)
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [(add_hook, "hooks on '0'"), (add_closure, "calls the original"), (add_lock, "copy")],
)
def test_model_that_cannot_be_verified_safely_is_not_judged(change, reason):
    seen = []
    with install_reporter() as printed:
        train(change(syncnorm.convert(create_network()), seen))
    report = parse_report(printed)
    assert len(seen) == 3
    assert re.search("NOT FULLY JUDGED.*not judged: the first batch", report["verdict"])
    assert report["First batch"].startswith("NOT JUDGED") and reason in report["First batch"]


class Noisy(nn.Linear):
    def forward(self, x, generator):
        return super().forward(x) + torch.randn(len(x), 1, generator=generator)


def test_argument_with_state_is_kept_from_the_copies():
    def run():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0)
        return train(Noisy(1, 2), call=lambda model, x: model(x[:, :1, 0, 0].float(), generator))

    expected = run()
    with install_reporter() as printed:
        assert_identical(run(), expected)
    assert "could change the Generator" in parse_report(printed)["First batch"]


@dataclasses.dataclass
class Scale(nn.Module):
    factor: float

    def __post_init__(self):
        super().__init__()

    def forward(self, x):
        return self.factor * x


def test_module_without_a_hash_does_not_end_the_run():
    with install_reporter() as printed:
        train(syncnorm.convert(create_network()), call=lambda model, x: Scale(2.0)(model(x)))
    assert "NO PROBLEM FOUND" in parse_report(printed)["verdict"]


def test_ranks_that_may_be_the_stages_of_a_pipeline_are_not_judged(ranks):
    def run_rank(rank):
        with install_reporter(rank) as printed:
            train(nn.Conv2d(create_images(0, [1])[0].shape[1], 2, 1).double(), rank)
        return printed

    report = parse_report(ranks.run(2, run_rank)[0])
    assert "NOT FULLY JUDGED" in report["verdict"]
    assert "different values" in report["Between ranks"]
    assert "not judged: parameters-differ" in report["verdict"]


@pytest.mark.parametrize("compiled", ["model", "function"])
def test_compiled_code_gives_the_same_bits(compiled):
    def run():
        torch.compiler.reset()
        options = {"backend": "eager", "fullgraph": True}
        if compiled == "model":
            return train(torch.compile(create_healthy_model(), **options), call=call_in_float32)
        return train(create_healthy_model(), call=torch.compile(call_in_float32, **options))

    expected = run()
    with install_reporter() as printed:
        assert_identical(run(), expected)
    assert ["NO PROBLEM FOUND" in text for text in printed] == [True] * (compiled == "model")


def test_script_is_not_taken_for_the_page(tmp_path, capfd):
    (script := tmp_path / "train.py").write_text("import sys; print(sys.argv[1:]); sys.exit(3)")
    assert main(["run", "--report", str(script), "--report", "--report=x"]) == 3
    output, errors = capfd.readouterr()
    assert output == "['--report', '--report=x']\n"
    assert "syncnorm report: NOT JUDGED: there is no report" in errors


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--report", "out.html", "train.py"], "Write --report=out.html"),
        (["--report=train.py", "x"], "must end in .html"),
        (["--report=nowhere/out.html", "train.py"], "does not exist"),
    ],
)
def test_wrong_page_starts_nothing(capsys, arguments, text):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert text in capsys.readouterr().err
