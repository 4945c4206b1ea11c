"""The JSON Schema of a job file, for editors: python -m pipeline.config.jobschema > conf/job.schema.json"""

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from pipeline.config.job import Job

_NULL = {"type": "null"}


class _AsLoaded(GenerateJsonSchema):
    """Adds what the loader forgives: an empty value for a list or a mapping, and one item for a list of one."""

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        own = super().tuple_schema(schema)
        if "prefixItems" in own:  # draft 7, which most editors read, calls them items
            return {"items": own.pop("prefixItems")} | own
        return {"anyOf": [own, own["items"], _NULL]}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": ["object", "null"], "additionalProperties": self.generate_inner(schema["values_schema"])}

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        own = self.generate_inner(schema["schema"]) | {"additionalProperties": False}
        return own if "required" in own else own | {"type": ["object", "null"]}

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        """Writes each section in its place, and not as a reference."""
        return super().generate_inner({key: value for key, value in schema.items() if key != "ref"})

    def definitions_schema(self, schema: Any) -> dict[str, Any]:
        """Likewise for a section that several others hold, such as a model."""
        self._shared = {section["ref"]: section for section in schema["definitions"]}
        return self.generate_inner(schema["schema"])

    def definition_ref_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(self._shared[schema["schema_ref"]])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def job_schema() -> dict[str, Any]:
    jobs = TypeAdapter(list[Job], config={"use_attribute_docstrings": True})  # a dataclass itself takes no config
    schema = jobs.json_schema(schema_generator=_AsLoaded)["items"]
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "mmpipe job", **schema}


if __name__ == "__main__":
    print(json.dumps(job_schema(), indent=2))
