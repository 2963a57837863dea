"""What Gloo's threads are still doing as the interpreter ends."""

from support import cli


def test_a_worker_that_is_about_to_need_the_gil_does_not_abort_the_job(hook_built):
    source = """
        import commlens, threading, torch, torch.distributed as dist
        torch.set_num_threads(1)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        begun, square = threading.Event(), torch.ones(1000, 1000)

        def multiply(_):
            if threading.current_thread() is not threading.main_thread():
                begun.set()
                print(int((square @ square)[0, 0]))

        while not begun.wait(0.1):  # a future that is already complete calls back on this thread
            dist.all_reduce(torch.ones(10**6), async_op=True).get_future().then(multiply)
    """
    assert set(cli.python(source).stdout.split()) == {"1000"}
