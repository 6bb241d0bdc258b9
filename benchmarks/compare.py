"""Times fedexec beside its peers, in alternating runs, and checks that all end at the same weights."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import click
from workloads import WORKLOADS

HERE = Path(__file__).parent
PEERS = {"fedjax": ["fedjax"], "pfl": ["pfl", "torch==2.13.0"], "flower": ["flwr[simulation]", "jax"]}
# Flower starts Ray, which contacts outside addresses by itself, so it gets a network with nothing but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated"]
TOLERANCE = 0.005
JOB = object()


def python_of(peer, folder):
    """The interpreter of the peer's own environment, which is built on first use."""
    python, built = folder / peer / "bin" / "python", folder / peer / "built"
    if not built.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[peer]], check=True)
        built.touch()
    return python


def measure(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"contender"')))


def compare(job, commands, repeats):
    """Prints a row for each contender. The first is the one that the others are measured against."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(measure([job if part is JOB else part for part in command]))
    ours = next(iter(runs.values()))
    for name, theirs in runs.items():
        seconds, moved = median(run["round_s"] for run in theirs), theirs[0]["moved"]
        ratios = [other["round_s"] / own["round_s"] for own, other in zip(ours, theirs, strict=True)]
        click.echo(
            f"{job:7}{name:9}{seconds:8.4f} s/round  {median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            f"  first round {median(run['first_round_s'] for run in theirs):5.2f} s"
            f"  peak {max(run['peak_mb'] for run in theirs):5} MB  moved {moved}"
        )
        if any(abs(run["moved"] / ours[0]["moved"] - 1) > TOLERANCE for run in theirs):
            raise click.ClickException(f"{name} ends at other weights on {job}, so the times cannot be compared.")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("jobs", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--peer", "peers", multiple=True, type=click.Choice(list(PEERS)), default=["fedjax", "pfl"])
@click.option("--repeats", type=click.IntRange(min=1), default=5)
@click.option("--environments", type=Path, default=HERE / ".peers", help="Where the peers are installed.")
@click.option("--workers", type=click.IntRange(min=0), default=0, help="Measure against fedexec on so many workers.")
def main(jobs, peers, repeats, environments, workers):
    local = [sys.executable, HERE / "run_fedexec.py", JOB]
    commands = {"workers": [*local, str(workers)], "local": local} if workers else {"fedexec": local}
    for peer in peers:
        prefix = ISOLATED if peer == "flower" else []
        commands[peer] = [*prefix, python_of(peer, environments), HERE / f"run_{peer}.py", JOB]
    for job in jobs or WORKLOADS:
        compare(job, commands, repeats)


if __name__ == "__main__":
    main()
