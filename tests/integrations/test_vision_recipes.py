"""The recipes of docs/segmentation-and-detection.md, under DDP on two uneven ranks."""

import inspect
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm.ops.batches import Batch
from tests.support.threads import run_on_threads
from tests.support.vision_jobs import JOBS, compute_ssd_losses, renormalize_loss


def run_training_step(model, batch, compute_loss):
    loss = compute_loss(model, batch)
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()], [*model.buffers()]


@pytest.mark.parametrize("name", JOBS)
def test_the_recipe_reaches_the_step_of_one_process(ranks, name):
    job = JOBS[name]

    def run_rank(rank):
        batch = Batch(job.create_batch()).slice_samples(*[(0, 4), (4, 6)][rank])
        before, after = (
            DistributedDataParallel(syncnorm.convert(build()))
            for build in (job.build_model, job.build_recipe_model)
        )
        return (
            run_training_step(before, batch, job.compute_local_loss),
            run_training_step(after, batch, job.compute_global_loss),
        )

    expected = run_training_step(job.build_model(), job.create_batch(), job.compute_local_loss)
    for before, after in ranks.run(2, run_rank, timeout=300):
        torch.testing.assert_close(after, expected, rtol=1e-9, atol=1e-9)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(before[1], expected[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("function", [renormalize_loss, compute_ssd_losses])
def test_the_tested_code_is_that_of_the_page(function):
    page = Path(__file__).parents[2] / "docs" / "segmentation-and-detection.md"
    assert inspect.getsource(function) in page.read_text()


@pytest.mark.parametrize("name", ["ssdlite", "retinanet"])
def test_a_detector_runs_on_the_whole_batch_without_options(name):
    job = JOBS[name]
    models = [job.build_model() for _ in range(3)]

    def run_rank(rank, group):
        model = syncnorm.convert(models[rank], group, whole_batch=[type(models[rank])])
        batch = Batch(job.create_batch()).slice_samples(3 * rank, 3 * rank + 3)
        return run_training_step(model, batch, job.compute_local_loss)

    expected = run_training_step(models[2], job.create_batch(), job.compute_local_loss)
    torch.testing.assert_close(run_on_threads(2, run_rank), [expected] * 2)
