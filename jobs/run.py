"""`mmpipe run` as a script: ray job submit --working-dir . -- python jobs/run.py conf/JOB.yaml"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def main() -> int:
    """A checkout runs without being installed, so nothing has compared the cluster's Ray with the one it needs."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    [needed] = (package.specifier for package in map(Requirement, project["dependencies"]) if package.name == "ray")
    if not needed.contains(found := metadata.version("ray"), prereleases=True):
        print(f"mmpipe: This cluster has Ray {found}, and mmpipe needs ray{needed} on every node.", file=sys.stderr)
        return 2
    from pipeline import cli

    return cli.main(["run", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
