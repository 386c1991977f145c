"""NVIDIA's own code, from PyPI. Importing it needs its GPU libraries, so single definitions are taken from it."""

import ast
import logging
import math

from support.clients import installed


def bridge(file):
    """The text of a file of Megatron-Bridge."""
    return (installed("megatron-bridge", "0.6.2", "--ignore-requires-python") / "megatron/bridge" / file).read_text()


def definition(text, name):
    """A class, function or method, as source."""
    nodes = ast.walk(ast.parse(text))
    return ast.unparse(
        next(one for one in nodes if isinstance(one, ast.ClassDef | ast.FunctionDef) and one.name == name)
    )


def core(file, name):
    """A class, function or method of Megatron-Core, ready to call."""
    text = (installed("megatron-core", "0.16.1") / "megatron/core" / file).read_text()
    names = {"math": math, "logging": logging, "logger": logging.getLogger("megatron"), "log_single_rank": print}
    exec(f"from __future__ import annotations\n{definition(text, name)}", names)
    return names[name]
