"""Hosts the stages on Ray."""

import os

# Ray Data keeps a killed driver's claim on the cluster's CPUs for 180 s, and the run that resumes it would wait that
# long. A live one is renewed every 10 s. The variable is read when ray.data is imported.
os.environ.setdefault("RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S", "30")
