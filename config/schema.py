"""The rollout file's JSON Schema, for editors. `make schema` writes it to config/rollout.schema.json."""

import json

from shardline.config.rollout import Rollout


def rollout_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Rollout.model_json_schema()}
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    print(rollout_schema(), end="")
