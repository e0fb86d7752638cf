"""Time `tritonize doctor` on a large trace, made by repeating the events of a real one.

python benchmarks/large_trace.py TRACE.json[.gz] [--gigabytes 1]
"""

import argparse
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IDS = ("correlation", "External id", "external id", "Sequence number")


def write(source: Path, target: Path, size: float) -> None:
    """Each round comes after the last, with ids of its own, on one line an event."""
    data = source.read_bytes()
    events = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)["traceEvents"]
    spans = [event for event in events if event.get("ph") == "X"]
    length = max(e["ts"] + e["dur"] for e in spans) - min(e["ts"] for e in spans)
    count = 0
    with target.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        while file.tell() < size:
            file.write(",\n" * bool(count) + ",\n".join(map(json.dumps, events)))
            count += len(events)
            for event in events:
                event["ts"] = event.get("ts", 0) + length
                for key in event.get("args", {}).keys() & IDS:
                    event["args"][key] += 10_000_000
        file.write("\n]}\n")
    print(f"{target.stat().st_size / 1e9:.2f} GB, {count:,} events", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.json")
        # In another process, since a child's peak memory starts at its parent's.
        writer = multiprocessing.Process(
            target=write, args=(options.trace, path, options.gigabytes * 1e9)
        )
        writer.start()
        writer.join()
        program = "from tritonize.cli import main; main()"
        command = [sys.executable, "-c", program, "doctor", str(path), "--json"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as doctor:
            output = doctor.stdout.read()
            _, _, usage = os.wait4(doctor.pid, 0)
        wall = time.perf_counter() - start
    print("findings:", [finding["rule"] for finding in json.loads(output)["findings"]])
    print(
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {wall:.1f} s of wall time, "
        f"{usage.ru_maxrss / 1024:.0f} MiB at the peak"
    )


if __name__ == "__main__":
    main()
