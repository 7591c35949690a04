"""As a program, perf/bench_trainer.py. On a CPU it forks its three processes, which saves their imports."""

import multiprocessing
from unittest import mock

from perf import bench_trainer

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn" if bench_trainer.ON_GPU else "fork")
    with mock.patch.object(multiprocessing, "get_context", return_value=context):
        bench_trainer.main()
