"""Runaway code is stopped. Every case here also stops by itself."""

import time

import pytest

KILLED = -9


def test_memory(parent):
    assert parent.run("value = len(bytearray(32 * 2**20))", memory_mib=64)["value"] == 32 * 2**20
    assert parent.run("bytearray(96 * 2**20)", memory_mib=64)["error"] == "MemoryError"


def test_memory_spread_over_processes(parent):
    code = """
        import time
        os.fork(); os.fork()
        held = b'x' * (40 * 2**20)
        time.sleep(5); os._exit(0)
    """
    assert parent.run(code, memory_mib=64)["status"] == KILLED


@pytest.mark.full
def test_cpu(parent):
    code = "import time\nwhile time.process_time() < 5: pass"
    assert parent.run(code, cpu_seconds=1)["status"] == KILLED


def test_a_limit_cannot_be_raised(parent):
    code = "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))"
    assert parent.run(code)["error"] == "ValueError"


def test_file_size(parent):
    assert "too large" in parent.run("Path('big').write_bytes(bytes(2**21))", file_mib=1)["message"]


@pytest.mark.parametrize(
    "make",
    [
        "[Path(str(n)).write_bytes(b'x' * 2**19) for n in range(8)]",
        "[Path(str(n)).touch() for n in range(600)]",
        "held = [tempfile.TemporaryFile() for n in range(8)]; [f.write(b'x' * 2**19) for f in held]",
    ],
)
def test_disk(parent, make):
    code = f"import tempfile, time; {make}; time.sleep(wait)"
    assert parent.run(code, {"wait": 10}, disk_mib=2)["status"] == KILLED
    assert parent.run(code, {"wait": 0.12}, disk_mib=8) == {"status": 0, "value": None}


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=time.sleep, args=[20], daemon=True).start()",
        "os.fork() or (os.setsid(), time.sleep(20), os._exit(0))",
    ],
)
def test_tasks_are_counted_and_none_outlives_the_run(parent, start):
    code = f"""
        import threading, time
        for value in range(30):
            try:
                {start}
            except (BlockingIOError, RuntimeError):
                break
    """
    began = time.monotonic()
    assert parent.run(code, processes=6)["value"] == 5
    assert time.monotonic() - began < 15


def test_finished_tasks_are_not_counted(parent):
    code = "for value in range(20): os.waitpid(os.fork() or os._exit(0), 0)"
    assert parent.run(code, processes=3)["value"] == 19


def test_a_dead_warden_is_an_error_and_then_replaced(parent):
    stop = (
        "import psutil, time; warden = psutil.Process(sandbox.warden_pid()); warden.kill(); time.sleep(0.3)"
    )
    outcome = parent.run("value = 1", before_fork=stop)
    assert outcome["error"] == "HarnessError" and "warden" in outcome["message"]
    assert parent.run("os.kill(os.getpid(), 0); value = 1")["value"] == 1
