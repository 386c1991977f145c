"""Parsing the YAML that users write: a job's settings, a catalogue or a cluster's settings."""

from typing import Any

import yaml

from tunewright.errors import SpecError

_MAX_VALUES = 200_000


def parse_yaml(text: str | bytes, what: str, *, may_repeat_keys: bool = False) -> list[Any]:
    """Parse every document in the text. `what` names the text in errors."""
    try:
        return list(yaml.load_all(text, yaml.SafeLoader if may_repeat_keys else _Loader))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecError(f"{what} is not valid YAML{line}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise SpecError(f"{what} is not text in UTF-8: {error.reason} at position {error.position}.") from None
    except (ValueError, LookupError, AttributeError, RecursionError) as error:  # PyYAML's own, for a bad date or tag
        raise SpecError(f"{what} is not valid YAML: {error}.") from None


def parse_document(text: str | bytes, what: str, *, may_repeat_keys: bool = False) -> Any:
    """Parse a text that holds at most one document."""
    documents = [one for one in parse_yaml(text, what, may_repeat_keys=may_repeat_keys) if one is not None]
    if len(documents) > 1:
        raise SpecError(f"{what} holds {len(documents)} YAML documents. Remove the --- between them.")
    return next(iter(documents), None)


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Refuse repeated keys, which would drop an entry, and aliases that expand to a vast or endless tree."""
        nodes = [node]
        for one in nodes:  # the list grows as it is read
            if isinstance(one, yaml.MappingNode):
                _check_keys(one)
                nodes += [part for pair in one.value for part in pair]
            elif isinstance(one, yaml.SequenceNode):
                nodes += one.value
            if len(nodes) > _MAX_VALUES:
                raise ValueError(f"with its aliases spelt out, it has over {_MAX_VALUES:,} values")
        return super().construct_document(node)


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
