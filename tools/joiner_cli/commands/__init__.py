"""Declares the subcommands: their arguments, their help and their exit codes. The work is done in the package above.

Typer shows a command's docstring and parameter names to users. Each command imports what it needs in its own body,
so that `--help` is quick.
"""
