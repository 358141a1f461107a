"""A pool of real gloo processes on loopback, which lives through many cases."""

import datetime
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist

SECONDS = 120  # only a hang gets this far
# Imported once for all ranks. assert_close would otherwise load the last in each.
PRELOADED = [
    "tests.integrations.ulysses_cases",
    "tests.integrations.context_parallel_cases",
    "torch.distributed.tensor",
]


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            function(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.starts, self.workers = size, folder, 0, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.folder / f"store{self.starts}", theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self.workers.append((process, ours))

    def run(self, function, *arguments):
        """Calls the function on every rank. After a failure the ranks may be out of step, so they start afresh."""
        if not self.workers:
            self._start()
        waiting = [pipe for _, pipe in self.workers]
        for pipe in waiting:
            pipe.send((function, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            failure = ready[0].recv() if ready else f"{len(waiting)} ranks hang"
            if failure:
                self.stop()
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
