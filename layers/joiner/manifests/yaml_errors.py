"""Turns a failure to parse YAML into a line number and a message that names the likely cause."""

import re
from typing import NamedTuple

import yaml

from joiner.manifests import unexpanded

MAX_DEPTH = 64
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
NO_BREAK_SPACES = "this line is indented with no-break spaces, as copied from a web page; indent with spaces"

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


class ParseError(Exception):
    """A document that Joiner's reader refuses, though PyYAML has raised no error."""

    def __init__(self, line: int, message: str) -> None:
        self.line = line
        self.message = message


class LimitError(ParseError):
    """A document that is nested too deeply, or with which the input has too many values."""


class Diagnosis(NamedTuple):
    line: int  # in the file, counted from 1
    message: str


def diagnose(error: Exception, text: str, first_line: int) -> Diagnosis:
    """Explains why a document could not be parsed. The document's `text` starts on `first_line` of its file."""
    lines = text.split("\n")
    if isinstance(error, LimitError):
        return Diagnosis(error.line, error.message)
    if isinstance(error, ParseError):
        reported = Diagnosis(error.line, error.message)
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        last_index = len(lines) - 1 if lines[-1] else len(lines) - 2  # nothing follows a final newline
        reported = _syntax_error(error, first_line + min(error.problem_mark.line, last_index), first_line)
        if "nesting depth" in reported.message:  # libyaml has a limit too, but no error class for it
            return Diagnosis(reported.line, TOO_DEEP)
    else:
        # The only PyYAML error without a line is about a character that YAML forbids.
        character = _CONTROL_CHARACTER.search(text)
        offset = character.start() if character else 0
        return Diagnosis(first_line + text.count("\n", 0, offset), "holds a control character; remove it")
    return _likely_cause(lines, first_line, reported.line) or reported


def _syntax_error(error: yaml.MarkedYAMLError, line: int, first_line: int) -> Diagnosis:
    """Returns PyYAML's own account of the error, with the line on which the unfinished construct began."""
    start = error.context_mark.line + first_line if error.context_mark else line
    context = f" {error.context} from line {start}" if start != line else ""
    return Diagnosis(line, f"not valid YAML: {error.problem}{context}; check the indentation, quotes and brackets here")


def _likely_cause(lines: list[str], first_line: int, error_line: int) -> Diagnosis | None:
    """Looks for a common mistake on or above the error's line, as a parser often fails some lines after the cause."""
    error_index = error_line - first_line
    for number, text in enumerate(lines[: error_index + 1], first_line):
        action = unexpanded.HELM_ACTION.search(text)
        if action and not text.lstrip().startswith("#"):
            return Diagnosis(number, unexpanded.explain(action[0]))
        if re.match(r" *\u00a0", text):
            return Diagnosis(number, NO_BREAK_SPACES)
        if re.search(r"[:-]\u00a0", text):
            message = "a no-break space follows the : or - here, as copied from a web page; type a plain space"
            return Diagnosis(number, message)
        if text.startswith("```"):
            return Diagnosis(number, "this is a Markdown code fence; remove both ``` lines")
    # Variables and tabs are normal in a user data script, so they are blamed only on the error's own line.
    text = lines[error_index]
    if variable := unexpanded.VARIABLE.search(text):
        return Diagnosis(error_line, unexpanded.explain(variable[0]))
    if re.match(r" *\t", text):
        return Diagnosis(error_line, "this line is indented with a tab, which YAML forbids; indent with spaces")
    return None
