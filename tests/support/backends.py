"""What it takes to run one job on each backend."""

import os
import pickle
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import cli, ranks


class Gloo:
    name = "gloo"
    device = "cpu"
    collective_timings = frozenset({"future", "observed"})
    message_timings = frozenset({"observed"})
    lacks = frozenset()  # variants

    def require(self):
        pass

    def join(self, rank, size, directory):
        ranks.join_world(rank, size, f"{directory}/store")

    def ones(self, *shape, dtype=None):
        return torch.ones(*shape, dtype=dtype, device=self.device)

    def synchronize(self):
        pass

    def events(self):
        import commlens

        self.synchronize()
        return commlens.events()

    def run(self, job, size=2, env=None):
        """What `job(rank)` returned on each rank."""
        with tempfile.TemporaryDirectory() as directory:

            def joined(rank):
                self.join(rank, size, directory)
                return job(rank)

            env = {"COMMLENS_DEVICE_TIMING": 1} | (env or {})
            return self.launch(joined, size, env, Path(directory))

    def launch(self, job, size, env, directory):
        return ranks.run_job(job, size, env, join=False)


class Mpi(Gloo):
    name = "mpi"
    lacks = frozenset(
        {"allreduce_coalesced_", "allgather_coalesced_", "monitored_barrier_"}
        | {"allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"}
    )

    def require(self):
        if not dist.is_mpi_available():
            pytest.skip("this torch has no MPI; `make stage-mpi` sets up one that does")

    def join(self, rank, size, directory):
        dist.init_process_group("mpi")

    def launch(self, job, size, env, directory):
        (directory / "job").write_bytes(ranks.pickled(job))
        source = """if True:
            import os, pathlib, pickle, commlens, torch.distributed as dist
            rank = os.environ["OMPI_COMM_WORLD_RANK"]
            result = pickle.loads(pathlib.Path("job").read_bytes())(int(rank))
            pathlib.Path(rank).write_bytes(pickle.dumps(result))
            dist.barrier()
            dist.destroy_process_group()
        """
        env = env | cli.MPI_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        cli.run(*cli.mpirun(size), sys.executable, "-c", source, env=env, cwd=directory)
        return [pickle.loads((directory / str(rank)).read_bytes()) for rank in range(size)]


class Nccl(Gloo):
    name = "nccl"
    device = "cuda"
    collective_timings = frozenset({"device"})
    message_timings = frozenset({"device", "observed"})
    lacks = frozenset({"allgather_coalesced_", "monitored_barrier_", "recv_any_source_"})
    timeout = timedelta(seconds=60)

    def require(self):
        if not (dist.is_nccl_available() and torch.cuda.device_count()):
            pytest.skip("there is no GPU; `make test-nccl` emulates one")

    def join(self, rank, size, directory):
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        # Ranks can share a GPU if NCCL takes them for different hosts. It also gives them a proxy.
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
        store = f"file://{directory}/store"
        dist.init_process_group(self.name, store, rank=rank, world_size=size, timeout=self.timeout)

    def synchronize(self):
        torch.cuda.synchronize()


class Nccl2(Nccl):
    name = "nccl2"
    collective_timings = frozenset({"device", "observed"})

    def require(self):
        super().require()
        if not hasattr(dist, "ProcessGroupNCCL2"):
            pytest.skip("this torch has no nccl2")


BACKENDS = {"gloo": Gloo(), "mpi": Mpi(), "nccl": Nccl(), "nccl2": Nccl2()}
