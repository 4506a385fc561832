import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

import numpy as np

ROOT = pathlib.Path(__file__).parent.parent
FRAMEWORKS = ["numpy", "torch", "jax", "paddle"]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def stop(worker):
    worker.process.send_signal(signal.SIGSTOP)
    os.waitpid(worker.process.pid, os.WUNTRACED)


def resume(worker):
    worker.process.send_signal(signal.SIGCONT)


def usage(pid="self"):
    """Descriptors, threads, and private resident bytes."""
    lines = pathlib.Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return descriptors, int(status["Threads"]), int(status["RssAnon"].split()[0]) << 10


def dev_shm_files():
    """Without those of multiprocessing and the frameworks, which other tests may be running."""
    others = "sem.", "torch_", "paddle_", "__KMP_"
    return {name for name in os.listdir("/dev/shm") if not name.startswith(others)}


def can_run(*command):
    """Whether this user may run the command, which is a harmless trial of some privilege."""
    found = shutil.which(command[0])
    return bool(found) and subprocess.run(command, capture_output=True, timeout=10).returncode == 0


def run_python(code, *args, prefix=(), **options):
    """The output of a script, which must succeed quietly."""
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def run_cli(*args, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "tensorferry", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def random_bits(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    high = 2 if dtype.kind == "b" else 256
    nbytes = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, high, nbytes, np.uint8)
    return data.view(dtype).reshape(shape)


def facts(tensor):
    """A tensor's dtype name, shape and bytes, by its own framework's means."""
    name = str(tensor.dtype).rpartition(".")[2]
    kind = type(tensor).__module__.partition(".")[0]
    if 0 in tensor.shape:
        data = b""
    elif kind == "torch":
        flat = tensor.detach().contiguous().reshape(-1).clone()
        data = flat.view(sys.modules["torch"].uint8).numpy().tobytes()
    elif kind == "paddle":
        data = tensor.numpy().tobytes()
    else:
        data = np.asarray(tensor).tobytes()
    return name, tuple(tensor.shape), data


def pointer(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data
    return tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.unsafe_buffer_pointer()
