"""Time and peak memory of reading generated preference data, to show that one is linear and the other flat.

    python benchmarks/reading.py [--rows 100000 1000000] [--formats jsonl csv] [--calls pairs clean]

Each figure comes from a process of its own, and leaves out the time of imports. `pairs` is one pass over the source, as
the commands make it. `load_pairs` also writes the dataset and maps it. `clean` is `prefpad convert` with `--drop
duplicates,contradictions`, into Parquet. Pages of a mapped file count as resident, though the system can drop them, so
on Linux the memory that the process itself allocates is shown too.
"""

import argparse
import csv
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread

import psutil

FORMATS = ("jsonl", "json", "csv", "parquet")
CALLS = ("pairs", "load_pairs", "clean")
MIB = 1 << 20


def generated(count: int) -> Iterator[dict[str, str]]:
    """Rows of about 600 bytes in an instruction layout, so that each is turned into messages."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyzé", k=rng.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(10, 50))) for _ in range(5000)]
    for number in range(count):
        question, chosen, rejected = rng.sample(texts, 3)
        yield {"question": f"{number}. {question}?", "chosen": chosen, "rejected": rejected}


def write(path: Path, count: int) -> None:
    rows = generated(count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema(dict.fromkeys(next(generated(1)), pa.string()))
        with pq.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, 10_000)):
                writer.write_table(pa.Table.from_pylist(batch, schema))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, list(next(generated(1))))
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def run(path: Path, call: str) -> int:
    """The number of pairs that come out."""
    import pyarrow.parquet as pq

    from prefpad.cli import app
    from prefpad.data import load_pairs, open_source
    from prefpad.data.counts import RowCounts

    if call != "clean":
        return (
            len(load_pairs(path))
            if call == "load_pairs"
            else sum(1 for _ in open_source(path).pairs_only().examples(RowCounts()))
        )
    output = path.with_name("clean.parquet")
    app(["convert", str(path), "--drop", "duplicates,contradictions", "-o", str(output)], standalone_mode=False)
    return pq.read_metadata(output).num_rows


def measure(path: Path, count: int, call: str) -> tuple[float, int, int]:
    """Seconds, and the peaks of resident and of allocated bytes, sampled every 10 ms."""
    import prefpad.cli
    import prefpad.data  # noqa: F401
    from prefpad.notices import logger

    if call == "load_pairs":
        import datasets  # noqa: F401
    logger.setLevel("WARNING")
    process = psutil.Process()
    done = Event()
    samples = [process.memory_info()]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info())

    Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    found = run(path, call)
    seconds = time.perf_counter() - start
    done.set()
    samples.append(process.memory_info())
    if found != count:
        raise RuntimeError(f"Read {found} pairs of {count}.")
    return seconds, max(at.rss for at in samples), max(at.rss - getattr(at, "shared", 0) for at in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    args = parser.parse_args()

    print("| Format | Rows | File, MiB | Call | Seconds | µs a row | Peak resident, MiB | Peak allocated, MiB |")
    print("|---|---|---|---|---|---|---|---|")
    for kind in args.formats:
        for count in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["HF_DATASETS_CACHE"] = folder
                write(path := Path(folder, f"pairs.{kind}"), count)
                for call in args.calls:
                    with ProcessPoolExecutor(1, get_context("spawn")) as child:
                        seconds, resident, allocated = child.submit(measure, path, count, call).result()
                    print(
                        f"| {kind} | {count:,} | {path.stat().st_size / MIB:.0f} | {call} | {seconds:.1f} "
                        f"| {seconds / count * 1e6:.0f} | {resident / MIB:.0f} | {allocated / MIB:.0f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
