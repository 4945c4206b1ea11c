"""The run as the driver sees it: the loop over waves, publishing and the summary."""
