"""A job whose names would do harm if they were taken for anything but text."""

NASTY = ["</script><script>window.ran=1</script>", "=1+1", "\x1b[2J\x07", '<a href="x">"a,\nb"</a>']


def write_nasty(writers, directory):
    for rank in range(2):
        with writers.open(directory, rank=rank, world_size=2) as writer:
            for seq in range(1, 6):
                for index, name in enumerate(NASTY):
                    times = {"launch_ns": (seq * 400 + index * 100 + 50 * rank) * 10**6}
                    times["duration_ns"] = (60 - 50 * rank) * 10**6
                    writer.run(group=name, site=name, seq=seq, reduce_op=NASTY[rank], **times)
    return directory
