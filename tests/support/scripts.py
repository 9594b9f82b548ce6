"""Run a user's script on the reused processes, which is much cheaper than torchrun."""

import io
import os
from contextlib import redirect_stdout
from unittest import mock

import torch.distributed as dist


def run_script(ranks, size, source, directory):
    """What rank 0 prints. The script starts its own gloo group, which meets in a file."""

    def run_rank(rank, start_group):
        original_init = dist.init_process_group

        def initialize_group(backend):
            assert backend == "gloo"
            dist.init_process_group = original_init
            start_group()

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        output, previous_directory = io.StringIO(), os.getcwd()
        os.chdir(directory)
        try:
            with (
                mock.patch.object(dist, "init_process_group", initialize_group),
                redirect_stdout(output),
            ):
                exec(compile(source, "<script>", "exec"), {"__name__": "__main__"})
        finally:
            os.chdir(previous_directory)
        assert not dist.is_initialized(), "the script must destroy its group"
        return output.getvalue()

    return ranks.run(size, run_rank, start_group=False)[0]
