"""What can be made of an output, finished or not: a page to look at, an evaluation, and exports. Needs no Ray."""

from pipeline.report.batch_output import export_batch
from pipeline.report.page import write_report

__all__ = ["export_batch", "write_report"]
