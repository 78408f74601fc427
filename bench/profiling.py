"""A profiler attached to a running gateway."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from bench.programs import BenchError, find

PROFILE_SECONDS = 8
PROFILERS = {
    # Collapsed stacks, which speedscope and flamegraph.pl read.
    "py-spy": "record --format=raw --rate=200 --subprocesses --output={output} --pid={pid}",
    "perf": "record -g --freq=2000 --output={output} --pid={pid}",
}


@contextmanager
def profiling(profiler: str, pid: int, name: str) -> Iterator[None]:
    output = Path(mkdtemp(prefix="profile-")) / f"{re.sub(r'\W+', '-', name)}.{profiler}"
    arguments = [each.format(output=output, pid=pid) for each in PROFILERS[profiler].split()]
    command = [find(profiler), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            said = process.communicate()[0]
    if not output.exists() or not output.stat().st_size:
        raise BenchError(f"{profiler} recorded nothing: {said}")
    print(f"Profile of {name}: {output}", file=sys.stderr)
