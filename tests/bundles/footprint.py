"""Run a command, and print its wall time, its CPU time and the peak memory of all its processes together.

Memory is the sum of proportional set sizes, so that pages shared after a fork count once.
"""

import contextlib
import sys
import time

import psutil

if __name__ == "__main__":
    started, peak, cpu = time.monotonic(), 0, {}
    command = psutil.Popen(sys.argv[1:])
    while command.poll() is None:
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in (command, *command.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
                    cpu[process.pid] = sum(process.cpu_times()[:2])
        peak = max(peak, total)
        time.sleep(0.1)
    wall, used = time.monotonic() - started, sum(cpu.values())
    print(f"{wall:.1f} s, at least {used:.1f} s of CPU, {peak / 2**20:.0f} MiB")
