"""Run the benchmarks, or the parts named, and print each figure beside its target."""

import argparse
import json
import os
import sys
import time

from benchmarks import chart, report
from benchmarks.ranks import OUTPUT_DIRECTORY, PARTS, get_results_path, run_part


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    parser.add_argument("--report-only", action="store_true", help="reuse the last results")
    parser.add_argument("--first", type=int, metavar="N", help="stop each part after N cases")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each part")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(PARTS)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    failed = []
    for part in arguments.parts or PARTS:
        print(f"\n== {part} ==", flush=True)
        start = time.monotonic()
        if not arguments.report_only:
            try:
                run_part(part, arguments.first, arguments.timeout)
            except Exception as error:
                print(f"FAILED, so the figures below lack cases: {error}")
                failed.append(part)
        rows = (
            json.loads(get_results_path(part).read_text())
            if get_results_path(part).exists()
            else []
        )
        report.print_part(part, rows)
        if part == "layers" and any(row.get("layout") == "channels last" for row in rows):
            chart.draw_chart(rows, OUTPUT_DIRECTORY / "layers.png")
        duration = "" if arguments.report_only else f" in {time.monotonic() - start:.0f} s"
        print(f"Cases: {len(rows)}{duration}", flush=True)
    print(f"\nEvery case is in {os.path.relpath(OUTPUT_DIRECTORY)}/.")
    if failed:
        print(f"These parts failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
