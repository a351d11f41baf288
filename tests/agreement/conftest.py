import contextlib
import os
import subprocess
import sys

import pytest

from .lab import VARIABLES, Lab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the projects use Linux's processes and C library")
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        yield lab


@pytest.fixture(scope="package")
def scheduler(tmp_path_factory):
    """The address of a Dask cluster on loopback, whose one worker has its own folders."""
    dask, home = pytest.importorskip("distributed"), tmp_path_factory.mktemp("worker")
    with (
        dask.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        dask.Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host=127.0.0.1", "--nthreads=1", "--no-nanny"]
        command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        variables = os.environ | VARIABLES | dict.fromkeys(("TMPDIR", "HEADCHECK_CACHE_DIR"), str(home))
        with subprocess.Popen(command, cwd=home, env=variables, stderr=subprocess.DEVNULL) as worker:
            try:
                client.wait_for_workers(1, timeout=120)
                yield cluster.scheduler_address
            finally:
                worker.kill()
