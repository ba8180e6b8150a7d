"""The time and peak memory of `diffcheck soak`, which is given this script's arguments."""

import resource
import subprocess
import sys
import time

from trace_memory import peak

if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "diffcheck", "soak", *sys.argv[1:]], check=True)
    print(f"{time.perf_counter() - start:.0f} s, {peak(resource.RUSAGE_CHILDREN)}")
