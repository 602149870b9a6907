"""Run the benchmarks that need no external files, each in its own process."""

import subprocess
import sys

BENCHMARKS = """sampler_speed scaling small_datasets skewed_targets high_cardinality review_rate
    risk_control pymc_models cli_latency csv_reading service"""

for name in BENCHMARKS.split():
    print(f"\n## benchmarks.{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
