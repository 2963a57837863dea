"""The functions that a job calls."""

import dataclasses
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli, every_op

JOIN = 'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)'


@pytest.mark.smoke
def test_steps_and_regions(run_job):
    @commlens.region("decorated")
    def decorated():
        dist.barrier()

    def job(rank):
        dist.barrier()
        unmarked = commlens.events()[0].step
        commlens.step()
        with commlens.region("outer"):
            decorated()
            dist.barrier()
            other = threading.Thread(target=dist.barrier)
            other.start()
            other.join()
        with pytest.raises(KeyError), commlens.region("left early"):
            raise KeyError
        commlens.step()
        dist.barrier()
        return unmarked, [(event.step, event.region) for event in commlens.events()]

    assert run_job(job, 1) == [
        (None, [(0, None), (1, "decorated"), (1, "outer"), (1, None), (2, None)])
    ]


def test_a_region_needs_a_name():
    with pytest.raises(TypeError, match="needs a name"):
        commlens.region(print)


def test_table(run_job):
    def job(rank):
        empty = commlens.table()
        for _ in range(3):
            dist.all_reduce(torch.ones(512))
        dist.barrier()
        return empty, commlens.table()

    [(empty, table)] = run_job(job, 1)
    assert empty == "No communication has been recorded."
    rows = sorted(line.split()[:7] for line in table.splitlines()[1:])
    assert rows == [
        ["all_reduce", "gloo", "default", "float32", "2", "KiB", "3"],
        ["barrier", "gloo", "default", "-", "0", "B", "1"],
    ]


@pytest.mark.smoke
def test_saved_records_load_as_the_same_events(run_job, tmp_path):
    def job(rank):
        os.chdir(tmp_path)
        commlens.save("saved")
        every_op.run_every_op(rank)
        commlens.save("saved")
        return [dataclasses.asdict(event) for event in commlens.events()]

    events = [event for events in run_job(job, every_op.SIZE) for event in events]
    run = commlens.load(tmp_path / "saved")
    assert run.events.to_dicts() == events
    assert run.report().warnings == ()
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert len(list((tmp_path / "saved").iterdir())) == every_op.SIZE


def test_saving_beside_the_live_record_does_not_end_it(run_job, tmp_path):
    def job(rank):
        dist.barrier()
        commlens.save(tmp_path / "live")
        commlens.save(tmp_path / "copy")
        dist.barrier()
        return commlens.save("/proc/nowhere")

    assert run_job(job, 1, {"COMMLENS_DIR": tmp_path / "live"}) == [None]
    assert len(commlens.load(tmp_path / "copy").events) == 1
    both = commlens.load(tmp_path / "copy", tmp_path / "live")
    assert (len(both.events), both.warnings) == (2, ())


@pytest.mark.parametrize("imports", ["commlens, torch", "torch, commlens"])
def test_either_order_of_imports_records_and_loads_no_analysis(hook_built, imports):
    source = f"""
        import {imports}
        import sys, torch.distributed as dist
        {JOIN}
        dist.barrier()
        commlens.table()
        print(commlens.events()[0].site, "polars" in sys.modules)
    """
    done = cli.python(source, env={"COMMLENS_BUFFER_MB": "lots"})
    assert done.stdout.splitlines()[-1] == "<string>:5 False"
    assert done.stderr.count("COMMLENS_BUFFER_MB='lots' is not a number") == 1


def test_what_was_said_before_torch_was_imported_holds(hook_built):
    source = f"""
        import importlib.util, sys, commlens
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        assert commlens.is_enabled() and commlens.events() == []
        commlens.disable()
        with commlens.region("early"):
            import torch.distributed as dist
            {JOIN}
            dist.barrier()
            commlens.enable()
            dist.barrier()
        print([(event.seq, event.region) for event in commlens.events()])
    """
    assert cli.python(source).stdout.splitlines()[-1] == "[(2, 'early')]"


def test_with_commlens_disable_importing_does_nothing(run_job, tmp_path):
    def job(rank):
        commlens.enable()
        with commlens.region("eval"):
            dist.barrier()
        commlens.step()
        hooked = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
        watching = [finder for finder in sys.meta_path if "commlens" in type(finder).__module__]
        return hooked, watching, commlens.is_enabled(), commlens.events(), commlens.save(tmp_path)

    env = {"COMMLENS_DISABLE": 1, "COMMLENS_DIR": tmp_path}
    assert run_job(job, 1, env) == [(False, [], False, [], None)]
    assert list(tmp_path.iterdir()) == []
