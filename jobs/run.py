"""`mmpipe run` as a script: ray job submit --working-dir . -- python jobs/run.py conf/JOB.yaml"""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
