from pipeline.models.inkling.tower import load

__all__ = ["load"]
