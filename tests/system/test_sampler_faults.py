"""The sampler gets over a fault of its own."""

import commlens
from support import cli, native

NO_MEMORY = """
    #include <pthread.h>
    #include <cstdlib>
    #include <cstring>
    #include <new>
    void* operator new(size_t bytes) {
      static bool failed = false;
      char thread[16] = "";
      pthread_getname_np(pthread_self(), thread, sizeof(thread));
      if (strcmp(thread, "commlens-sample") == 0 && !failed) {
        failed = true;
        throw std::bad_alloc();
      }
      return malloc(bytes);
    }
"""
JOB = """
    import commlens, os, signal, time, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()

    def evaluate():
        time.sleep(2.5)
        os.kill(os.getpid(), signal.SIGKILL)

    evaluate()
"""


def test_it_goes_on_after_an_allocation_has_failed(hook_built, tmp_path):
    source = cli.write_script(tmp_path / "new.cpp", NO_MEMORY)
    library = native.compile_library(tmp_path / "new.so", [source])
    done = cli.python(JOB, env={"LD_PRELOAD": library, "COMMLENS_DIR": tmp_path / "out"}, status=-9)
    assert done.stderr.count("some stacks were not sampled: std::bad_alloc") == 1
    [stack] = commlens.load(tmp_path / "out").check().findings[0].stacks
    assert stack.frames[0].endswith(" evaluate")
