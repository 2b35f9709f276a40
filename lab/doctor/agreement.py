"""Compares the results that `agreement` gathered in a folder."""

import json
import sys
from pathlib import Path
from statistics import median

TOLERANCE = 0.15
RUNGS = [("wire", "tcp", "iperf3"), ("wire", "rdma", "perftest"), ("mount", "tcp", "fio")]


def tool_rate(tool: str, direction: str, output: Path) -> float:
    if tool == "iperf3":
        streams = [json.loads(path.read_text())["end"] for path in output.iterdir()]
        return sum(float(stream["sum_received"]["bits_per_second"]) for stream in streams) / 8
    text = output.read_text()
    if tool == "fio":
        return float(json.loads(text)["jobs"][0][direction]["bw_bytes"])
    row = next(line.split() for line in text.splitlines() if line.split()[:1] == ["1048576"])
    return float(row[3]) * 2**20


def doctor_samples(folder: Path, layer: str, transport: str, direction: str) -> list[float]:
    """Of the first rung of its kind, which on the mount is one direct stream."""
    samples: list[float] = []
    for path in folder.glob("doctor.*"):
        rungs = json.loads(path.read_text())["rungs"]
        rung = next(r for r in rungs if (r["layer"], r.get("transport")) == (layer, transport))
        samples += rung[direction]["samples"]
    return samples


def main(folder: Path) -> int:
    ratios = []
    for layer, transport, tool in RUNGS:
        for direction in ("read", "write"):
            name = f"{layer}-{transport}-{direction}"
            ours = median(doctor_samples(folder, layer, transport, direction))
            theirs = median(tool_rate(tool, direction, path) for path in folder.glob(f"{name}.*"))
            ratios.append(ours / theirs)
            print(f"{name:16} {ours / 1e6:6.1f} MB/s, {ratios[-1]:.2f} of {tool}")
    return int(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
