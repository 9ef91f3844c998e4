"""YAML read as plain data, within limits, remembering the line of every key.

Scalars stay text, apart from null, and the settings' own types convert them. So `name: no` is a name
and `1e-2` a number, whatever YAML 1.1 would make of them.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from shardline.config.errors import SetupError

MAX_BYTES = 256 * 1024
_MAX_VALUES = 50_000  # in a file, with its aliases expanded
_MAX_DEPTH = 16
_CORE = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_CORE + name for name in "map seq str int float bool null timestamp value merge".split()}  # noqa: SIM905


@dataclass
class Document:
    file: str
    content: Any = None
    lines: dict[str, int] = field(default_factory=dict)  # by key path, such as `strategy.steps[0].hold`

    def locate(self, key: str) -> str:
        """`file:line: key`, with the line of the nearest enclosing key that the file has."""
        known = key
        while known not in self.lines:
            known = known[: max(known.rfind("."), known.rfind("["), 0)]
        return f"{self.file}:{self.lines[known]}" + (f": {key}" if key else "")


def read_documents(file: str, data: bytes) -> list[Document]:
    """The documents of a file that are not empty. Raises SetupError naming the file and line."""
    if len(data) > MAX_BYTES:
        raise SetupError(f"{file}: is over the limit of {MAX_BYTES // 1024} KiB; is it the right file?")
    try:
        roots = list(yaml.compose_all(data, _Composer))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in data:
            hint = hint or "; replace the file's non-breaking spaces with plain ones"
        context = f" ({error.context})" if error.context else ""
        raise SetupError(f"{file}:{line}: not valid YAML: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{file}: byte {error.position} is not text; save the file as UTF-8") from None
    expansion = _Expansion()
    documents = []
    for root in roots:
        document = Document(file, lines={"": root.start_mark.line + 1})
        document.content = expansion.value(root, document, "", 0)
        if document.content is not None:
            documents.append(document)
    return documents


class _Composer(yaml.SafeLoader):
    """Stops at deep nesting, which costs PyYAML's scanner quadratic time and its composer the stack."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=self.get_mark())
        super().fetch_more_tokens()


class _Expansion:
    """Turns nodes into dicts, lists and strings, counting them so that aliases cannot multiply a file."""

    def __init__(self) -> None:
        self._count = 0

    def value(self, node: yaml.Node, document: Document, key: str, depth: int) -> Any:
        self._count += 1
        document.lines.setdefault(key, node.start_mark.line + 1)
        if self._count > _MAX_VALUES or depth > _MAX_DEPTH:
            self._refuse(document, "", "holds too many values once its aliases are expanded")
        if node.tag not in _PLAIN_TAGS:
            self._refuse(document, key, f"the tag {node.tag.replace(_CORE, '!!')} is not allowed; remove it")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, document, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, document, f"{key}[{i}]", depth + 1) for i, item in enumerate(node.value)]
        return None if node.tag == _CORE + "null" else node.value

    def _mapping(self, node: yaml.MappingNode, document: Document, key: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                self._refuse(document, key, "a key must be a plain word")
            if name.tag == _CORE + "merge":
                for source in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                    if not isinstance(source, yaml.MappingNode):
                        self._refuse(document, key, "`<<` merges mappings only")
                    merged = self.value(source, document, key, depth + 1) | merged
                continue
            path = f"{key}.{name.value}" if key else name.value
            first, document.lines[path] = document.lines.get(path), name.start_mark.line + 1
            if name.value in own:
                hint = "keep one" + ("" if key else ", or put a line of `---` between two models")
                self._refuse(document, path, f"is also given on line {first}; {hint}")
            own[name.value] = self.value(child, document, path, depth + 1)
        return merged | own

    def _refuse(self, document: Document, key: str, problem: str) -> NoReturn:
        raise SetupError(f"{document.locate(key)}: {problem}")
