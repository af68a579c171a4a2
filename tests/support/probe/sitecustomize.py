"""On a server's PYTHONPATH, makes each of its processes keep the bytes of its GPU tensors in a file named by its pid.

nvidia-smi cannot tell a container's processes apart, and counts what torch's allocator only keeps for later.
"""

import os
import sys
import threading
import time
from pathlib import Path


def _report(folder):
    while True:
        time.sleep(0.5)
        cuda = sys.modules.get("torch.cuda")
        if hasattr(cuda, "memory_allocated") and cuda.is_initialized():
            unfinished = Path(folder, f"{os.getpid()}.new")
            unfinished.write_text(str(cuda.memory_allocated(0)))
            unfinished.replace(unfinished.with_suffix(".bytes"))


def _start():
    threading.Thread(target=_report, args=[os.environ["LINCONVERT_TEST_PROBE"]], daemon=True).start()


_start()
os.register_at_fork(after_in_child=_start)
