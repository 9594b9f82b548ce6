"""`syncnorm run`, in real processes. No script here imports syncnorm unless its test says so."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm.cli import main
from syncnorm.cli.options import apply_group_size, apply_whole_batch
from tests.integrations.training import assert_states_equal, train_single_process
from tests.support.launching import TORCHRUN, run_python

RUN = ["-m", "syncnorm", "run"]
ROOT = str(Path(__file__).parents[2])


def get_announcements(job):
    return [line for line in job.stderr.splitlines() if line.startswith("syncnorm run:")]


def create_search_path(*directories):
    return os.pathsep.join([*map(str, directories), *filter(None, [os.environ.get("PYTHONPATH")])])


INTROSPECTION_SCRIPT = """
import sys
import sitecustomize
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags)
print(sitecustomize.OWN, "torch" in sys.modules, sys.stdout.write_through)
if "fail" in sys.argv:
    raise KeyError("on purpose")
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("program", "status"), [(["work/train.py"], 7), (["-m", "work.train", "fail"], 1)]
)
def test_program_sees_and_does_what_it_would_under_python(tmp_path, program, status):
    for name in ("work", "site", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/train.py").write_text(INTROSPECTION_SCRIPT)
    (tmp_path / "site/sitecustomize.py").write_text("OWN = 'the hidden sitecustomize ran'")
    program = [*program, "--fuse", "--s", "-m", "--", "-h", "two words", ""]
    environment = {
        "directory": tmp_path,
        "PYTHONPATH": create_search_path(tmp_path / "site"),
        "TMPDIR": str(tmp_path / "temporary"),
    }
    plain, patched = (
        run_python("-us", *program, **environment),
        run_python("-us", *RUN, *program, **environment),
    )
    assert plain.returncode == patched.returncode == status
    assert patched.stdout == plain.stdout
    report = "changed nothing: no layer was built as or converted to nn.SyncBatchNorm."
    assert patched.stderr == f"{plain.stderr}syncnorm run: {report}\n"
    assert not list((tmp_path / "temporary").glob("syncnorm-run-*"))


TRAINING = """
import sys
import torch
import torch.distributed as dist
from tests.integrations.training import create_batches, train_model
from tests.support.nets import create_small_cnn

dist.init_process_group("gloo")
rank, model = dist.get_rank(), create_small_cnn()
torch.nn.SyncBatchNorm.convert_sync_batchnorm(model[1])
train_model(torch.nn.parallel.DistributedDataParallel(model), create_batches(rank))
torch.save(model, f"{sys.argv[1]}{rank}.pt")
print("the script ends", file=sys.stderr)
dist.destroy_process_group()
"""


def test_torchrun_trains_as_one_process_and_says_once_what_changed(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    options = ["--ddp", "--fuse", "--portable", "--report=out.html"]
    command = [*TORCHRUN, *RUN, *options, "train.py", "model"]
    job = run_python(*command, directory=tmp_path, PYTHONPATH=create_search_path(ROOT))
    assert job.returncode == 0, job.stderr
    line = "syncnorm run: synchronized 2 layers (1 through PyTorch's converter, 1 through DDP)."
    assert get_announcements(job) == [line]
    assert job.stderr.index(line) < job.stderr.index("the script ends")
    verdict = "syncnorm report: NO PROBLEM FOUND (2 ranks, step 3)"
    assert job.stderr.count("syncnorm report") == job.stderr.count(verdict) == 1
    assert verdict in (tmp_path / "out.html").read_text()
    files = [tmp_path / f"model{rank}.pt" for rank in range(2)]
    assert b"syncnorm" not in files[0].read_bytes()
    states = [torch.load(file, weights_only=False).state_dict() for file in files]
    assert_states_equal(states, train_single_process().state_dict())


OPTIONS = """
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

class Spread(nn.Module):
    def forward(self, x):
        return x.max() - x.min()

dist.init_process_group("gloo")
rank = dist.get_rank()
x, norm = torch.tensor([[0.0], [2.0]]) + 10 * rank, nn.SyncBatchNorm(1, momentum=1)
norm(x)
with torch.no_grad():
    validation_loss = mse_loss(x, 0 * x) if rank == 0 else None
if rank == 0:
    print(norm.running_mean.item(), validation_loss.item(), end=" ")
results = Spread()(x).item(), mse_loss(x, 0 * x).item()
if rank == 0:
    print(*results)
dist.destroy_process_group()
"""


def test_whole_batch_and_group_size_options_reach_the_script(tmp_path):
    (tmp_path / "train.py").write_text(OPTIONS)
    options = (
        "--group-size 1 --whole-batch __main__.Spread --whole-batch torch.nn.functional.mse_loss"
    )
    job = run_python(*TORCHRUN, *RUN, *options.split(), "train.py", directory=tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines()[-1] == "1.0 2.0 12.0 62.0"
    assert "On the whole batch: __main__.Spread, torch.nn.functional.mse_loss." in job.stderr


def test_group_size_synchronizes_consecutive_ranks(ranks):
    def run_script(rank, start_group):
        with syncnorm.patch() as patch, apply_group_size(2, patch):
            start_group()
            norm = nn.SyncBatchNorm(1, momentum=1)
        norm(torch.tensor([[0.0], [2.0]]) + 10 * rank)
        return norm.running_mean.item()

    assert ranks.run(4, run_script, start_group=False) == [6, 6, 26, 26]


def test_group_size_raises_if_layers_were_converted_before_the_group_started():
    with syncnorm.patch() as patch, apply_group_size(1, patch):
        nn.SyncBatchNorm(1)
        with pytest.raises(syncnorm.SyncNormError, match="before any layer is converted"):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert not dist.is_initialized()


def test_whole_batch_class_without_instances_raises_before_the_first_update():
    with apply_whole_batch(["torch.nn.Lineer"]):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        with pytest.raises(syncnorm.SyncNormError, match="no module of that class"):
            optimizer.step()


CHILDREN = """
import multiprocessing
import subprocess
import sys

def build():
    from torch import nn
    assert nn.SyncBatchNorm(2).ghost_batch == 4

if __name__ == "__main__":
    if sys.argv[1] == "subprocess":  # and one that imports syncnorm first
        code = "import syncnorm, train; train.build()"
        sys.exit(subprocess.call([sys.executable, "-c", code]))
    child = multiprocessing.get_context(sys.argv[1]).Process(target=build)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize(
    "method", ["subprocess", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_children_are_patched_and_their_changes_reported(tmp_path, method):
    (tmp_path / "train.py").write_text(CHILDREN)
    job = run_python(*RUN, "--ghost-batch", "4", "train.py", method, directory=tmp_path)
    assert job.returncode == 0, job.stderr
    assert get_announcements(job) == [
        "syncnorm run: synchronized 1 layer (1 through nn.SyncBatchNorm(...))."
    ]


LAUNCHER = f"""
import subprocess
import sys
subprocess.run([sys.executable, *{TORCHRUN}, "train.py", "model"], check=True)
"""


@pytest.mark.slow
def test_script_that_starts_torchrun_and_leaves_a_layer_plain(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "launch.py").write_text(LAUNCHER)
    job = run_python(*RUN, "launch.py", directory=tmp_path, PYTHONPATH=create_search_path(ROOT))
    assert job.returncode == 0, job.stderr
    (line,) = get_announcements(job)
    assert "synchronized 1 layer " in line and "holds 1 layer of plain batch norm" in line


LIGHTNING = """
import sys
import lightning
import torch
from torch.utils.data import DataLoader
from tests.integrations.training import create_batches, create_optimizer
from tests.support.nets import create_small_cnn

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = create_small_cnn()

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return create_optimizer(self)

    def train_dataloader(self):
        return DataLoader(create_batches(self.global_rank), batch_size=None)

    def on_train_end(self):
        torch.save(self.net.state_dict(), f"{self.global_rank}.pt")

if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], sync_batchnorm=True, barebones=True,
        max_epochs=1, precision="64-true", use_distributed_sampler=False,
    ).fit(Module())
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_starts_the_ranks_itself(tmp_path, strategy):
    (tmp_path / "train.py").write_text(LIGHTNING)
    job = run_python(
        *RUN,
        "--report",
        "train.py",
        strategy,
        directory=tmp_path,
        PYTHONPATH=create_search_path(ROOT),
    )
    assert job.returncode == 0, job.stderr
    assert get_announcements(job) == [
        "syncnorm run: synchronized 2 layers (2 through PyTorch's converter)."
    ]
    assert job.stderr.count("syncnorm report: NO PROBLEM FOUND (2 ranks") == 1, job.stderr
    states = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert_states_equal(states, train_single_process().state_dict())


def test_called_as_a_function_it_returns_the_exit_code(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(3)")
    assert main(["run", str(tmp_path / "train.py")]) == 3


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--statistics", "pool", "train.py"], "Unknown statistics="),
        (["--ghost-batch", "0", "train.py"], "positive number"),
        (["--group-size", "0", "train.py"], "at least 1"),
        (["--whole-batch", "Dice", "train.py"], "package.module.Class"),
        (["--whole-batch", "torch.nn.functional.relu", "train.py"], "not a loss function"),
        (["--fuze", "train.py"], "unrecognized arguments: --fuze"),
    ],
)
def test_wrong_arguments_start_nothing(capsys, arguments, text):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert text in capsys.readouterr().err
